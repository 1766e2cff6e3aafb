#!lua flags=allow-oom
-- Add a queue's name to the directory or, given none, list them all.
if ARGV[1] then return redis.call('SADD', KEYS[1], ARGV[1]) end
return redis.call('SMEMBERS', KEYS[1])
