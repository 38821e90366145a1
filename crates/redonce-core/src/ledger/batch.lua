-- The end of every batch: run its calls, store the receipt, and answer with one reply a call.

-- Puts the next large words back where `true` stands for them.
local taken = 1
local function restore(list, first, last)
  for i = first, last do
    local word = list[i]
    if word == true then
      taken = taken + 1
      list[i] = ARGV[taken]
    elseif type(word) == 'table' then
      restore(word, 1, #word)
    end
  end
end

-- Runs batch[i] to batch[last]. In a pipeline a refusal ends the list, as in group.lua.
local function run(i, last, pipeline)
  local batch, call, type, high, low = batch, call, type, EXACT, -EXACT
  local replies, count = {}, 0
  while i <= last do
    local head = batch[i]
    if head == true then
      restore(batch, i + 2, i + 1 + batch[i + 1])
      i = i + 2
    elseif head > 0 then
      local name, shape, width = batch[i + 1], head % 16384, head % 8192
      local first, denied = count + 1, full and shape < 8192
      count, i = count + (head - shape) / 16384, i + 2
      for k = first, count do
        local reply
        if denied then
          reply = { err = OUT_OF_MEMORY }
        elseif width == 1 then
          reply = call(name, batch[i])
        elseif width == 2 then
          reply = call(name, batch[i], batch[i + 1])
        else
          reply = call(name, unpack(batch, i, i + width - 1))
        end
        local kind = type(reply)
        if kind == 'number' then
          if reply >= high or reply <= low then
            reply = mend(reply, name, batch[i], batch[i + 1])
          end
        elseif kind == 'table' and reply.err then
          reply = mend(reply)
          if pipeline and reply.ok then
            replies[k] = reply
            return replies
          end
        end
        replies[k] = reply
        i = i + width
      end
    elseif head < 0 then
      count = count + 1
      replies[count] = run(i + 1, i - head, true)
      i = i - head + 1
    else
      count = count + 1
      replies[count] = run_group(batch[i + 1])
      i = i + 2
    end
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
