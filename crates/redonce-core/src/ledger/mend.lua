-- A status that starts with byte 1 is a note to the client, read by reply.rs.
local OUT_OF_MEMORY = "OOM command not allowed when used memory > 'maxmemory'."
local EXACT, LEAST_EXACT = 2 ^ 53, -2 ^ 53

-- Undoes what Lua did to an error or a large integer. An integer needs its command's first words.
local function mend(reply, command, key, hash_field)
  if type(reply) == 'number' then
    local name, digits = string.lower(command), nil
    if name == 'hincrby' then
      digits = redis.pcall('hget', key, hash_field)
    elseif name == 'incr' or name == 'incrby' or name == 'decr' or name == 'decrby' then
      digits = redis.pcall('get', key)
    elseif string.find(name, 'ttl$') or string.find(name, 'expiretime$') then
      -- A time that lies ages ahead is as good when rounded. Any other number would be wrong.
      return reply
    end
    return { ok = type(digits) == 'string' and '\1:' .. digits or '\1?' }
  end
  -- These come from the scripting layer: the command did not run, and bare it gets other words.
  for _, pattern in ipairs({
    '^@user_script',
    '^ERR Wrong number of args calling',
    '^ERR Unknown [%a ]*command called from script',
    '^ERR This %a+ command is not allowed from script',
    '^ERR The user executing the script',
    '^ERR ACL failure in script',
    '^ERR Script attempted to',
    '^Lua script attempted to',
    '^ERR Attempted to access',
    "^ERR Command '[^']*' in script attempted to",
    '^ERR Unable to execute multiple keys command in script',
    '^%-?E?R?R? ?script tried accessing undeclared key',
  }) do
    if string.find(reply.err, pattern) then
      return { ok = '\1!' .. reply.err }
    end
  end
  return { err = reply.err }
end
