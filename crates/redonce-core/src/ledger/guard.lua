-- The start of every batch: refuse it unless it is the next one of a live ledger.
-- KEYS[1]: the ledger. ARGV: the batch in MessagePack, then its large words: see batch.rs.
local call, unpack, type, ledger = redis.pcall, unpack, type, KEYS[1]
local batch = { cmsgpack.unpack(ARGV[1]) }
batch = batch[2] and batch or batch[1]
local previous, n, field, ttl, receipt_cap = batch[1], batch[2], batch[3], batch[4], batch[5]

local state = call('hmget', ledger, 'live', 'high')
if state.err then
  return { err = 'REFUSED hmget ' .. state.err }
elseif not state[1] or state[2] ~= previous then
  return { err = 'NOLEDGER the ledger is fenced, gone or out of step' }
end

-- A script's first write decides whether maxmemory applies to the rest of it. So if the server is
-- full we get past the check with a write that can't grow, and apply it to each command ourselves.
local full = false
local marked = call('hset', ledger, 'high', n)
if type(marked) == 'table' then
  if not string.find(marked.err, 'OOM ', 1, true) then
    return { err = 'REFUSED hset ' .. marked.err }
  end
  full = true
  redis.call('hdel', ledger, '')
  redis.call('hset', ledger, 'high', n)
end
if ttl then
  call('pexpire', ledger, ttl)
end

-- A status that starts with byte 1 is a note to the client, read by reply.rs.
local OUT_OF_MEMORY = "OOM command not allowed when used memory > 'maxmemory'."
local EXACT, LEAST_EXACT = 2 ^ 53, -2 ^ 53

-- Undoes what Lua did to an error or a large integer. An integer needs its command's first words.
local function mend(reply, command, key, hash_field)
  if type(reply) == 'number' then
    local name, digits = string.lower(command), nil
    if name == 'hincrby' then
      digits = call('hget', key, hash_field)
    elseif name == 'incr' or name == 'incrby' or name == 'decr' or name == 'decrby' then
      digits = call('get', key)
    else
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
    '^ERR script tried accessing undeclared key',
  }) do
    if string.find(reply.err, pattern) then
      return { ok = '\1!' .. reply.err }
    end
  end
  return { err = reply.err }
end

-- Set by group.lua, which a batch of lone commands goes without.
local run_group, unpackable
