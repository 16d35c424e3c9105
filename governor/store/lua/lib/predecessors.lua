-- Orders the admission checks of one worker. A request's predecessors are the earlier tasks of its key that other
-- pool processes are checking at the same time, as a JSON list of {lease id, demand}. The first call of each has its
-- lease id as call id, so its idempotency record shows that it was admitted.
local core = require('core')
local buckets = require('buckets')
local prefix, call, MS = core.prefix, core.call, core.MS

local RETRY_DELAY = MS
-- A request need not wait for its predecessors if each bucket has this many times the capacity that they and it
-- need. The excess covers requests of other keys and workers that are admitted in between.
local SAFETY_FACTOR = 8
local REFILL_TIME = 25 * MS -- what a continuously refilled bucket gains in this time counts as capacity

local function add_costs(costs, demand)
  for _, policy_demand in ipairs(cjson.decode(demand)) do
    for _, charge in ipairs(policy_demand[3]) do
      local name = policy_demand[1] .. ':' .. charge[1]
      costs[name] = (costs[name] or 0) + (charge[3] or core.UNIT)
    end
  end
end

local function has_spare_capacity(policies, pending_costs)
  for _, policy in ipairs(policies) do
    for _, charge in ipairs(policy.shadow and {} or policy.charges) do
      local rule, reserved = charge.bucket.r, (charge.need or charge.cost) - charge.cost
      local refill = rule.smooth and rule.n * REFILL_TIME / rule.period or 0
      local required = charge.cost + (pending_costs[policy.name .. ':' .. charge.limit] or 0)
      if buckets.left(charge.bucket) + refill - reserved < SAFETY_FACTOR * required then return false end
    end
  end
  return true
end

-- For a request that its limits admit. Returns 'ok'; 'wait' and a delay, while a predecessor is undecided; or
-- 'queue', if one was deferred.
local function check_predecessors(encoded_predecessors, policies)
  local predecessors, keys, pending_costs = cjson.decode(encoded_predecessors), {}, {}
  for index, predecessor in ipairs(predecessors) do
    keys[2 * index - 1] = prefix .. 'receipt:' .. predecessor[1]
    keys[2 * index] = prefix .. 'deferred:' .. predecessor[1]
  end
  local records = call('MGET', unpack(keys))
  for index, predecessor in ipairs(predecessors) do
    if not records[2 * index - 1] then
      if records[2 * index] then return 'queue', 0 end
      add_costs(pending_costs, predecessor[2])
    end
  end
  if not next(pending_costs) or has_spare_capacity(policies, pending_costs) then return 'ok', 0 end
  return 'wait', RETRY_DELAY
end

return { check_predecessors = check_predecessors }
