#!lua flags=allow-oom
-- Renew leases. ARGV: ticks, then id, token and a record to save (or nothing) for each.
--include leases

local verdicts, ids, rows = fence(2, 3, false)
local tokens = {}
for i, row in ipairs(rows) do
  tokens[i] = ARGV[row + 1]
  local entry = ARGV[row + 2] ~= '' and call('HGET', JOBS, ids[i])
  if entry then call('HSET', JOBS, ids[i], entry:sub(1, HEADER_SIZE) .. ARGV[row + 2]) end
end
lease(ids, tokens, now + ARGV[1])
return verdicts
