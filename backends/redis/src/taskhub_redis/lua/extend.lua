#!lua flags=allow-oom
-- Renew leases. ARGV: ticks and tokens, then id and an entry to save (or nothing) for each.
--include leases

local refused, ids, rows, tokens = fence(2, 2, false)
for i, row in ipairs(rows) do
  local new = ARGV[row + 1]
  local old = new ~= '' and call('HGET', JOBS, ids[i])
  if old then -- the header gets the new place, and keeps its state and lapses
    old = old:sub(1, HEADER_SIZE) .. ('\0'):rep(HEADER_SIZE)
    local header = old:sub(1, 1) .. new:sub(2, 9) .. old:sub(10, HEADER_SIZE)
    call('HSET', JOBS, ids[i], header .. new:sub(HEADER_SIZE + 1))
  end
end
lease(ids, tokens, now + ARGV[1])
return refused
