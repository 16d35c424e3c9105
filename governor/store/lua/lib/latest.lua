-- Keeps `plans:POLICY` (see plans.lua) for the keys that wait.
local core = require('core')
local buckets = require('buckets')
local plans = require('plans')
local replan = require('replan')
local prefix, call = core.prefix, core.call

local STEP, MARGIN = 500, 60 * core.SECOND

-- An earlier arrival in this call may have left a forecast under the plan before.
local function renew_forecast(policy, id, rule)
  local b = require('forecast').open_forecast(policy, id, rule)
  for field, value in pairs((plans.open(policy, id, rule))) do b[field] = value end
  b.next = 1
end

-- Takes the plan of a task or a caller that joins the line, unless a call that was sent later has another.
local function note(name, wanted, arrived)
  local id = name .. ':' .. wanted[1] .. ':' .. wanted[2]
  local plan, time = replan.recorded(name, id)
  if plan == wanted[4] then
    plans.record_call(id, plan, plans.get_send_time({ wanted }) or arrived)
    return replan.record(name, id, plan, math.max(time, arrived))
  end
  buckets.read_demand({ { name, {}, { wanted } } }, function(policy, _, rule)
    if not require('rules').is_planned(rule) then return end
    local b, has_changed = plans.open(policy, id, rule, arrived)
    if not b.plan then return end
    replan.record(name, id, b.plan, math.max(time or 0, arrived))
    if has_changed then renew_forecast(policy, id, rule) end
    if not plan then require('wake').poke(id) end -- for tasks from before the limit had plans
  end)
end

-- One step of dropping the records that are older than everything that waits.
local function forget(policy, waiting)
  local key, hash = prefix .. 'plans:' .. policy, prefix .. 'policy:' .. policy
  if waiting == 0 then return call('UNLINK', key) end
  local _, oldest = core.first(prefix .. 'heads:' .. policy)
  if not oldest then return end
  local cursor, found = unpack(call('HSCAN', key, call('HGET', hash, 'plans') or 0, 'COUNT', STEP))
  for i = 1, #found, 2 do
    if tonumber(found[i + 1]:match('%d+')) < oldest - MARGIN then call('HDEL', key, found[i]) end
  end
  call('HSET', hash, 'plans', cursor)
end

return { note = note, forget = forget }
