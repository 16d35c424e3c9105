-- The gate, for tasks that are about to start one after another. It stops at the first that cannot pass at once.
-- ARGV: time, JSON list of `Unused`, JSON list of {call id, demand, lane}. Returns now, and how many are admitted.
local core = require('core')
local buckets = require('buckets')
local decision = require('decision')

for _, row in ipairs(cjson.decode(ARGV[2])) do require('charges').cancel(cjson.decode(row[1]), row[2], row[3]) end
local asks = cjson.decode(ARGV[3])
if asks[1] and decision.earlier_answer(asks[1][1]) then return { core.now, 0 } end -- it came late, and is cancelled

local function open_bucket(policy, id, rule)
  if policy.plans then policy.requester = 'task' end
  return buckets.open_bucket(policy, id, rule)
end

for i, row in ipairs(asks) do
  local demand = cjson.decode(row[2])
  local policies = buckets.read_demand(demand, open_bucket)
  if decision.contended(policies, row[3]) or not select(2, decision.decide(demand, policies, '', row[1], '', true)) then
    return { core.now, i - 1 }
  end
end
return { core.now, #asks }
