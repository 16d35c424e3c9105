-- An oversized charge has a cost that the limit's definition allows, but that exceeds the capacity in force: that of
-- an override, or of a second live definition. Its entry waits for the rule to change, and holds no claim on the
-- bucket meanwhile, so other keys use the whole rate.
local core = require('core')
local line = require('line')

local SUFFIX = ':@oversized'
local SEPARATE = '+' -- prefix of a subqueue for oversized entries that have no key
local RECHECK_INTERVAL = 60 * core.SECOND -- for a rule change that wakes nothing, such as one by an older release

local function has_keys(entry)
  for _, policy_demand in ipairs(entry.entries) do
    if not policy_demand[4] and policy_demand[2][1] then return true end
  end
  return false
end

-- Returns the blocker for the first oversized charge of `policies` and the time to check it again, or nil.
-- Subqueues wait for it in the order of `score`, so the first one fits as soon as any does.
local function find_blocker(policies, time)
  for _, policy in ipairs(policies) do
    for _, charge in ipairs(policy.charges) do
      local required = charge.need or charge.cost
      if required > charge.bucket.r.capacity then
        local blocker = { id = charge.id .. SUFFIX, policy = policy.name, limit = charge.limit, score = required }
        return blocker, time + RECHECK_INTERVAL
      end
    end
  end
end

-- Entries without a key share one subqueue, where an oversized `entry` would block all the others. Moves it to a
-- separate subqueue of the same flow, and returns whether it did.
local function separate_entry(entry)
  if has_keys(entry) or entry.lane:sub(1, 1) == SEPARATE then return false end
  line.detach(entry)
  entry.lane = SEPARATE .. entry.lane
  line.enqueue(entry)
  return true
end

local function is_oversized_set(subqueue_set) return subqueue_set:sub(-#SUFFIX) == SUFFIX end

-- Call after the rule of `bucket_id` has changed.
local function wake_entries(bucket_id) require('wake').poke(bucket_id .. SUFFIX) end

return {
  find_blocker = find_blocker, separate_entry = separate_entry, is_oversized_set = is_oversized_set,
  wake_entries = wake_entries,
}
