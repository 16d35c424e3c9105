-- Learns from one call: which of a policy's limits the news is about, and what follows for it.
-- A `heard` call has the time `at` which it was admitted, and the count `remaining` that the gate reported then.
local core = require('core')
local allowance = require('allowance')
local gauge = require('gauge')
local learning = require('learning')
local probe = require('probe')
local wake = require('wake')
local call, now, SECOND, FOREVER = core.call, core.now, core.SECOND, core.FOREVER
local min, max = math.min, math.max

local LONG = 300 * SECOND -- a limit with a longer period is a total, and says little about the pace
local DRAINED_SHARE = 0.1
local REORDER_TIME = 25 * core.MS -- calls that are admitted this close together may reach the vendor in either order
local MINUTE, CLOCK_SKEW = 60 * SECOND, 2 * SECOND

local function is_adaptive(policy) return call('HGET', policy.key, 'adaptive') == '1' end

local function is_blocked(b) return b.algorithm.earliest(b.r, b.s, now, min(1, b.heard.typical)) > now end

-- The rate limit among `names` with the lowest `rank`, which returns a list to compare, or nil to pass one over.
local function best(policy, names, rank)
  local wanted, chosen, lowest = {}, nil, nil
  for _, name in ipairs(names) do wanted[name] = true end
  for _, charge in ipairs(policy.charges) do
    local ranks = wanted[charge.limit] and charge.bucket.algorithm and rank(charge, charge.bucket)
    if ranks then
      local i = 1
      while lowest and i < #ranks and ranks[i] == lowest[i] do i = i + 1 end
      if not lowest or ranks[i] < lowest[i] then chosen, lowest = charge, ranks end
    end
  end
  return chosen
end

-- The period of the quota in `reading`, or a lower bound on it. Groq's daily quota has a per-minute quota's header
-- names, and resets in seconds while little is used, so its period follows from the rate at which it refills.
local function estimate_period(reading, b)
  if reading.period then return reading.period end
  local known = b.heard and b.heard.long_term
  if known and reading.most and known.size == reading.most then return known.period end
  if not reading.resets then return 0 end
  local reset = reading.resets - now - (reading.stamp and CLOCK_SKEW or 0)
  if not (reading.refills and reading.most and reading.left < reading.most) then return reset end
  -- The first calls of a per-minute window also use little and reset late, but its size is close to the limit's.
  local is_minute_window = reset <= MINUTE and reading.most <= 2 * b.r.n * max(1, MINUTE / b.r.period)
  local refill_time = (reset - reading.slack) * reading.most / (reading.most - reading.left)
  return is_minute_window and reset or max(reset, refill_time)
end

-- The limit of the same size; else a key's own, which holds up nobody else; else the shortest that spans the period.
local function limit_read(policy, reading)
  return best(policy, reading.limits, function(charge, b)
    if reading.counts_calls and b.r.costs then return nil end
    local short = estimate_period(reading, b) > 1.5 * b.r.period + 2 * SECOND
    return { b.r.n == reading.most and 0 or 1, charge.keyed and 0 or 1, short and FOREVER - b.r.period or b.r.period }
  end)
end

local function take_care(h, r)
  gauge.take_care(h.gauge, r, h.typical, function(t) return learning.total_at(h, t) end)
  gauge.steer(h.gauge, r, h.total, h.typical)
end

-- A limit with a long period is a total, so a multiple of its average rate would be far too slow for a burst.
local function spread_bursts(h, r, until_time)
  if r.period <= LONG then h.spread_until = max(h.spread_until or 0, until_time) end
end

-- Replaces a reset that is always one second with the true end of the window, once responses have located it.
local function refine_reset(h, r, reading)
  local g = h.gauge
  local is_one_second = reading.resets == reading.at + SECOND and reading.slack > 0 and g.longest <= SECOND
  if not is_one_second or not reading.most or r.costs then return end
  local window_phase = require('window_phase')
  local earlier_usage = reading.most - reading.left - core.UNIT
  local earliest = reading.left > 0 and learning.find_span_start(h, reading.at - REORDER_TIME, earlier_usage)
  if earliest then g.phase = window_phase.update(g.phase, earliest, reading.at) end
  local window_end = window_phase.get_window_end(g.phase, reading.at)
  if window_end then reading.resets, reading.slack, reading.is_window = window_end, 0, true end
end

local function take_reading(policy, charge, reading, heard)
  local b, h = charge.bucket, learning.open(policy, charge, heard)
  local before, waited = learning.pace(h, now) or FOREVER, is_blocked(b)
  local g = h.gauge or gauge.new(h.born)
  h.gauge = g
  reading.total = learning.total_at(h, heard.at)
  local since, adaptive = max(0, h.total - reading.total), is_adaptive(policy)
  reading.total = reading.total - charge.cost * min(1, h.excess / h.typical) -- its own refund is still to come
  if not reading.resets then reading.refills = b.r.smooth or false end
  learning.repace(h, function()
    refine_reset(h, b.r, reading)
    gauge.read(g, reading, b.r.n / b.r.period, h.typical)
    if reading.left < max(h.typical, charge.cost) and heard.at >= g.drained.at then g.drained = reading end
    local unexplained = h.unconfirmed or h.probe
    if unexplained and not unexplained.stands and gauge.explains(g, unexplained.at, h.typical) then
      h.probe, h.unconfirmed = nil, nil
      take_care(h, b.r)
    end
    if adaptive then gauge.steer(g, b.r, h.total, h.typical) end
    -- How much of a drained bucket refills for us depends on other clients, and only the next responses show that.
    if adaptive and g.refills and reading.left < DRAINED_SHARE * (reading.most or 0) then
      spread_bursts(h, b.r, now + 2 * b.r.period)
    end
  end)
  local refills = reading.resets and g.refills or not reading.resets and reading.refills
  if adaptive then since = since + max(0, gauge.taken_unseen(g, reading, h.typical)) end
  local new = allowance.of(reading, since, b, refills, g.level > 0.5, gauge.edge(g, reading))
  h.allowance = allowance.merge(h.allowance, new, heard.again)
  learning.keep(policy, b)
  if waited or (learning.pace(h, now) or FOREVER) > before then wake.poke(b.id) end
end

-- A quota with a much longer period than the limit's stops calls when it is exhausted, but does not set their rate.
local function record_long_term_quota(policy, charge, reading, heard, period)
  local b, h = charge.bucket, learning.open(policy, charge, heard)
  local was_blocked = is_blocked(b)
  if reading.most and h.gauge and h.gauge.last.most == reading.most then -- earlier readings had hidden the period
    learning.repace(h, function() h.gauge, h.allowance = nil, nil end)
  end
  -- Without a reset, the figure is enforced for the limit's period, and then the next call reads it again.
  local refills = reading.resets and reading.refills
  local charged_since = max(0, h.total - learning.total_at(h, heard.at))
  local reported = allowance.of(reading, charged_since, b, refills, false)
  h.long_term = allowance.merge(h.long_term, reported, heard.again)
  h.long_term.size, h.long_term.period = reading.most, period
  learning.keep(policy, b)
  if was_blocked then wake.poke(b.id) end
end

-- Readings come emptiest first. A limit takes only one, plus one long-term quota.
-- Returns whether any had a limit.
local function observe(policy, readings, heard)
  local taken, taken_long_term = {}, {}
  for _, told in ipairs(readings) do
    local reading = {
      limits = told.limits, counts_calls = told.counts_calls, left = told.left, most = told.most, at = heard.at,
      resets = told.reset and (told.stamp and now or heard.at) + told.reset, slack = told.slack, stamp = told.stamp,
      refills = told.refills, period = told.period,
    }
    local charge = limit_read(policy, reading)
    local period = charge and estimate_period(reading, charge.bucket)
    if charge and period > max(LONG, 2 * charge.bucket.r.period) then
      if not taken_long_term[charge] then record_long_term_quota(policy, charge, reading, heard, period) end
      taken_long_term[charge] = true
    elseif charge and not taken[charge] then
      taken[charge], reading.limits = true, nil
      take_reading(policy, charge, reading, heard)
    end
  end
  return (next(taken) or next(taken_long_term)) ~= nil
end

local function is_observed(policy)
  for _, charge in ipairs(policy.charges) do
    local h = charge.bucket.heard
    if h and (h.gauge or h.long_term) then return true end
  end
end

-- How fast calls were going before `at`, and the most that they may. Few calls, or a burst, say less than the pace.
local function flow(h, r, at)
  local usual, old = r.n / r.period, h.probe
  local allowed = learning.pace(h, at)
  local length = max(2 * SECOND, r.period > LONG and 0 or 10 * h.typical / (allowed or usual))
  local from = max(at - length, min(h.resumes or 0, at))
  local measured = at - from >= length / 2 and (learning.total_at(h, at) - learning.total_at(h, from)) / (at - from)
  if measured and not old and r.period <= LONG and at - h.born < length then measured = nil end
  local top = r.period > LONG and max(usual, old and old.top or measured or 0) or usual
  local rate = min(allowed or top, top)
  if measured and measured < (r.costs and 0.6 or 0.85) * rate then rate = max(measured, rate / 4) end
  return rate, top
end

-- One pace slows the calls enough. It goes to the limit that headers show spent, that has one, or that is most used.
local function limit_refused(policy, names, at)
  return best(policy, names, function(_, b)
    local share = b.s.last and max(b.s.lately, b.s.before) / b.r.n or 0
    local h = b.heard or {}
    local spent = h.gauge and gauge.explains(h.gauge, at, h.typical)
    return { spent and 0 or (h.probe or h.unconfirmed) and 1 or 2, max(b.r.period, LONG), -share }
  end)
end

-- The vendor has refused a call, for one of the limits in `names`, and the hold `ends` then.
local function refused(policy, names, heard, ends)
  local charge = is_adaptive(policy) and limit_refused(policy, names, heard.at)
  if not charge then return end
  local b, h = charge.bucket, learning.open(policy, charge, heard)
  local g, lag = h.gauge, now - heard.at
  learning.repace(h, function()
    if h.unconfirmed and h.unconfirmed.ends <= heard.at then h.unconfirmed = nil end
    if heard.at <= (h.refused or 0) then
      if h.unconfirmed then h.probe, h.unconfirmed = probe.after(nil, h.unconfirmed, charge.cost), nil end
      return h.probe and probe.also(h.probe, heard.at, charge.cost, ends)
    end
    -- While a slow refusal was on its way, calls went on spending the quota of the next moments too.
    h.refused = now + (lag > SECOND / 2 and min(b.r.period, 2 * SECOND) or 0)
    if g and gauge.explains(g, heard.at, h.typical) then return take_care(h, b.r) end
    local rate, top = flow(h, b.r, heard.at)
    local throttled = {
      flow = rate, top = top, typical = h.typical, total = h.total, at = heard.at, resumes = ends,
      lag = max(SECOND, min(lag, 3 * SECOND), min(b.r.period * 0.7, 2 * SECOND)), stands = g and g.surprises >= 3,
      unconfirmed = h.unconfirmed,
    }
    if h.unconfirmed or throttled.stands or not probe.is_stale(h.probe, heard.at) then
      h.probe, h.unconfirmed = probe.after(h.probe, throttled, charge.cost), nil
    else
      h.probe, h.unconfirmed = nil, probe.create_unconfirmed(throttled)
      spread_bursts(h, b.r, ends + max(SECOND, b.r.period / 2))
    end
  end)
  h.resumes = ends > now and max(h.resumes or 0, ends) or h.resumes
  if ends > now + SECOND / 2 then h.credit, h.last = 0, h.resumes end -- a hold earns no burst
  learning.keep(policy, b)
end

return { observe = observe, is_observed = is_observed, refused = refused }
