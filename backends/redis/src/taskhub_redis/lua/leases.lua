-- A lease is a member of LEASES, scored by its end, and a field of HOLDERS: the end, in 15 digits,
-- and then the token. So one read checks both.
--include clock
--include queue

local MOVE_LEASE = 2 * 100000

local function is_move(token)
  return token and token:byte() == 1
end

-- The token of a value from HOLDERS, and whether the lease is live.
local function parse(holder)
  if not holder then return false, false end
  return holder:sub(16), tonumber(holder:sub(1, 15)) > now
end

-- Lease each of `ids` to its token in `tokens`, or all to one token.
local function lease(ids, tokens, ends)
  local score, scored, holders = digits(ends), {}, {}
  local shared = type(tokens) == 'string' and score .. tokens
  local size = 0
  for i = #ids, 1, -1 do -- backwards, for the reason at `list` in filing.lua
    local id = ids[i]
    scored[size + 1] = score
    scored[size + 2] = id
    holders[size + 1] = id
    holders[size + 2] = shared or score .. tokens[i]
    size = size + 2
  end
  bulk('ZADD', LEASES, scored)
  bulk('HSET', HOLDERS, holders)
end

local function release(ids)
  bulk('ZREM', LEASES, ids)
  bulk('HDEL', HOLDERS, ids)
end

-- Check rows of ARGV that start with an id. Before them, at `first`, is a list in JSON of their
-- tokens, each with the number of rows that share it. Returns the numbers, from 0, of the rows
-- that are refused, and the ids, positions and tokens of those with a live lease. With `once`, a
-- job's second row is too late.
local function fence(first, width, once)
  local args, asked, refused, ids, rows, tokens, seen = ARGV, {}, {}, {}, {}, {}, {}
  for i = 1, (#args - first) / width do asked[i] = args[first + 1 + (i - 1) * width] end
  local holders, done, n = bulk('HMGET', HOLDERS, asked), 0, 0
  local last, token, live
  for _, run in ipairs(cjson.decode(args[first])) do
    local given = run[1]
    for i = done + 1, done + run[2] do
      local id = asked[i]
      if holders[i] ~= last then -- the jobs of one claim share a value
        last = holders[i]
        token, live = parse(last)
      end
      if live and token == given and not seen[id] then
        n = n + 1
        ids[n], rows[n], tokens[n] = id, first + 1 + (i - 1) * width, token
        seen[id] = once
      else
        refused[i - n] = i - 1
      end
    end
    done = done + run[2]
  end
  return refused, ids, rows, tokens
end

local RECLAIM_STEP = 1000

-- Put some jobs whose leases ran out back in their places. Returns false if more are left, so that
-- the script must be run again; or else the ids of those that were moving, which a client finishes.
local function reclaim()
  local expired = call('ZRANGE', LEASES, '0', NOW, 'BYSCORE', 'LIMIT', '0', RECLAIM_STEP)
  local stranded, budget = {}, PAGE_BYTES
  for _, id in ipairs(expired) do
    local bytes = call('HSTRLEN', JOBS, id)
    if bytes > 0 and is_move(parse(call('HGET', HOLDERS, id))) then
      stranded[#stranded + 1] = id
    elseif bytes > budget and budget < PAGE_BYTES then
      return false
    else
      release({id})
      if bytes > 0 then
        local entry = call('HGET', JOBS, id)
        local old = entry:sub(1, HEADER_SIZE) .. ('\0'):rep(HEADER_SIZE)
        local _, place, lapses = struct.unpack(HEADER, old)
        if not (math.abs(place) < 11 * BAND) then place = 0 end -- damaged
        local header = struct.pack(HEADER, 0, place, lapses + 1)
        call('HSET', JOBS, id, header .. entry:sub(HEADER_SIZE + 1))
        call('ZADD', WAITING, place, id)
        budget = budget - bytes
      end
    end
  end
  if budget <= 0 or (#expired == RECLAIM_STEP and #stranded < #expired) then return false end
  return stranded
end
