#!lua flags=allow-oom
-- Step 3 in moves.py. ARGV: id and move for each. Returns the time.
--include leases
--include notes

local ids, moves = {}, {}
for row = 1, #ARGV, 2 do
  if parse(call('HGET', HOLDERS, ARGV[row])) == ARGV[row + 1] then
    local n = #ids + 1
    ids[n], moves[n] = ARGV[row], ARGV[row + 1]
  end
end
release(ids)
bulk('HDEL', JOBS, ids)
note(ids, moves, BRIEFLY)
call('HINCRBY', NOTES, DEPARTURES, '1')
return now
