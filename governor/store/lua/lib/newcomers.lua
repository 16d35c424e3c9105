-- A call that has no ticket, while others are in line.
local core = require('core')
local buckets = require('buckets')
local forecast = require('forecast')
local levels = require('levels')
local policy_earliest = require('decision').policy_earliest
local prefix, call, now, MS = core.prefix, core.call, core.now, core.MS
local max = math.max

-- A newcomer yields to those who wait at its level or above and, unless it is urgent, to the turns that are out.
-- Returns a guess of its time, the policy and the limit, if it must.
local function yield(demand, lane, is_caller)
  local at, name, limit = now, nil, nil
  for _, policy in ipairs(buckets.read_demand(demand, forecast.open_forecast)) do
    if not policy.shadow then
      local fits, which = now, nil
      if policy.reserve then levels.keep_reserve(policy, demand, lane) end
      if not levels.is_urgent(lane) then fits, which = policy_earliest(policy, forecast.forecast_earliest) end
      for _, charge in ipairs(policy.charges) do
        local rival, wakes = forecast.first_rival(charge, lane)
        if rival and charge.cost > 0 and max(wakes, now + MS) > fits then
          fits, which = max(wakes, now + MS), charge.limit
        end
      end
      if fits > at then at, name, limit = fits, policy.name, which end
    end
  end
  if name then return at, name, limit end
  local has_predecessor = call('EXISTS', prefix .. 'lane:' .. lane) == 1
    or not is_caller and require('layouts').has_predecessor(demand, lane)
  if has_predecessor then return now + MS, demand[1][1], '@line' end
end

return { yield = yield }
