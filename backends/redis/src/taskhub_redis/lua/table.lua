-- The table: values by key, the keys in order, and the times at which some of them expire.
--include clock

local VALUES, ORDER, EXPIRY = unpack(KEYS)

local function get(key)
  local expires = call('ZSCORE', EXPIRY, key)
  return (not expires or tonumber(expires) > now) and call('HGET', VALUES, key)
end
