-- Runs a batch's calls, and gathers one reply for each.
-- Every function, and every outer local that one uses, is an allocation on each run. So the loop
-- stands at the top level.

-- Puts large words back where `true` stands for them. `taken` is the last ARGV that was used.
local function restore(list, first, last, taken)
  for i = first, last do
    local word = list[i]
    if word == true then
      taken = taken + 1
      list[i] = ARGV[taken]
    elseif type(word) == 'table' then
      taken = restore(word, 1, #word, taken)
    end
  end
  return taken
end

-- Starts a long run, and stops after a reply that is not an exact integer. Asking each reply for its
-- type is a tenth of a counter's cost, so this only compares: what is no number raises an error,
-- once it is in the list.
local function while_exact(call, words, i, name, width, list, first, last)
  for k = first, last do
    local reply
    if width == 1 then
      reply = call(name, words[i])
    else
      reply = call(name, words[i], words[i + 1])
    end
    list[k] = reply
    i = i + width
    if reply >= 2 ^ 53 or reply <= -2 ^ 53 then
      return
    end
  end
end

local replies, i, taken = {}, 7, 1
-- Where replies go: a pipeline has a list of its own, until its elements end.
local list, count, pipeline_end = replies, 0, nil
-- Whether every reply is an exact integer or a status.
local plain = true
-- Outside a pipeline `true` stands for OK, since a status is a table, and costs much more to pack.
local OK = true
while batch[i] do
  local head = batch[i]
  if head == true then
    taken = restore(batch, i + 2, i + 1 + batch[i + 1], taken)
    i = i + 2
  elseif head > 0 then
    local name, shape, width = batch[i + 1], head % 16384, head % 8192
    local first, denied = count + 1, full and shape < 8192
    count, i = count + (head - shape) / 16384, i + 2
    -- The last reply that `while_exact` got. The loop below takes over there.
    local held
    if count - first >= 7 and (width == 1 or width == 2) and not denied then
      if width == 2 and string.upper(name) == 'SET' then
        local merged = merge_sets(batch, i, count - first + 1)
        for k = first, first + merged - 1 do
          list[k] = OK
        end
        first, i = first + merged, i + merged * width
      elseif count - first >= 16 then
        local fine, why = pcall(while_exact, call, batch, i, name, width, list, first, count)
        held = #list
        -- After any other error, a command may have run and left no reply.
        if held < first or not fine and type(list[held]) == 'number' then
          error(why)
        end
        i, first = i + (held - first) * width, held
      end
    end
    for k = first, count do
      local reply
      if k == held then
        reply = list[k]
      elseif denied then
        reply = { err = OUT_OF_MEMORY }
      elseif width == 1 then
        reply = call(name, batch[i])
      elseif width == 2 then
        reply = call(name, batch[i], batch[i + 1])
      elseif width == 3 then
        reply = call(name, batch[i], batch[i + 1], batch[i + 2])
      elseif width == 4 then
        reply = call(name, batch[i], batch[i + 1], batch[i + 2], batch[i + 3])
      else
        reply = call(name, unpack(batch, i, i + width - 1))
      end
      local kind = type(reply)
      if kind == 'number' then
        if reply >= EXACT or reply <= LEAST_EXACT then
          reply, plain = mend(reply, name, batch[i], batch[i + 1]), false
        end
      elseif kind == 'table' and reply.ok == 'OK' then
        reply = OK
      elseif kind ~= 'table' or not reply.ok then
        plain = false
        if kind == 'table' and reply.err then
          reply = mend(reply)
          -- A refusal ends a pipeline's list, as in group.lua.
          if pipeline_end and reply.ok then
            list[k], i = reply, pipeline_end
            break
          end
        end
      end
      list[k] = reply
      i = i + width
    end
  elseif head < 0 then
    list, OK = {}, { ok = 'OK' }
    replies[count + 1], count, pipeline_end, plain = list, 0, i - head + 1, false
    i = i + 1
  else
    count, plain = count + 1, false
    replies[count] = run_group(batch[i + 1])
    i = i + 2
  end
  if i == pipeline_end then
    list, count, pipeline_end, OK = replies, #replies, nil, true
  end
end
