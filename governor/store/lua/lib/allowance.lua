-- What the vendor said is left, less what has been admitted since. It is `level` at `at`, gains `rate` up to `most`,
-- and says nothing from `ends` on. A window is one that gains nothing. `said` is when the call that told it was made,
-- and `basis` the same for the figure that `level` goes back to.
local core = require('core')
local now, SECOND, FOREVER = core.now, core.SECOND, core.FOREVER
local ceil, min, max = math.ceil, math.min, math.max

local OUTLAST = 10 * SECOND -- a proven bucket is followed for this long after it would have been full
local OVERTAKE = SECOND -- calls that are admitted this close together may reach the vendor in either order

local function left(a, t)
  return t < a.ends and min(a.most, a.level + a.rate * max(0, t - a.at)) or FOREVER
end

local function earliest(a, t, cost)
  local lacking = min(cost, a.most) - a.level
  if lacking <= 0 then return t end
  return max(t, a.rate > 0 and min(a.ends, a.at + ceil(lacking / a.rate)) or a.ends)
end

local function take(a, t, cost)
  if t < a.ends then a.level, a.at = left(a, t) - cost, max(t, a.at) end
end

-- The vendor's figure may already allow for the true cost of a call that it had seen.
local function refund(a, t, at, amount)
  if at > a.basis then take(a, t, -amount) end
end

-- How fast a quota refills. A reset in whole seconds hides how much sooner it is full, so `usual` gets the doubt.
local function refill_rate(reading, usual)
  local used, length = reading.most and reading.most - reading.left, reading.resets and reading.resets - reading.at
  if not (used and length) or used <= 0 or length <= 0 then return usual end
  return max(used / length, min(usual, used / max(1, length - reading.slack)))
end

-- The allowance that one reading gives, when `since` has been charged after its call.
local function of(reading, since, b, refills, proven, edge)
  local a = { level = reading.left - since, at = now, rate = 0, most = FOREVER, said = reading.at }
  a.basis = reading.at
  a.resets = not refills and edge or reading.resets or (b.r.kind == 'fixed' and b.s.ends) or reading.at + b.r.period
  a.ends = a.resets
  if refills then
    a.rate, a.most = refill_rate(reading, b.r.n / b.r.period), max(reading.most or FOREVER, reading.left)
    a.level, a.ends = a.level + a.rate * (now - reading.at), proven and max(now, a.resets) + OUTLAST or a.resets
  end
  return a
end

-- Of two allowances, the one to go by. A higher figure must come from a call that is surely later.
local function merge(old, new, again)
  if not old or old.ends <= now or (old.rate > 0 and new.rate == 0 and new.said > old.said and not again) then
    new.firm = now + OVERTAKE
    return new
  end
  if new.said < old.said - OVERTAKE or (new.ends <= now and new.said <= old.said) then return old end
  local later = new.said > old.said and not again
  local renewed = new.rate == 0 and new.resets > old.resets + SECOND / 2 and new.said > old.resets - SECOND / 2
  local before, after = left(old, now), left(new, now)
  if later and (renewed or new.said > old.firm) and after > before then
    new.firm = now + OVERTAKE
  elseif after <= before then
    new.firm = after < before / 2 and now + OVERTAKE or old.firm
  elseif later and new.rate > 0 and old.rate > 0 then
    new.level, new.basis, new.firm = before, old.basis, old.firm
  else
    return old
  end
  new.said = max(new.said, old.said)
  return new
end

return {
  left = left, earliest = earliest, take = take, refund = refund, refill_rate = refill_rate, of = of, merge = merge,
}
