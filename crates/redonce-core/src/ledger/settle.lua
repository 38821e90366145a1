-- Fences a ledger, and reads it. KEYS[1]: the ledger. ARGV: the fields of the batches in doubt.
-- Returns the number of its last batch, then for each field {n, replies}, or nil.
local ledger = KEYS[1]
local found = redis.pcall('hmget', ledger, 'live', 'high', unpack(ARGV))
local fenced = redis.pcall('hdel', ledger, 'live')
if type(fenced) == 'table' then
  return { ok = '\1R hdel ' .. fenced.err }
elseif found.err then
  return { ok = '\1R hmget ' .. found.err }
end

-- The count moves to `high`, so that settling can be repeated. 0 is no count: see guard.lua.
local live = table.remove(found, 1)
if live and live ~= '0' then
  found[1] = live
  redis.pcall('hset', ledger, 'high', live)
end
for i = 2, #found do
  if found[i] then
    found[i] = { cmsgpack.unpack(found[i]) }
  end
end
return found
