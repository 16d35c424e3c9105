-- Leaky bucket: s.debt is the time still to drain at s.last. A start may be early by the tolerance, so that
-- one late start does not delay all the rest; the spacing is wider to match. Spacing alone cannot keep
-- unequal costs within N, so those also keep a log. r.option is the warm-up.
local core = require('core')
local MS, UNIT = core.MS, core.UNIT
local floor, ceil, min, max = math.floor, math.ceil, math.min, math.max

local COLD = 0.2 -- the share of the rate at which a warm-up begins

local function tolerance(r) return min(floor(r.period / 100), 25 * MS) end
local function spacing(r) return (r.period + tolerance(r)) / r.n end
local function debt_at(s, t) return s.debt and max(0, s.debt - (t - s.last)) or 0 end

local function earliest(r, s, t, cost)
  if s.debt then t = max(t, s.last + ceil(s.debt - tolerance(r))) end
  return r.costs and require('log').earliest(r, s, t, cost) or t
end

local function take(r, s, t, cost)
  local idle = s.debt and max(0, t - s.last - s.debt) or 0
  if r.costs then
    require('log').take(r, s, t, cost)
    local credit = idle < r.period and s.credit or 0
    s.credit, cost = max(0, credit - cost), max(0, cost - credit)
  end
  local gap = cost * spacing(r)
  if r.option > 0 then
    local warm = max(0, (s.warm or 0) - idle)
    s.stretch = min(1 / (COLD + (1 - COLD) * min(1, warm / r.option)), 1 + r.option / max(gap, 1))
    gap = gap * s.stretch
    s.warm = min(r.option, warm + gap)
  end
  s.debt = debt_at(s, t) + gap
end

local function left(r, s, t)
  local room = tolerance(r) - debt_at(s, t)
  if room < 0 then return 0 end
  return r.costs and require('log').left(r, s, t) or min(r.n, UNIT + room / spacing(r))
end

local function refund(r, s, t, at, amount)
  if r.costs then
    local sum = s.sum or 0
    require('log').refund(r, s, t, at, amount)
    amount = sum - (s.sum or 0)
  elseif s.last ~= at then
    return -- later starts were spaced from this one
  end
  local each = spacing(r) * (r.option > 0 and s.stretch or 1)
  local repaid = min(amount * each, debt_at(s, t))
  s.debt = s.debt - repaid
  if r.costs then s.credit = (s.credit or 0) + max(0, amount - repaid / each) end
end

local function idle(r, s) return s.last + max(r.period, s.debt + (s.warm or 0)) end

local function full(r, s, t)
  return max(t + ceil(debt_at(s, t)), r.costs and require('log').full(r, s, t) or t)
end

return {
  earliest = earliest, take = take, left = left, refund = refund, idle = idle, full = full, tolerance = tolerance,
  spacing = spacing, debt_at = debt_at,
}
