-- What a vendor said to one call. ARGV: time, JSON {at, remaining, again, policies}. Each policy has its own
-- `demand`, the `readings` of its headers, and for a refusal `refused`: {limits, held, length}; see hearing.py.
-- Returns now, how many policies had a limit for some reading, and the longest answer of `blame.judge`.
local core = require('core')
local buckets = require('buckets')
local lessons = require('lessons')
local now = core.now

local heard, matched, aside = cjson.decode(ARGV[2]), 0, 0
heard.at = math.min(heard.at or now, now)

local function held_charge(policy, limit)
  for _, charge in ipairs(policy.charges) do
    if charge.limit == limit and charge.keyed then return charge end
  end
end

for _, news in ipairs(heard.policies) do
  local demand, refused = cjson.decode(news.demand), news.refused
  local policy = buckets.read_demand(demand, buckets.open_bucket)[1]
  -- A refusal's headers alone would only ever show an empty quota, so they count where others are observed too.
  if (not refused or lessons.is_observed(policy)) and lessons.observe(policy, news.readings, heard) then
    matched = matched + 1
  end
  if refused then
    local ends = now + refused.length
    lessons.refused(policy, refused.limits, heard, ends)
    local charge = held_charge(policy, refused.held)
    aside = math.max(aside, require('blame').judge(policy, demand[1], charge, heard.at, ends))
  end
end
return { now, matched, aside }
