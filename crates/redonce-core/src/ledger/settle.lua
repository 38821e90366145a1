-- Fences a ledger, then reads it. KEYS[1]: the ledger. ARGV: the fields of the batches in doubt.
-- Returns `high`, then for each field {n, replies}, or nil.
local ledger = KEYS[1]
local fenced = redis.pcall('hdel', ledger, 'live')
if type(fenced) == 'table' then
  return { err = 'REFUSED hdel ' .. fenced.err }
end

local found = redis.call('hmget', ledger, 'high', unpack(ARGV))
for i = 2, #found do
  if found[i] then
    found[i] = { cmsgpack.unpack(found[i]) }
  end
end
return found
