#!lua flags=allow-oom
-- Make several writes, each by one or more calls of the scripts below, which see only their own
-- KEYS and ARGV. ARGV[1] lists, in JSON, each write's calls: a script's name, and how many of the
-- keys and arguments that follow are its own. Returns the replies of each write that was made.
local scripts = {}

function scripts.extend(KEYS, ARGV)
  --include extend
end

function scripts.check(KEYS, ARGV)
  --include check
end

function scripts.swap(KEYS, ARGV)
  --include swap
end

function scripts.settle(KEYS, ARGV)
  --include settle
end

local function add(KEYS, ARGV)
  --include adding
end

function scripts.put(KEYS, ARGV)
  add(KEYS, ARGV)
  return {}
end

local function is_open(KEYS)
  --include queue
  return redis.call('HEXISTS', NOTES, OPEN) == 1
end

local made, key, arg = {}, 1, 2
for _, calls in ipairs(cjson.decode(ARGV[1])) do
  for _, call in ipairs(calls) do
    call.keys = {unpack(KEYS, key, key + call[2] - 1)}
    call.args = {unpack(ARGV, arg, arg + call[3] - 1)}
    key, arg = key + call[2], arg + call[3]
    -- Checked first, so that no write is left half made.
    if call[1] == 'put' and not is_open(call.keys) then return made end
  end
  local replies, refused = {}, false
  for i, call in ipairs(calls) do
    replies[i] = scripts[call[1]](call.keys, call.args)
    refused = refused or #replies[i] > 0
  end
  made[#made + 1] = replies
  if refused then break end
end
return made
