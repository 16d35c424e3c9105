-- Buckets: a limit's rule and state for one key, read from Redis and written back.
local core = require('core')
local algorithm_of = require('algorithms')
local rules = require('rules')
local prefix, call, whole, now = core.prefix, core.call, core.whole, core.now
local MS, SECOND, FOREVER, UNIT = core.MS, core.SECOND, core.FOREVER, core.UNIT
local floor, min, max = math.floor, math.min, math.max

-- An idle state is kept a little longer, for a rule that may yet come. A limit without keys has only one.
local LINGER, HOUR = 5 * SECOND, 3600 * SECOND

local function is_keyed(id) return id:byte(-1) ~= 58 end -- ':'

-- Charges a state, and keeps the counts that every algorithm understands. 0.1.0 reads `before` and `lately`.
local function charge_state(algorithm, r, s, t, cost)
  if not s.last then
    s.marks = ''
  elseif floor(t / SECOND) ~= floor(s.last / SECOND) then
    require('history').mark(s)
  end
  algorithm.take(r, s, t, cost)
  local periods = s.last and floor(t / r.period) - floor(s.last / r.period) or 2
  if periods > 0 then s.before, s.lately = periods == 1 and s.lately or 0, 0 end
  s.last, s.lately, s.total = t, s.lately + cost, (s.total or 0) + cost
end

-- `rule` is one rule's text, or a stack of them. Only a change, or a stack, loads the modules that deal with those.
-- plans.lua comes back with a key's own rule, the state that it has read (false for none), and when its plan changed.
local function open_bucket(policy, id, rule, s, changed)
  local stack = type(rule) == 'table' and rule
  rule = stack and stack[1] or rule
  -- A call that brings a plan is spared a parse that would only find the count 0.
  local r = not (s == nil and policy.plans and rules.is_planned(rule)) and rules.parse(rule)
  if not r or r.n == 0 or stack and stack.planned then return (require('plans').open(policy, id, stack or rule)) end
  local b = { id = id, rule = rule, r = r, algorithm = algorithm_of(r.kind), s = false } -- sized once
  if not b.algorithm then
    for i = 2, stack and stack.binding or 0 do r.n = min(r.n, rules.parse(stack[i]).n) end
    b.used = require('slots').count_leases(id) * UNIT
    if b.used == 0 and core.eviction == 'all' then require('eviction').verify_leases(id) end
    return b
  end
  if s == nil then
    s = call('GET', prefix .. 'state:' .. id)
    s = s and cmsgpack.unpack(s)
  end
  if not s then
    s = {}
    -- If Redis has evicted or lost the state, the safe guess is that the budget was spent.
    local linger = is_keyed(id) and LINGER or HOUR
    local spent_at = policy.pinned and require('eviction').get_spent_time(policy, id, r, linger) or 0
    if policy.lost then spent_at = max(spent_at, require('losses').get_spent_time(policy, r) or 0) end
    if spent_at > 0 then
      charge_state(b.algorithm, r, s, spent_at, r.kind == 'leaky' and not r.costs and min(UNIT, r.n) or r.capacity)
    elseif r.kind == 'leaky' and now < policy.changed + HOUR and is_keyed(id) then
      s = require('carry').assume_start(policy, id, r, HOUR)
    end
    s.rule = rule
  end
  if s.last and (stack or s.rule ~= rule or s.others or not s.marks) then
    s = require('carry').carry(s, stack or { rule }, changed or policy.changed)
  end
  b.s = s
  if stack then require('layers').combine(b, stack) end
  if policy.lost and (b.s.last or 0) < policy.lost and not policy.skips_deficits then
    require('losses').apply_deficits(policy, b)
  end
  b.saved_total = b.s.total or 0
  if policy.heard then require('learning').apply(policy, b) end
  if policy.advanced then require('advances').apply(b) end
  return b
end

local function earliest(b, t, cost)
  if cost == 0 then return t end
  if core.held_until then t = max(t, core.held_until) end
  if b.algorithm then return b.algorithm.earliest(b.r, b.s, max(t, b.s.last or t), cost) end
  if b.used + cost <= b.r.n then return t end
  return t + SECOND -- nobody knows; a freed slot wakes the line
end

local function take(b, t, cost)
  if not b.algorithm then
    b.used = b.used + UNIT
  elseif cost > 0 then
    charge_state(b.algorithm, b.r, b.s, max(t, b.s.last or t), cost)
  end
end

local function left(b)
  return max(0, b.algorithm and b.algorithm.left(b.r, b.s, max(now, b.s.last or now)) or b.r.n - b.used)
end

local function save(policy, b)
  if policy.news then require('replan').announce(policy, b.id) end
  if b.also_save then b.also_save() end
  if not b.s.last then return end
  local earlier = core.charged[b.id]
  b.charged = b.s.total - (b.saved_total or b.s.total) + (earlier and earlier.charged or 0)
  b.saved_total, core.charged[b.id] = b.s.total, b
  b.s.rule = b.rule
  if b.s.others then b.s.seen = b.s.total end
  local key, idle = prefix .. 'state:' .. b.id, max(now, b.algorithm.idle(b.r, b.s), b.s.keep or 0)
  local ends = min(FOREVER, idle + (is_keyed(b.id) and LINGER or HOUR))
  if policy.pinned then
    call('SET', key, cmsgpack.pack(b.s))
    require('pins').pin(key, ends)
  else
    call('SET', key, cmsgpack.pack(b.s), 'PX', whole((ends - now) / MS))
  end
end

-- Reads a demand: a list of {policy, keys, {{limit, key, cost, plan}, ...}, shadow}. `open` yields each bucket.
-- A limit whose rule Redis lacks is left out, and marks its policy `undeclared`.
local function read_demand(demand, open)
  local policies = {}
  for i, entry in ipairs(demand) do
    local name = entry[1]
    local fields = { 'held', 'lost', 'changed', 'tick', 'pinned', 'orphan', 'reserve', 'advanced', 'heard', 'refunded' }
    for _, wanted in ipairs(entry[3]) do
      local at = #fields
      fields[at + 1], fields[at + 2] = 'limit:' .. wanted[1], 'live:' .. wanted[1]
      fields[at + 3] = 'set:' .. wanted[1] .. ':'
      if wanted[2] ~= '' then fields[at + 4] = fields[at + 3] .. wanted[2] end
    end
    local key = prefix .. 'policy:' .. name
    local found = call('HMGET', key, unpack(fields))
    local policy = {
      name = name, key = key, keys = entry[2], shadow = entry[4], asked = entry[3], charges = {},
      held = tonumber(found[1]) or 0, lost = tonumber(found[2]), changed = tonumber(found[3]) or 0,
      tick = tonumber(found[4]), pinned = found[5] == '1', orphan = found[6], reserve = tonumber(found[7]),
      advanced = found[8], heard = (tonumber(found[9]) or 0) > now, refunded = tonumber(found[10]),
    }
    if policy.held > now and entry[2][1] then policy.keys = require('names').hold_keys(entry) end
    if policy.held > now and core.eviction == 'all' then require('eviction').verify_holds(policy) end
    if core.held_until then policy.held = max(policy.held, core.held_until) end -- so that nothing is preallocated
    local at = 10
    for _, wanted in ipairs(entry[3]) do
      local keyed = wanted[2] ~= ''
      local rule, live, for_all, for_key = found[at + 1], found[at + 2], found[at + 3], keyed and found[at + 4]
      at = at + (keyed and 4 or 3)
      if rule then
        if (live and live ~= rule) or for_all or for_key then
          rule = require('stacks').stack(key, wanted[1], rule, live, for_all, for_key)
        end
        local id = name .. ':' .. wanted[1] .. ':' .. wanted[2]
        if wanted[4] then
          policy.plans = policy.plans or {}
          policy.plans[id] = wanted[4]
        end
        policy.charges[#policy.charges + 1] = {
          id = id, policy = name, limit = wanted[1], keyed = keyed, cost = wanted[3] or UNIT,
          bucket = open(policy, id, rule),
        }
      else
        policy.undeclared = true
      end
    end
    policies[i] = policy
  end
  return policies
end

return {
  open_bucket = open_bucket, earliest = earliest, take = take, left = left, save = save, read_demand = read_demand,
}
