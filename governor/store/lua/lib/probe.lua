-- The rate that refusals imply, in cost a microsecond. A single one may be spurious, so it is only recorded as
-- unconfirmed. After a second or a sudden refusal the rate falls to `low` and searches upward. Once that has found
-- the vendor's rate, `high`, it lingers just below, since each refusal costs a hold. Either way it ends by climbing
-- to `top`, the configured rate, in case the quota is back.
local core = require('core')
local now, SECOND = core.now, core.SECOND
local min, max = math.min, math.max

local CLIMBS, CLIMB = 40 * SECOND, 12 * SECOND -- when the climb begins after a refusal, and how long it takes
local AFTERMATH = 300 * SECOND -- it then stays at `top`, or else the burst that was saved up would go all at once
local LINGER, FEWEST = 20 * SECOND, 45 -- the least time, and the fewest calls, before it passes `high` again
local DEEP_CUT, SHARP_CUT, CUT, LIGHT_CUT, LEAST = 0.47, 0.72, 0.85, 0.93, 0.01
local HEADROOM = 0.985
local OVERSHOT = 0.97 -- a search has gone a little past the vendor's rate by the time that it is refused
local CONFIRMATION_TIMEOUT = 60 * SECOND -- or the time for FEWEST calls; rarer refusals cost less than a lower rate
local WINDOW = 2.5 * SECOND -- a longer hold is a wait for the end of a window

local function is_back(p, t) return t >= p.climbs + CLIMB end
local function ends(p) return p.climbs + CLIMB + AFTERMATH end

local function before_climb(p, t)
  if not p.high then
    local steps = max(0, t - p.resumes) / p.step
    return min(p.top, p.low * (1 + steps * (0.02 + steps * 0.007)))
  end
  local past = max(0, t - p.began) - p.linger
  if past < 0 then return p.high * (1 + (1 - LIGHT_CUT) * past / p.linger) end
  return min(p.top, p.high * (1 + 0.1 * past / LINGER + 0.2 * (past / LINGER) ^ 2))
end

local function rate(p, t)
  if t >= ends(p) then return nil end
  if t < p.climbs then return before_climb(p, t) end
  local from = before_climb(p, p.climbs)
  return from * (p.top / from) ^ (min(1, (t - p.climbs) / CLIMB) ^ 2)
end

-- The vendor's rate, if two refusals tell it; and the rate to search from if not. The quota was spent at both, so
-- `gained`, the rate of what passed between them, is the vendor's own, less what spilled while we were slow.
local function estimate(p, old)
  local gained = max(0, p.passed) / max(p.resumes - old.resumes, p.began - old.began)
  local flow = min(p.flow, old.high and rate(old, p.at) or OVERSHOT * rate(old, p.at - old.step))
  p.sudden = p.at < old.resumes + 1.5 * old.lag
  local hopeless = old.sudden and not old.high or old.at_top and old.high
  local low = max((hopeless and DEEP_CUT or SHARP_CUT) * p.flow, min(0.95 * gained, CUT * flow))
  if p.resumes - p.began > WINDOW and gained > DEEP_CUT * flow then return min(flow, 1.06 * gained), low end
  if p.sudden then
    return old.high and not (old.sudden or old.at_top) and max(CUT * flow / LIGHT_CUT, min(flow, gained)) or nil, low
  end
  -- While slow refusals were on their way, the vendor took all that it could.
  local blind = p.began - p.at
  if blind > SECOND then
    return min(flow, max(SHARP_CUT * flow, min(1.2 * gained, 1.03 * (p.flow - p.refused / blind)))), low
  end
  return min(flow, max(1.5 * gained, CUT * flow)), low
end

-- The rate of the calls that succeeded between the unconfirmed refusal and the one that confirmed it. If both were
-- real, the quota was exhausted at both, so that is the vendor's rate. Idle time in between counts as successful.
local function get_confirmed_rate(p)
  local first = p.unconfirmed
  local elapsed = max(p.resumes - first.resumes, p.began - first.began, 1)
  local passed = max(p.passed, p.flow * (p.at - first.resumes) - p.typical)
  return min(p.flow, passed / elapsed)
end

local function draw(p)
  p.low, p.at_top = DEEP_CUT * p.flow, p.flow > 0.97 * p.top
  p.high = p.stands and p.flow or nil
  if p.old then p.high, p.low = estimate(p, p.old) end
  if p.unconfirmed then p.low = max(p.low, LIGHT_CUT * get_confirmed_rate(p)) end
  p.low, p.high = max(p.low, LEAST * p.top), p.high and max(p.high, LEAST * p.top)
  local slowest = FEWEST * p.typical / (p.high or p.low)
  p.linger, p.step = max(LINGER, slowest), max(p.lag, slowest / 20)
  p.climbs = max(p.climbs or 0, p.began + max(CLIMBS, slowest))
end

-- Whether the refusal of a call that was admitted at `at` is too long after the curve `old` to be related to it.
local function is_stale(old, at) return not old or is_back(old, at - LINGER) end

-- Makes `p`, which has the fields that `after` takes, the record of an unconfirmed refusal.
local function create_unconfirmed(p)
  p.began, p.ends = now, p.resumes + max(CONFIRMATION_TIMEOUT, FEWEST * p.typical / p.flow)
  return p
end

-- The curve after a refusal. `p` has the `flow` of calls before it, `top`, the `typical` cost, the `total` charged,
-- the time `at` which the call was admitted, when its hold ends (`resumes`), and how long a refusal takes (`lag`).
-- It may have the `unconfirmed` refusal that this one confirms.
local function after(old, p, cost)
  p.began, p.refused, p.top = now, 0, HEADROOM * p.top
  if p.unconfirmed then
    p.passed = p.total - p.unconfirmed.total - cost
  elseif not is_stale(old, p.at) then
    p.passed = p.total - old.total - cost
    if p.passed < p.typical / 2 then -- nothing passes at any rate, so only the hold goes on
      old.total, old.resumes, old.climbs = p.total, p.resumes, max(old.climbs, now + CLIMBS / 2)
      draw(old)
      return old
    end
    p.old, old.old = old, nil
  end
  draw(p)
  return p
end

-- A call that was in flight at the last refusal has been refused too.
local function also(p, at, cost, resumes)
  local previous = p.old or p.unconfirmed
  if previous and at <= previous.began then return end
  p.passed, p.refused = p.passed and p.passed - cost, p.refused + cost
  p.at, p.resumes = min(p.at, at), resumes > now and max(p.resumes, resumes) or p.resumes
  draw(p)
end

return {
  rate = rate, is_back = is_back, is_stale = is_stale, ends = ends, create_unconfirmed = create_unconfirmed,
  after = after, also = also,
}
