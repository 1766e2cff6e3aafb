#!lua flags=allow-oom
-- Step 4 in moves.py. ARGV: moves.
--include clock
--include queue
--include notes

note(ARGV, {}, BRIEFLY)
