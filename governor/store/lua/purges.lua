-- Purges in which workers have a part, since only they see the arguments of kept and arriving tasks.
-- ARGV: time, an action, its JSON. A worker notices in `sync` that the clock's field `purges` has moved.
require('draining')
local core = require('core')
local names = require('names')
local offers = require('offers')
local prefix, call, whole, now = core.prefix, core.call, core.whole, core.now

local PURGES, ANSWERED = prefix .. 'purges', 60 * core.SECOND
local actions = {}

local function announce()
  call('HSET', prefix .. 'clock', 'purges', whole(now) .. '.' .. core.stamp())
  local workers = {}
  for _, holder in ipairs(call('ZRANGEBYSCORE', prefix .. 'holders', whole(now - offers.SILENCE), '+inf')) do
    if call('HEXISTS', prefix .. 'running', holder) == 1 then -- callers report no tasks
      require('wake').ring(holder)
      workers[#workers + 1] = { holder, call('ZCARD', prefix .. 'held:' .. holder) }
    end
  end
  return workers
end

-- Stores a `Purge`, for `length`. Returns the live workers, each with how many tasks it keeps; or nothing if it is to
-- last, and some process could not honour that.
function actions.post(request)
  if request.length > 0 and names.has_old_process(request.policy) then return nil end
  call('HSET', PURGES, request.id, whole(now + request.length) .. ' ' .. request.purge)
  local workers = announce()
  for _, worker in ipairs(workers) do
    if not offers.read(worker[1]).number then -- it is of 0.1.0, and will not answer
      actions.answer({ id = request.id, answer = cjson.encode({ worker[1], {}, worker[2] }) })
    end
  end
  return workers
end

-- Returns now, and each purge after its end and a space.
function actions.read()
  local found, live = call('HGETALL', PURGES), { now }
  for i = 1, #found, 2 do
    local stale = found[i + 1]:match('%d+') + ANSWERED < now
    if stale then call('HDEL', PURGES, found[i]) else live[#live + 1] = found[i + 1] end
  end
  return live
end

function actions.answer(request)
  local key = prefix .. 'answers:' .. request.id
  call('RPUSH', key, request.answer)
  call('PEXPIRE', key, ANSWERED / core.MS)
end

function actions.withdraw(request)
  for _, id in ipairs(request.ids) do call('HDEL', PURGES, id) end
  announce()
end

return actions[ARGV[2]](cjson.decode(ARGV[3]))
