-- What a queue remembers of moves: under a move's name, that it arrived; under a job's id, the
-- move by which it left.

-- Longer than any one lookup takes.
local BRIEFLY = 20 * 100000

local function note(names, values, lifetime)
  local fields, scored, score = {}, {}, digits(now + lifetime)
  for i, name in ipairs(names) do
    fields[2 * i - 1], fields[2 * i] = name, values[i] or ''
    scored[2 * i - 1], scored[2 * i] = score, name
  end
  bulk('HSET', NOTES, fields)
  bulk('ZADD', NOTES_EXPIRY, scored)
  sweep(NOTES_EXPIRY, NOTES)
end
