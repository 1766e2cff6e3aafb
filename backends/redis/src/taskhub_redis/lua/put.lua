#!lua
-- New jobs. This alone is refused at maxmemory, so that workers can still drain the server.
--include adding
