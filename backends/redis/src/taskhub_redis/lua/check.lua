-- Say which leases are gone, and leave them as they are. ARGV: as for extend.lua.
--include leases

return (fence(2, 2, false))
