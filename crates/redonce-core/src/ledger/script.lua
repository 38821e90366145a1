-- Makes a function of an inline script, if it compiles. The source must compile alone first: only
-- then is it a whole function body.
local function compile(source)
  local found, load = pcall(function() return loadstring end)
  if not (found and load and load(source)) then
    return nil
  end
  local chunk = load('return function(KEYS, ARGV, redis, ...) ' .. source .. '\nend', '@user_script')
  return chunk and chunk()
end

-- Runs a user's script. The program's own stands before the guard as `script`, named `SHA`.
local function run_script(command)
  local db, keys, args = command[2], command[3], command[4]
  local script, SHA = command.compiled or script, command[7] or SHA

  -- What the server's own handler reports: the error, and the innermost line of Lua.
  local function describe(err)
    local source, line
    for level = 3, 4 do
      local _, at = pcall(error, '', level)
      source, line = string.match(at, '^(.-):(%d+):')
      if source then
        break
      end
    end
    local at = '@' .. (source or 'user_script') .. ':' .. (line or '?')
    if type(err) == 'table' then
      err = type(err.err) == 'string' and err.err or 'ERR unknown error'
    else
      err = (redis.REDIS_VERSION and 'ERR ' or '') .. tostring(err)
    end
    if not redis.REDIS_VERSION then
      return 'ERR Error running script (call to f_' .. SHA .. '): ' .. at .. ': ' .. err
    end
    local named = (redis.VALKEY_VERSION_NUM or 0) < 0x090100
    return err .. ' script: ' .. (named and SHA .. ', ' or '') .. 'on ' .. at .. '.'
  end

  -- Whether cmsgpack keeps all of a value: it drops functions, and what is nested too deep.
  local function packs(value, depth)
    if type(value) ~= 'table' then
      return type(value) ~= 'function' and type(value) ~= 'userdata' and type(value) ~= 'thread'
    elseif depth == 0 or getmetatable(value) then
      return false
    end
    for key, inner in pairs(value) do
      if not (packs(key, depth - 1) and packs(inner, depth - 1)) then
        return false
      end
    end
    return true
  end

  local api = redis
  if not redis.REDIS_VERSION then
    -- Redis 6 answers false once anything was written, and the guard has written.
    api = setmetatable({ replicate_commands = function() return true end }, { __index = redis })
  end
  local ok, reply = xpcall(function() return (script(keys, args, api)) end, describe)

  -- No ledger in sight may mean that the script selected another database.
  if not call('hmget', ledger, 'live')[1] then
    call('select', db)
  end

  if not ok then
    return { err = (string.gsub(tostring(reply), '[\r\n]+$', '')) }, true
  elseif type(reply) == 'table' then
    local status = rawget(reply, 'ok')
    if type(status) == 'string' and string.byte(status) == 1 then
      reply = { ok = '\1+' .. status }
    end
  end
  return reply or false, packs(reply, 12)
end
