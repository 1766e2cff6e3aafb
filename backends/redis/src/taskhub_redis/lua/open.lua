#!lua flags=allow-oom
-- Note that the queue is in the directory.
--include queue

redis.call('HSET', NOTES, OPEN, '')
