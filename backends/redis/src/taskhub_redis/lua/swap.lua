#!lua flags=allow-oom
-- Compare and set. ARGV: key, expiry (or nothing), old and new for each. A value is '=' and its
-- bytes, or nothing for absence. Returns the numbers, from 0, of the rows that are refused.
--include table

local args, keys = ARGV, {}
for row = 1, #args, 4 do keys[(row + 3) / 4] = args[row] end
local unexpired = are_unexpired(keys)

-- It reads no value that is larger than the one it is given.
local function holds(i, old)
  local key = keys[i]
  if not unexpired[i] then return old == '' end
  if old == '' then return call('HEXISTS', VALUES, key) == 0 end
  return call('HSTRLEN', VALUES, key) == #old - 1 and call('HGET', VALUES, key) == old:sub(2)
end

local function append(list, first, second)
  local size = #list
  list[size + 1], list[size + 2] = first, second
end

local refused, gone, values, order, lasting, expiring = {}, {}, {}, {}, {}, {}
for i, key in ipairs(keys) do
  local expires, old, new = args[4 * i - 2], args[4 * i - 1], args[4 * i]
  if not holds(i, old) then
    append(refused, i - 1)
  else
    if new == '' then
      append(gone, key)
    else
      append(values, key, new:sub(2))
      append(order, '0', key)
    end
    if new == '' or expires == '' then append(lasting, key) else append(expiring, expires, key) end
  end
end
bulk('HDEL', VALUES, gone)
bulk('ZREM', ORDER, gone)
bulk('HSET', VALUES, values)
bulk('ZADD', ORDER, order)
bulk('ZREM', EXPIRY, lasting)
bulk('ZADD', EXPIRY, expiring)

-- For the reason at `touch` in filing.lua.
if #gone + #values == 0 then
  call('ZADD', EXPIRY, '0', '\0')
  call('ZREM', EXPIRY, '\0')
end

local expired = sweep(EXPIRY, VALUES)
if #expired > 0 then call('ZREM', ORDER, unpack(expired)) end
return refused
