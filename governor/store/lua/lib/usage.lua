-- How much of each limit is used, for `status`.
local core = require('core')
local buckets = require('buckets')
local now, UNIT = core.now, core.UNIT
local floor, ceil, max, min = math.floor, math.ceil, math.max, math.min

-- A leaky bucket saves nothing up, so what would fit now says little. Its use is that of the last period.
local function leaky_use(r, s)
  if not s.last or s.last + r.period <= now then return 0, 0 end
  local rest = s.last + r.period - now
  if r.costs then return r.n - require('log').left(r, s, max(now, s.last)), rest end
  local before, lately = s.before, s.lately
  if floor(now / r.period) > floor(s.last / r.period) then before, lately = lately, 0 end
  -- The estimate may overshoot the limit by a start, but only a lowered limit is really exceeded.
  return min(max(r.n, before, lately), lately + ceil(before / UNIT * (1 - now % r.period / r.period)) * UNIT), rest
end

-- How long until the bucket is full again. Nobody knows that of slots, so they give 0.
local function resets_in(b)
  if not (b.algorithm and b.s.last) then return 0 end
  return max(0, b.algorithm.full(b.r, b.s, max(now, b.s.last)) - now)
end

-- The use under one rule alone. It exceeds the rule after that is lowered, or after tasks settle for more.
local function get_rule_use(r, s)
  local time = max(now, s.last or now)
  local used = r.capacity - require('algorithms')(r.kind).left(r, s, time)
  if r.kind == 'fixed' and s.ends and time < s.ends then used = used + s.owed end
  return r.costs and used or ceil(used / UNIT - 1e-9) * UNIT
end

local function get_use(b, left, has_preallocations)
  local rules = require('rules')
  local r = rules.parse(b.rule)
  local used = get_rule_use(r, b.s)
  if r.kind == 'smooth' or r.kind == 'interval' then
    -- A bucket keeps its level over a change of rule, so only its total, and the rule beneath, still tell its use.
    used = min(used, b.s.total or 0)
    for text, state in pairs(b.s.others or {}) do
      local other = rules.parse(text)
      if other.kind == r.kind and other.period == r.period and other.n > r.n then
        used = max(used, get_rule_use(other, state))
      end
    end
  end
  -- What the vendor says is spent counts too, as do starts that are preallocated.
  if b.heard or has_preallocations then used = max(used, r.capacity - left) end
  return max(0, used)
end

local function read(b, has_preallocations)
  local r, left, resets = b.r, buckets.left(b), resets_in(b)
  local used = b.used
  if r.kind == 'leaky' then
    used, resets = leaky_use(r, b.s)
    local said = b.heard and b.heard.allowance and require('allowance').left(b.heard.allowance, now)
    left = max(0, min(r.n - used, said or r.n))
  end
  left = r.costs and left or floor(left / UNIT) * UNIT
  used = used or get_use(b, left, has_preallocations)
  if r.kind == 'smooth' and r.costs and used > 0 then -- its level rises all the time, so the last digits are noise
    local step = 10 ^ (floor(math.log10(used)) - 5)
    used = ceil(used / step - 1e-6) * step
    left = max(0, min(left, r.capacity - used))
  end
  return {
    used = used, left = left, resets = resets, learned = b.learned,
    seen = (b.s and b.s.last or b.used or 0) > 0,
    rate = { r.n, r.period, r.kind == 'fixed' and r.option % 100 or 0 }, guessed = b.plan == false,
  }
end

-- For some of a policy's limits, and one key's digest. Returns the figures of each, by its name.
local function of(policy, limits, digest)
  local wanted, figures = {}, {}
  for i, limit in ipairs(limits) do wanted[i] = { limit, digest, 0 } end
  local state = buckets.read_demand({ { policy, {}, wanted } }, buckets.open_bucket)[1]
  for _, charge in ipairs(state.charges) do figures[charge.limit] = read(charge.bucket, state.advanced) end
  return figures
end

return { of = of, resets_in = resets_in }
