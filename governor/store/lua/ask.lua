-- The gate, for a call that has no ticket.
-- ARGV: time, demand, lane, call id, lease id for any slots, and the time of an earlier charge to hand back, or ''.
-- A task adds its predecessors; see predecessors.lua.
-- A call that was admitted and overslept asks again with that time, or 0 once it is handed back. It keeps its
-- slots, and yields to nobody.
local core = require('core')
local buckets = require('buckets')
local decision = require('decision')

local answer = decision.earlier_answer(ARGV[4])
if answer then return answer end
local demand, charged = cjson.decode(ARGV[2]), tonumber(ARGV[6])
if charged and charged > 0 and core.set_expiring(core.prefix .. 'receipt:-' .. ARGV[4], '', core.RECEIPT, 'NX') then
  require('charges').refund_admission(demand, charged)
end
local requester = not charged and (ARGV[5] == '' and 'caller' or 'task') -- only a first try may change a key's plan
local policies = buckets.read_demand(demand, function(policy, id, rule)
  if policy.plans then policy.requester = requester end
  return buckets.open_bucket(policy, id, rule)
end)
return (decision.decide(demand, policies, ARGV[3], ARGV[4], ARGV[5], charged ~= nil, nil, nil, ARGV[7]))
