#!lua flags=no-writes
-- Read keys and values in order. ARGV: the two ends of a lexical range, and a limit.
--include table

local from, limit, rows = ARGV[1], tonumber(ARGV[3]), {}
while #rows < limit do
  local keys = call('ZRANGE', ORDER, from, ARGV[2], 'BYLEX', 'LIMIT', '0', limit - #rows)
  if #keys == 0 then break end
  for _, key in ipairs(keys) do
    local value = get(key)
    if value then rows[#rows + 1] = {key, value} end
  end
  from = '(' .. keys[#keys]
end
return rows
