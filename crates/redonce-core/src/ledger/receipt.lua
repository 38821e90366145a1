-- The end of every batch: store its receipt, which is `n` and then the list of replies, and answer.
local receipt
if type(replies) == 'number' then
  -- MessagePack for a double and a list of one, in half the time that cmsgpack takes.
  receipt = struct.pack('>BdBBd', 0xcb, n, 0x91, 0xcb, replies)
else
  receipt = not unpackable and cmsgpack.pack(n, replies)
  if not receipt or #receipt > receipt_cap then
    -- Keep what fits, so that one large reply does not cost other callers theirs.
    local kept, room = {}, receipt_cap
    for k, reply in ipairs(replies) do
      local size = unpackable and unpackable[reply] and math.huge or #cmsgpack.pack(reply)
      if size <= 16 or size <= room then
        kept[k], room = reply, room - size
      else
        kept[k] = { ok = '\1?' }
      end
    end
    receipt, plain = cmsgpack.pack(n, kept), false
  end
end

-- If the batch deleted its own ledger, this has just created a key without a TTL: take it back.
-- A ledger that takes no receipt goes too, so that the next opening tells the client why.
local added = call('hset', ledger, field, receipt)
if added ~= 0 and (added ~= 1 or not call('hmget', ledger, 'live')[1]) then
  call('pexpire', ledger, '0')
end
-- The server spends more on turning a table into a reply than the client does on a plain receipt.
return plain and receipt or replies
