#!lua flags=allow-oom
-- End leases. ARGV: two channels and tokens, then id and entry for each.
--include leases
--include filing

local refused, ids, rows = fence(3, 2, true)
release(ids)
file(ids, rows, 1)
return refused
