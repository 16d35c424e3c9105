-- Charges that Redis has lost and no client could replay. They count as made when the loss was noticed.
-- A policy's `lost` alone means that all of its states are gone. After a rollback its `losses` says more, as JSON:
--   lost       the value of `lost` that it describes, so that it is void once `resume` deletes that
--   empty_at   when all states were gone, if they were
--   deficits   for each gap, {at, amounts}: what each limit lacks, or with no `amounts` everything. Nobody knows
--              which key made those charges, so each key is charged all of them.
-- Times are strings, since JSON would round them.
local core = require('core')
local call, whole, now = core.call, core.whole, core.now

local FORGET = 800 * 86400 * core.SECOND -- twice the longest calendar window

local function read(policy_key)
  local lost, text = unpack(call('HMGET', policy_key, 'lost', 'losses'))
  local losses = text and cjson.decode(text)
  return losses and losses.lost == lost and losses or { empty_at = lost or nil, deficits = {} }
end

local function write(policy_key, losses)
  local latest = tonumber(losses.empty_at) or 0
  for gap_id, deficit in pairs(losses.deficits) do
    if tonumber(deficit.at) < now - FORGET or deficit.amounts and not next(deficit.amounts) then
      losses.deficits[gap_id] = nil
    else
      latest = math.max(latest, deficit.at)
    end
  end
  if latest == 0 then return call('HDEL', policy_key, 'lost', 'losses') end
  losses.lost = whole(latest)
  call('HSET', policy_key, 'lost', losses.lost, 'losses', cjson.encode(losses))
end

-- Sets what `limit` lacks after a gap. A smaller amount never brings back a deficit that `resume` has lifted.
local function set_deficit(policy_key, gap_id, limit, amount, has_grown)
  local losses = read(policy_key)
  local deficit = losses.deficits[gap_id] or { amounts = {} }
  if not (has_grown or deficit.amounts[limit]) then return end
  deficit.at, deficit.amounts[limit] = has_grown and whole(now) or deficit.at, amount > 0 and amount or nil
  losses.deficits[gap_id] = deficit
  write(policy_key, losses)
end

-- All of a policy's states were gone at `empty_at`. Those that were made since, by a process that had not known
-- the policy, began with a full budget, so they are charged too.
local function record_empty(policy_key, empty_at)
  local is_recent = empty_at < now and now < empty_at + 60 * core.SECOND
  write(policy_key, { empty_at = whole(empty_at), deficits = { empty = is_recent and { at = whole(now) } or nil } })
end

-- Whether a charge made at `at` could still matter under `rule`.
local function is_in_effect(rule, at)
  return now < at + 2 * rule.period * math.max(1, rule.capacity / rule.n)
end

local function get_losses(policy)
  policy.losses = policy.losses or read(policy.key)
  return policy.losses
end

-- When a bucket that has no state counts as spent, if it does.
local function get_spent_time(policy, rule)
  local empty_at = tonumber(get_losses(policy).empty_at)
  return empty_at and is_in_effect(rule, empty_at) and empty_at
end

-- Charges `bucket` the deficits that came after its last charge; it has paid the others.
local function apply_deficits(policy, bucket)
  local limit, last_charge = bucket.id:match('([^:]*):[^:]*$'), bucket.s.last or 0
  for _, deficit in pairs(get_losses(policy).deficits) do
    local at, amount = tonumber(deficit.at), not deficit.amounts and core.FOREVER or deficit.amounts[limit]
    if amount and last_charge < at and is_in_effect(bucket.r, at) then
      at = math.max(at, bucket.s.last or 0)
      local is_paced = bucket.r.kind == 'leaky' and not bucket.r.costs
      local available = is_paced and math.min(core.UNIT, bucket.r.n) or bucket.algorithm.left(bucket.r, bucket.s, at)
      require('buckets').take(bucket, at, math.min(amount, available))
    end
  end
end

return {
  read = read, set_deficit = set_deficit, record_empty = record_empty, is_in_effect = is_in_effect,
  get_spent_time = get_spent_time, apply_deficits = apply_deficits,
}
