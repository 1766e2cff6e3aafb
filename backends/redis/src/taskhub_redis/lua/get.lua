#!lua flags=no-writes
-- Read the keys in ARGV.
--include table

local values = {}
for i, key in ipairs(ARGV) do values[i] = get(key) end
return values
