#!lua flags=allow-oom
-- Lease ready jobs. ARGV: token, ticks, most jobs, and whether to check for moves.
-- Returns ids, entries, the places from 0 of large entries that it left out, and the next due time;
-- or instead, stranded moves for the client to finish; or nothing, to be run again.
--include leases
--include forgetting

local token, duration, limit, budget = ARGV[1], ARGV[2], tonumber(ARGV[3]), PAGE_BYTES

local stranded = reclaim()
if not stranded then return false end
if ARGV[4] and #stranded > 0 then
  local moves = {}
  for _, id in ipairs(stranded) do
    local name, entry = parse(call('HGET', HOLDERS, id)), call('HGET', JOBS, id)
    lease({id}, name, now + MOVE_LEASE)
    moves[#moves + 1], budget = {id, name, entry}, budget - #entry
    if budget < 0 then break end
  end
  return {{}, {}, {}, false, moves}
end

forget()

local function first_score(key, from)
  return tonumber(call('ZRANGE', key, from, '+inf', 'BYSCORE', 'LIMIT', '0', '1', 'WITHSCORES')[2])
end

-- Each turn takes the ready jobs of one priority, or steps over those that are not yet due.
local ids, entries, count, from, next_due = {}, {}, 0, '-inf', BAND
-- An entry is measured before it is read only if it is the first, or follows a large one.
local LARGE, left_out, measure = $LARGE, {}, true
while count < limit and budget >= 0 do
  local score = first_score(WAITING, from)
  if not score then break end
  local due = score % BAND
  local band = score - due
  if due > now then
    from, next_due = band + BAND, math.min(next_due, due)
  else
    local ready = call('ZRANGE', WAITING, score, band + now, 'BYSCORE', 'LIMIT', '0', limit - count)
    local taken = 0
    for i = 1, #ready do
      if budget < 0 then break end
      local id, entry = ready[i], ''
      local bytes = measure and call('HSTRLEN', JOBS, id) or 0
      if bytes >= LARGE then
        left_out[#left_out + 1] = count
      else
        entry = call('HGET', JOBS, id)
      end
      taken = i
      if entry then -- else someone has deleted it by hand
        if bytes == 0 then bytes = #entry end
        count, budget, measure = count + 1, budget - bytes, bytes >= LARGE
        ids[count], entries[count] = id, entry
      end
    end
    local rank = call('ZRANK', WAITING, ready[1])
    call('ZREMRANGEBYRANK', WAITING, rank, rank + taken - 1)
  end
end

if count == 0 then
  next_due = math.min(next_due, first_score(LEASES, '0') or BAND)
  return {{}, {}, {}, next_due < BAND and next_due, false}
end
lease(ids, token, now + duration)
return {ids, entries, left_out, false, false}
