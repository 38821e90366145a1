-- Fences a ledger, and reads it. KEYS[1]: the ledger. ARGV: the fields of the batches in doubt.
-- Returns the number of its last batch, then for each field {n, replies}, or nil.
-- With a `Part` after the fields, it returns only some of the replies: see part.rs.
local ledger, skip, share, most = KEYS[1]
if ARGV[#ARGV] == 'part' then
  table.remove(ARGV)
  most = tonumber(table.remove(ARGV))
  share = tonumber(table.remove(ARGV))
  skip = tonumber(table.remove(ARGV))
end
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
local room, taken = 0, 0
if skip then
  for i = 2, #found do
    room = room + #(found[i] or '')
  end
  room = share > 0 and math.max(room / share, 65536) or 16384
end
for i = 2, #found do
  if found[i] then
    found[i] = { cmsgpack.unpack(found[i]) }
    local replies = found[i][2] or {}
    for k, reply in ipairs(replies) do
      replies[k] = reply == true and { ok = 'OK' } or reply
    end
    for k, reply in ipairs(skip and replies or {}) do
      local size = #cmsgpack.pack(reply)
      if i == 2 and k <= skip then
        replies[k], size = { ok = '\1?' }, 0
      elseif taken == 0 and most > 0 and size > most then
        replies[k], size = { ok = '\1?' }, 1
      elseif taken > 0 and taken + size > room then
        for later = #replies, k + 1, -1 do
          replies[later] = nil
        end
        replies[k] = { ok = '\1>' }
        return { unpack(found, 1, i) }
      end
      taken = taken + size
    end
  end
end
return found
