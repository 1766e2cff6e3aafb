#!lua flags=no-writes
-- Read jobs. ARGV: for each, its id and the move that should have brought it here (or nothing).
-- Returns for each its entry, its token (or the move by which it left), whether its lease is live,
-- and whether that move has arrived.
--include leases

local ids, moves, rows = {}, {}, {}
for i = 1, #ARGV / 2 do ids[i], moves[i] = ARGV[2 * i - 1], ARGV[2 * i] end
local entries, holders = bulk('HMGET', JOBS, ids), bulk('HMGET', HOLDERS, ids)
local departures, arrivals = bulk('HMGET', NOTES, ids), bulk('HMGET', NOTES, moves)
for i = 1, #ids do
  local token, live = parse(holders[i])
  if not entries[i] then token = departures[i] end
  rows[i] = {entries[i], token, live, arrivals[i] ~= false}
end
return rows
