-- The decision: every limit over a call is charged, or none is.
local core = require('core')
local buckets = require('buckets')
local prefix, call, whole, now = core.prefix, core.call, core.whole, core.now
local SECOND, FOREVER, UNIT, RECEIPT = core.SECOND, core.FOREVER, core.UNIT, core.RECEIPT
local floor, min, max = math.floor, math.min, math.max

local MAX_RETRY_DELAY = 50 * core.MS -- a task that must wait longer is deferred; `PATIENCE` in admission.py
local HISTORY = 64 -- seconds of admissions that `status` can show

-- Whether `charge` fits no rule of its bucket: neither a live definition nor an override.
local function can_never_fit(policy, charge)
  local capacity = charge.bucket.max_capacity or charge.bucket.r.capacity
  local required = charge.need and require('levels').get_required_amount(charge, capacity, policy.reserve)
  return (required or charge.cost) > capacity
end

-- When a policy admits the call, and the limit that says so.
local function policy_earliest(policy, earliest_of)
  local at, limit = now, '@hold'
  if policy.held > now then at = require('holds').held_until_any(policy) end
  for _, charge in ipairs(policy.charges) do
    local need = charge.need or charge.cost
    if need > charge.bucket.r.capacity and can_never_fit(policy, charge) then return nil, charge.limit end
    local fits = earliest_of(charge.bucket, now, need)
    if fits > at then at, limit = fits, charge.limit end
  end
  return at, limit
end

-- Whether anyone is in line for this lane or these buckets, or may be under another definition, in one call.
local function contended(policies, lane)
  local keys = { prefix .. 'lane:' .. lane }
  for _, policy in ipairs(policies) do
    if not policy.shadow then keys[#keys + 1] = prefix .. 'redefined:' .. policy.name end
    for _, charge in ipairs(policy.shadow and {} or policy.charges) do
      keys[#keys + 1] = prefix .. 'rivals:' .. charge.id
      keys[#keys + 1] = prefix .. 'turns:' .. charge.id
    end
  end
  return call('EXISTS', unpack(keys)) > 0
end

-- Returns 'ok', or why not: 'wait', 'queue' (others come first), 'never' or 'undeclared'; then a time, policy and
-- limit. One that `has_turn` yields to nobody, and its lane only tells its level.
local function judge(demand, policies, lane, has_turn, is_caller)
  local at, name, limit = now, '', ''
  for _, policy in ipairs(policies) do
    if policy.undeclared then return 'undeclared', now, policy.name, '' end
    if policy.reserve then require('levels').keep_reserve(policy, demand, lane) end
    local fits, which = policy_earliest(policy, buckets.earliest)
    if policy.shadow then
      policy.would_wait = fits ~= now
    elseif not fits then
      return 'never', now, policy.name, which
    elseif fits > at then
      at, name, limit = fits, policy.name, which
    end
  end
  if not has_turn and lane ~= '' and contended(policies, lane) then
    local later, whose, which = require('newcomers').yield(demand, lane, is_caller)
    if later then return 'queue', max(at, later), whose, which end
  end
  return at > now and 'wait' or 'ok', at, name, limit
end

local function count_admissions(policy, count)
  if policy.refunded then -- see charges.lua
    local offset = min(tonumber(count), policy.refunded)
    if call('HINCRBY', policy.key, 'refunded', -offset) <= 0 then call('HDEL', policy.key, 'refunded') end
    count = count - offset
  end
  local admitted, tick = call('HINCRBY', policy.key, 'admitted', count), floor(now / SECOND)
  if policy.tick ~= tick then
    local before = whole(tick) .. ' ' .. whole(admitted - count)
    call('HSET', policy.key, 'tick', whole(tick), 'at:' .. tick % HISTORY, before)
  end
end

-- The gate's answer: "outcome time wait remaining limit policy", then a line for each shadow policy not charged.
local function answer_of(outcome, wait, remaining, limit, policy)
  local time = outcome == 'ok' and now + wait or now
  return string.format('%s %d %d %.15g %s ', outcome, time, wait or 0, remaining or 0, limit or '') .. (policy or '')
end

-- A charge that is made ahead of time holds back all of its buckets until then. So one key's wait must not do that
-- to a bucket that other keys share.
local function may_charge_ahead(policies, name, limit)
  local rates, shared = 0, false
  for _, policy in ipairs(policies) do
    for _, charge in ipairs(policy.charges) do
      rates = rates + (charge.bucket.algorithm and 1 or 0)
      shared = shared or (policy.name == name and charge.limit == limit and not charge.keyed)
    end
  end
  return limit ~= '@hold' and (shared or rates == 1)
end

-- `id` makes a repeat, after a lost reply, return the first answer. With no `lease`, no slot is kept.
-- A wait of up to `ahead` is admitted and charged at its end, since to ask again would take longer.
-- `predecessors` is given for a task whose order matters; see predecessors.lua.
local function decide(demand, policies, lane, id, lease, has_turn, counted, ahead, predecessors)
  local outcome, at, name, limit = judge(demand, policies, lane, has_turn, lease == '')
  if ahead and outcome == 'wait' and at <= now + ahead and may_charge_ahead(policies, name, limit) then
    outcome = 'ok'
  end
  if predecessors and outcome == 'ok' and predecessors ~= '[]' then
    local order_outcome, delay = require('predecessors').check_predecessors(predecessors, policies)
    if order_outcome ~= 'ok' then outcome, at, name, limit = order_outcome, now + delay, demand[1][1], '@order' end
  end
  if predecessors and (outcome == 'queue' or at > now + MAX_RETRY_DELAY) and outcome ~= 'ok' then
    redis.pcall('SET', prefix .. 'deferred:' .. id, '', 'PX', 2000) -- a full Redis must still answer
  end
  local remaining = floor(FOREVER / UNIT)
  for _, policy in ipairs(policies) do
    for _, charge in ipairs(policy.charges) do
      local b = charge.bucket
      if outcome == 'ok' and not policy.would_wait and (b.algorithm or lease ~= '') then
        buckets.take(b, at, charge.cost)
        if b.algorithm then buckets.save(policy, b) else require('slots').lease(policy, b.id, lease) end
      end
      local kept = charge.need and charge.need - charge.cost or 0
      if not policy.shadow then
        local is_fractional = b.r.costs and (charge.cost % UNIT ~= 0 or b.r.capacity % UNIT ~= 0)
        local left = max(0, buckets.left(b) - kept) / UNIT
        remaining = min(remaining, is_fractional and floor(left * 1e9 + 0.01) / 1e9 or floor(left))
      end
    end
    if outcome == 'ok' and not counted then
      count_admissions(policy, '1')
      if policy.would_wait then call('HINCRBY', policy.key, 'shadowed', '1') end
    end
  end
  local answer = answer_of(outcome, at - now, remaining, limit, name)
  if outcome == 'ok' then
    for _, policy in ipairs(policies) do -- those it did not charge have nothing to settle
      if policy.would_wait then answer = answer .. '\n' .. policy.name end
    end
    core.set_expiring(prefix .. 'receipt:' .. id, answer, RECEIPT)
  end
  return answer, outcome == 'ok'
end

local function earlier_answer(id)
  return call('GET', prefix .. 'receipt:' .. id)
end

return {
  judge = judge, decide = decide, answer_of = answer_of, earlier_answer = earlier_answer,
  contended = contended, count_admissions = count_admissions, policy_earliest = policy_earliest,
  can_never_fit = can_never_fit,
}
