#!lua flags=allow-oom
-- New jobs without which others cannot end.
--include adding
