#!lua flags=allow-oom
-- Step 1 in large.py. KEYS: a queue's jobs. ARGV: an id, and the stand-in for its entry.
local jobs, id, stand_in = KEYS[1], unpack(ARGV)
local bytes = redis.call('HSTRLEN', jobs, id)
if bytes == 0 then
  redis.call('HSET', jobs, id, '')
elseif bytes == #stand_in and redis.call('HGET', jobs, id) == stand_in then
  redis.call('HDEL', jobs, id)
end
