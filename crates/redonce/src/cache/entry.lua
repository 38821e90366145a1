-- Every change to one cached key. KEYS[1] is a hash with the fields `entry`, `lease` (its owner's
-- token), `failure` (the last loader's error) and `until` (when the lease or the failure ends).
-- One key holds them all, so they migrate together and one DEL invalidates them all.
-- ARGV: the action, the caller's token, a time in milliseconds, and the action's text.
-- A large entry is not in the text, where Lua would copy it. It waits in the hash KEYS[2].
local key, action, token, ms, text = KEYS[1], ARGV[1], ARGV[2], tonumber(ARGV[3]), ARGV[4]

local fields = redis.pcall('hmget', key, 'entry', 'lease', 'failure', 'until')
if fields.err then
  if not string.find(fields.err, 'WRONGTYPE', 1, true) then
    return fields
  end
  redis.call('del', key)
  fields = {}
end
local entry, lease, failure = fields[1], fields[2], fields[3]
local time = redis.call('time')
local now = time[1] * 1000 + math.floor(time[2] / 1000)
local running = (tonumber(fields[4] or 0) or 0) > now

local function hold(field, value)
  redis.call('hset', key, field, value, 'until', string.format('%.0f', now + ms))
  redis.call('hdel', key, field == 'lease' and 'failure' or 'lease')
  if redis.call('pttl', key) < ms then
    redis.call('pexpire', key, ARGV[3])
  end
end

if action == 'claim' then
  -- `text` identifies the entry that the caller has seen and wants to replace.
  if entry and string.sub(entry, 1, 30) ~= text then
    return { 'entry', entry }
  elseif running and failure then
    return { 'failed', failure }
  elseif running and lease and lease ~= token then
    return { 'held' }
  end
  hold('lease', token)
elseif action ~= 'set' and lease ~= token then
  if KEYS[2] then
    redis.call('del', KEYS[2])
  end
  return { 'lost' }
elseif action == 'renew' then
  hold('lease', token)
elseif action == 'fail' then
  hold('failure', text)
elseif action == 'release' then
  redis.call('hdel', key, 'lease', 'until')
elseif KEYS[2] then
  -- It may have been evicted, or the ACL may forbid this.
  if redis.pcall('rename', KEYS[2], key).err then
    redis.call('del', KEYS[2])
    return { 'unstaged' }
  end
  redis.call('pexpire', key, ARGV[3])
else
  -- `store`, or `set`, which needs no lease and ends anyone else's.
  redis.call('hset', key, 'entry', text)
  redis.call('hdel', key, 'lease', 'failure', 'until')
  redis.call('pexpire', key, ARGV[3])
end
return { 'done' }
