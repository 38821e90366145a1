-- The end of every batch: run its calls, store the receipt, and answer with one reply a call.

-- Runs batch[i] to batch[last]. In a pipeline a refusal ends the list, as in group.lua.
local function run(i, last, pipeline)
  local batch, call, unpack, type = batch, call, unpack, type
  local replies, count = {}, 0
  while i <= last do
    local head, reply = batch[i], nil
    if head > 0 then
      local stop = i + head % 8192
      if full and head < 8192 then
        reply = { err = OUT_OF_MEMORY }
      else
        reply = call(unpack(batch, i + 1, stop))
        local kind = type(reply)
        if kind == 'number' then
          if reply >= EXACT or reply <= -EXACT then
            reply = mend(reply, batch, i + 1)
          end
        elseif kind == 'table' and reply.err then
          reply = mend(reply, batch, i + 1)
          if pipeline and reply.ok then
            stop = last
          end
        end
      end
      i = stop + 1
    elseif head < 0 then
      reply = run(i + 1, i - head, true)
      i = i - head + 1
    else
      reply = run_group(batch[i + 1])
      i = i + 2
    end
    count = count + 1
    replies[count] = reply
  end
  return replies
end

local replies = run(6, #batch)
local receipt = not unpackable and cmsgpack.pack(n, replies)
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
  receipt = cmsgpack.pack(n, kept)
end

-- If the batch deleted its own ledger, this has just created a key without a TTL: take it back.
if call('hset', ledger, field, receipt) == 1 and not call('hmget', ledger, 'high')[1] then
  call('pexpire', ledger, '0')
end
return replies
