-- Pauses, and the holds that follow a vendor's refusal.
local core = require('core')
local prefix, call, now = core.prefix, core.call, core.now
local max = math.max

-- When the pauses and holds on a key end; '' is the whole policy.
local function held_until(policy, key)
  if policy.held <= now then return now end
  local ends = call('ZMSCORE', prefix .. 'holds:' .. policy.name, 'pause:' .. key, 'retry:' .. key)
  return max(now, tonumber(ends[1]) or 0, tonumber(ends[2]) or 0)
end

local function held_until_any(policy)
  local ends = held_until(policy, '')
  for _, key in ipairs(policy.keys) do ends = max(ends, held_until(policy, key)) end
  return ends
end

local has_holds = {}

-- A task that raises RetryAfter has only its keys' digests. This stores their text, `labels`, for `status` to show.
local function label_holds(entries, labels)
  for i, entry in ipairs(entries) do
    local name = entry[1]
    local hash = prefix .. 'policy:' .. name
    if has_holds[name] == nil then has_holds[name] = (tonumber(call('HGET', hash, 'held')) or 0) > now end
    for _, key in ipairs(has_holds[name] and entry[2][1] and require('names').hold_keys(entry) or {}) do
      if call('ZSCORE', prefix .. 'holds:' .. name, 'retry:' .. key) then
        call('HSETNX', hash, 'label:retry:' .. key, labels[i])
      end
    end
  end
end

return { held_until = held_until, held_until_any = held_until_any, label_holds = label_holds }
