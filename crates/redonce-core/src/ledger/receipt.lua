-- The end of every batch: store its receipt, which is `n` and then the list of replies, and answer.
-- In that list, `true` stands for OK.
local receipt
if type(replies) == 'number' then
  -- MessagePack for a double and a list of one, in half the time that cmsgpack takes.
  receipt = struct.pack('>BdBBd', 0xcb, n, 0x91, 0xcb, replies)
else
  receipt = not unpackable and cmsgpack.pack(n, replies)
  -- From this size on, replicating a value costs more than reading it again after a loss.
  local LARGE = 16384
  if not receipt or #receipt > receipt_cap or (marks and #receipt > LARGE) then
    -- batch.rs explains the marks.
    local POPS, mark_of, pairs_of_marks = 1, {}, marks and { cmsgpack.unpack(marks) } or {}
    for k = 1, #pairs_of_marks, 2 do
      mark_of[pairs_of_marks[k]] = pairs_of_marks[k + 1]
    end

    -- The reply, or a note in its place. A status stays, since it may say that nothing ran.
    local function keep(reply, most)
      local kind, fits = type(reply), true
      if unpackable and unpackable[reply] then
        fits = false
      elseif kind == 'string' then
        fits = #reply <= most
      elseif kind == 'table' and most < math.huge and not reply.ok then
        fits = #cmsgpack.pack(reply) <= most
      end
      if fits then
        return reply
      end
      receipt = false
      return { ok = '\1?' }
    end

    local kept, cap = {}, math.max(receipt_cap, 16)
    for k, answer in ipairs(replies) do
      local mark = mark_of[k]
      if not mark then
        kept[k] = keep(answer, cap)
      elseif mark == POPS and not (unpackable and unpackable[answer]) then
        kept[k] = answer
      else
        kept[k] = {}
        for at, reply in ipairs(answer) do
          local most = mark == POPS and math.huge or at < mark - 1 and cap or math.min(cap, LARGE)
          kept[k][at] = keep(reply, most)
        end
      end
    end
    if not receipt then
      receipt, plain = cmsgpack.pack(n, kept), false
    end
  end
end

-- If the batch deleted its own ledger, this has just created a key without a TTL: take it back.
-- A ledger that takes no receipt goes too, so that the next opening tells the client why.
local added = call('hset', ledger, field, receipt)
if added ~= 0 and (added ~= 1 or not call('hmget', ledger, 'live')[1]) then
  call('pexpire', ledger, '0')
end
-- The server spends more on turning a table into a reply than the client does on a plain receipt.
if plain then
  return receipt
elseif type(replies) == 'table' then
  for k = 1, #replies do
    if replies[k] == true then
      replies[k] = { ok = 'OK' }
    end
  end
end
return replies
