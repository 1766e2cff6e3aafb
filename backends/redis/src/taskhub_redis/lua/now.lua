#!lua flags=allow-oom
-- Return the stored format, which is ARGV[1] if there was none, and the time.
redis.call('SET', KEYS[1], ARGV[1], 'NX')
return {tonumber(redis.call('GET', KEYS[1])) or 2 ^ 31, unpack(redis.call('TIME'))}
