-- Overrides, pauses and holds. ARGV: time, JSON list of {action, policy, key, ...}; '' as a key is everyone.
-- Returns each action's answer, or 0.
require('draining')
local core = require('core')
local change = require('change')
local names = require('names')
local wake = require('wake')
local prefix, call, whole, now, up_to, stir = core.prefix, core.call, core.whole, core.now, core.up_to, core.stir
local MS, SECOND, FOREVER = core.MS, core.SECOND, core.FOREVER

local LONGEST_BACK_OFF = 300 * SECOND
local RECOVERED = 2 * SECOND -- calls that go through for this long after a hold end a run of refusals

local actions = {}

local function note_holds(policy)
  local holds = prefix .. 'holds:' .. policy
  for _, member in ipairs(up_to(holds, whole(now), 100)) do
    call('ZREM', holds, member)
    call('HDEL', prefix .. 'policy:' .. policy, 'label:' .. member)
  end
  call('HSET', prefix .. 'policy:' .. policy, 'held', call('ZRANGE', holds, -1, -1, 'WITHSCORES')[2] or 0)
  wake.recall_advances()
end

local function override(policy, key, limit, keyed, ...)
  local command = { ... }
  change.apply(policy, limit, key, keyed, function() call(unpack(command)) end)
  wake.poke(policy .. ':' .. limit .. ':' .. key)
  if key == '' then stir() end
end

function actions.set(policy, key, limit, keyed, rate, label)
  local field = 'set:' .. limit .. ':' .. key
  override(policy, key, limit, keyed, 'HSET', prefix .. 'policy:' .. policy, field, rate, 'label:' .. field, label)
end

function actions.unset(policy, key, limit, keyed)
  local hash, field = prefix .. 'policy:' .. policy, 'set:' .. limit .. ':' .. key
  if call('HEXISTS', hash, field) == 0 then return end
  override(policy, key, limit, keyed, 'HDEL', hash, field, 'label:' .. field)
  if key ~= '' then call('HDEL', hash, 'forgot:' .. limit .. ':' .. key) end
end

-- It never shortens a pause. Answers 1, and does nothing, if the key has a name and some process could not honour that.
function actions.pause(policy, key, length, label)
  if key:find('=') and names.has_old_process(policy) then return 1 end
  call('ZADD', prefix .. 'holds:' .. policy, 'GT', whole(length and now + length or FOREVER), 'pause:' .. key)
  call('HSET', prefix .. 'policy:' .. policy, 'label:pause:' .. key, label)
  note_holds(policy)
  wake.poke(policy .. ':@hold:' .. key)
end

-- How long to hold for a refusal that gave no time, of a call that was admitted at `charged`.
local function back_off(policy, key, charged, min_length)
  local record = prefix .. 'backoff:' .. policy .. ':' .. key
  local counts = call('HMGET', prefix .. 'policy:' .. policy, 'admitted', 'refunded')
  local admitted, length = (counts[1] or 0) - (counts[2] or 0), min_length
  local packed = call('GET', record)
  if packed then
    local began, previous, admitted_then = unpack(cmsgpack.unpack(packed))
    if charged <= began then return math.max(0, began + previous - now) end -- it was in flight: the same refusal
    if charged <= began + previous + RECOVERED or admitted <= admitted_then + 1 then
      length = math.max(min_length, math.min(2 * previous, LONGEST_BACK_OFF))
    end
  end
  call('SET', record, cmsgpack.pack({ now, length, admitted }), 'PX', whole((length + LONGEST_BACK_OFF) / MS))
  return length
end

-- When a hold counts from. Under an adaptive policy, the calls that were in flight at a refusal are part of it: their
-- waits count from when they were made, or else slow replies would draw one hold out for as long as they take.
local function hold_from(policy, key, charged)
  if not charged or call('HGET', prefix .. 'policy:' .. policy, 'adaptive') ~= '1' then return now end
  local record = prefix .. 'refused:' .. policy .. ':' .. key
  if charged < (tonumber(call('GET', record)) or 0) then return charged end
  call('SET', record, whole(now), 'PX', whole(LONGEST_BACK_OFF / MS))
  return now
end

-- With no `length` it backs off, from `min_back_off`. Answers how long the hold has to run.
function actions.hold(policy, digest, limit, length, charged, min_back_off)
  local key = names.to_hold(policy, limit, digest)
  local from = hold_from(policy, key, charged)
  length = length and math.max(0, from + length - now) or back_off(policy, key, charged or now, min_back_off or SECOND)
  call('ZADD', prefix .. 'holds:' .. policy, 'GT', whole(now + length), 'retry:' .. key)
  note_holds(policy)
  return length
end

function actions.label_holds(demand, labels) require('holds').label_holds(cjson.decode(demand), labels) end

function actions.resume(policy, key)
  call('ZREM', prefix .. 'holds:' .. policy, 'pause:' .. key, 'retry:' .. key)
  call('DEL', prefix .. 'backoff:' .. policy .. ':' .. key)
  call('HDEL', prefix .. 'policy:' .. policy, 'label:pause:' .. key, 'label:retry:' .. key)
  if key == '' and call('HDEL', prefix .. 'policy:' .. policy, 'lost', 'heard') > 0 then stir() end
  note_holds(policy)
  wake.poke(policy .. ':@hold:' .. key)
end

local answers = {}
for i, row in ipairs(cjson.decode(ARGV[2])) do
  answers[i] = actions[row[1]](unpack(row, 2)) or 0
  require('controls').record_action(unpack(row))
end
return answers
