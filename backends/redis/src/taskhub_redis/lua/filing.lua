-- Storing jobs, and signalling listeners. ARGV starts with the channels of the queue and of endings.

-- With pcall, so that a user who may not publish still learns that the write was made.
local function signal(channel)
  redis.pcall('PUBLISH', channel, '')
end

-- From Redis 7.2, WAIT covers only the writes of its own connection. So a request that finds its
-- work already done, perhaps on no replica yet, must write something all the same.
local function touch()
  redis.call('HSET', NOTES, OPEN, redis.call('HGET', NOTES, OPEN))
end

-- List each of `ids` in the set of its state. Its entry is in ARGV, at `offset` from its place in
-- `rows`. One with an empty entry is listed nowhere.
--
-- It goes backwards. A sorted set then finds each member's place by the same path as the last
-- one's, and need not compare it with the others of its batch.
local function list(ids, rows, offset)
  local args, read, scored, earliest = ARGV, struct.unpack, {}, BAND
  local last, state, score, members, size
  for i = #ids, 1, -1 do
    local entry = args[rows[i] + offset]
    if entry ~= '' then
      local code, place = read(HEADER, entry)
      if place ~= last or code ~= state then
        if code ~= state then
          state, members = code, scored[code] or {}
          scored[state], size = members, #members
        end
        last, score = place, string.format('%d', state == 0 and place or place % BAND)
        if state == 0 then earliest = math.min(earliest, place % BAND) end
      end
      members[size + 1] = score
      members[size + 2] = ids[i]
      size = size + 2
    end
  end

  if scored[0] then
    -- Whoever knows of the job at the head will look again no later than these are due.
    local head = redis.call('ZRANGE', WAITING, '0', '0', 'WITHSCORES')[2]
    if not head or earliest < head % BAND then signal(args[1]) end
  end
  if #(scored[0] or {}) < 2 * #ids then signal(args[2]) end
  for state, members in pairs(scored) do bulk('ZADD', KEYS[2 + state], members) end
end

-- List jobs, and store their entries. An empty entry removes the job.
local function file(ids, rows, offset)
  local args, entries, size, gone = ARGV, {}, 0, {}
  for i = 1, #ids do
    local entry = args[rows[i] + offset]
    if entry == '' then
      gone[i - size / 2] = ids[i]
    else
      entries[size + 1], entries[size + 2], size = ids[i], entry, size + 2
    end
  end
  bulk('HDEL', JOBS, gone)
  bulk('HSET', JOBS, entries)
  list(ids, rows, offset)
end
