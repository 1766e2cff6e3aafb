#!lua flags=allow-oom
-- End leases. ARGV: two channels, then id, token, score and entry for each.
--include leases
--include filing

local verdicts, ids, rows = fence(3, 4, true)
release(ids)
file(ids, rows, 2)
return verdicts
