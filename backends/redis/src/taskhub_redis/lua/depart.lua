#!lua flags=allow-oom
-- Step 1 in moves.py. ARGV: tokens, then id, move and entry for each.
-- Returns the time from which others may take over the moves, and the refused rows.
--include leases

local refused, ids, rows = fence(1, 3, true)
local moves, entries = {}, {}
for i, row in ipairs(rows) do
  moves[i], entries[2 * i - 1], entries[2 * i] = ARGV[row + 1], ids[i], ARGV[row + 2]
end
bulk('HSET', JOBS, entries)
lease(ids, moves, now + MOVE_LEASE)
return {now + MOVE_LEASE, refused}
