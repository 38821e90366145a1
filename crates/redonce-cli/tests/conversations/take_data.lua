-- Describes each key of the conversation, in order, and deletes it. redonce's own keys stay.
local function sorted(list)
  table.sort(list)
  return list
end

local read = {
  list = function(key) return redis.call('lrange', key, 0, -1) end,
  hash = function(key) return redis.call('hgetall', key) end,
  set = function(key) return sorted(redis.call('smembers', key)) end,
  zset = function(key) return redis.call('zrange', key, 0, -1, 'withscores') end,
  string = function(key)
    local value = redis.call('get', key)
    -- A HyperLogLog's header caches its count, which a mere read fills in.
    return value:sub(1, 4) == 'HYLL' and value:sub(17) or value
  end,
  stream = function(key)
    local groups = redis.call('xinfo', 'groups', key)
    for _, group in ipairs(groups) do
      group[#group + 1] = redis.call('xpending', key, group[2])
    end
    return { redis.call('xrange', key, '-', '+'), groups }
  end,
}

-- Times to live are generated in thousands of seconds, so rounding hides only the clock.
local function expiry(key)
  local left = redis.call('pttl', key)
  if left > 1e9 then left = left + redis.call('time')[1] * 1000 end
  return left < 0 and -1 or math.floor(left / 1e6 + 0.5)
end

local data = {}
for db = 0, 1 do
  redis.call('select', db)
  for _, key in ipairs(sorted(redis.call('keys', '*'))) do
    if key:sub(1, 8) ~= 'redonce:' then
      local kind = redis.call('type', key).ok
      data[#data + 1] = { db, key, kind, expiry(key), read[kind](key) }
      redis.call('del', key)
    end
  end
end
return data
