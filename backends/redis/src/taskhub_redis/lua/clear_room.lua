#!lua flags=allow-oom
-- Step 3 in large.py. KEYS: a queue's jobs. ARGV: an id.
if redis.call('HSTRLEN', KEYS[1], ARGV[1]) == 0 then redis.call('HDEL', KEYS[1], ARGV[1]) end
