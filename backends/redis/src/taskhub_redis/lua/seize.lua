#!lua flags=allow-oom
-- Lease jobs by id. ARGV: token, ticks, the states that qualify, then ids. Returns ids and entries.
--include leases

local function state_of(id)
  local token = parse(call('HGET', HOLDERS, id))
  if token then return not is_move(token) and 'running' end
  local score = call('ZSCORE', WAITING, id)
  if score then return score % BAND > now and 'scheduled' or 'queued' end
  return call('ZSCORE', FAILED, id) and 'failed'
end

reclaim()
local ids = {}
for i = 4, #ARGV do
  local state = call('HEXISTS', JOBS, ARGV[i]) == 1 and state_of(ARGV[i])
  if state and ARGV[3]:find(state) then ids[#ids + 1] = ARGV[i] end
end
bulk('ZREM', WAITING, ids)
bulk('ZREM', FAILED, ids)
lease(ids, ARGV[1], now + ARGV[2])
return {ids, bulk('HMGET', JOBS, ids)}
