-- Arithmetic on counts and costs, which are thousandths with up to six decimal places.
-- A double cannot hold most decimal fractions, and their sums drift. So a state stores each amount rounded up to a
-- multiple of a power of two, on which + and - are exact, and `round` recovers the decimal value for comparisons.
-- Under a rule whose capacity is MAX_DECIMAL or more, that power of two is the resolution: 15 significant digits.
local floor, ceil, min, frexp, ldexp = math.floor, math.ceil, math.min, math.frexp, math.ldexp

local SCALE, MAX_DECIMAL = 1e6, 2 ^ 31

-- Returns the decimal value of `amount`, a sum or difference of costs and stored amounts.
local function round(rule, amount)
  if amount % 1 == 0 or rule.capacity >= MAX_DECIMAL then return amount end
  return floor(amount * SCALE + 0.5) / SCALE
end

-- Returns the value to store for `stored` + `change`, which is never less than their sum. `change` may be negative.
local function add(rule, stored, change)
  if change % 1 == 0 then return stored + change end
  local _, exponent = frexp(rule.capacity)
  local step = min(1, ldexp(1, exponent - 52))
  if rule.capacity >= MAX_DECIMAL then return stored + ceil(change / step) * step end
  return ceil(round(rule, stored + change) / step) * step
end

-- Returns the capacity that remains of `limit` after `stored` and `cost`. It is negative if `cost` does not fit.
local function subtract(rule, limit, stored, cost)
  return round(rule, limit - stored - cost)
end

-- Returns the number of periods of `rule` that `amount` needs, rounded up.
local function count_periods(rule, amount)
  local count = ceil(amount / rule.n)
  return subtract(rule, (count - 1) * rule.n, amount, 0) >= 0 and count - 1 or count
end

return { round = round, add = add, subtract = subtract, count_periods = count_periods }
