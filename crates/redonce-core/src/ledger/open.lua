-- Creates a ledger. KEYS[1]: the ledger. ARGV[1]: its TTL in milliseconds.
--
-- The steps show that the ACL allows all that batches and settling will need. The first three
-- change nothing, and a first write that can't grow lets the script run over maxmemory.
local ledger, ttl = KEYS[1], ARGV[1]
for _, step in ipairs({
  { 'hdel', ledger, 'live' },
  { 'pexpire', ledger, ttl },
  { 'hmget', ledger, 'live' },
  { 'hset', ledger, 'version', '1' },
  { 'pexpire', ledger, ttl },
  { 'hincrby', ledger, 'live', '1' },
}) do
  local reply = redis.pcall(unpack(step))
  if type(reply) == 'table' and reply.err then
    return { ok = '\1R ' .. step[1] .. ' ' .. reply.err }
  end
end
-- Whether Lua can ask the ACL, as it must to check a transaction.
return redis.acl_check_cmd and 1 or 0
