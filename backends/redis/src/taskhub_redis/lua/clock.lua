-- The time, in ticks of 10 microseconds, and the clearing away of what it has passed.
local call = redis.call
local time = call('TIME')
local now = time[1] * 100000 + math.floor(time[2] / 10)

-- Lua's own conversion keeps only 14 digits.
local function digits(number)
  return string.format('%015d', number)
end

local NOW = digits(now)

-- Small enough not to stall the server, and twice what one call can add.
local SWEEP_STEP = 2000

-- Remove expired members from a sorted set, and from the hash that it indexes.
local function sweep(expiry, hash)
  local names = call('ZRANGE', expiry, '-inf', NOW, 'BYSCORE', 'LIMIT', '0', SWEEP_STEP)
  if #names > 0 then
    call('ZREMRANGEBYRANK', expiry, 0, #names - 1)
    call('HDEL', hash, unpack(names))
  end
  return names
end
