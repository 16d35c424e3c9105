-- The rate that a vendor's headers imply. The supply is what we have been charged plus what the vendor has left:
-- between two readings it grows by what a bucket gains, and falls by what other clients use. A window gains nothing
-- before its reset, which tells the two kinds apart. Rates are in cost a microsecond.
local core = require('core')
local allowance = require('allowance')
local now, MS, SECOND = core.now, core.MS, core.SECOND
local abs, ceil, exp, min, max = math.abs, math.ceil, math.exp, math.min, math.max

local MEMORY, FEWEST = 3 * SECOND, 20 -- slopes are taken over this long, or over this many calls if that is longer
local SCARCE = 0.95 -- of the configured rate; below it, calls are paced
local KEEP_PACING = 300 * SECOND -- or else the burst that was saved up would go all at once
local FRESH = 45 * SECOND -- with no reading for this long, the quota may be back
local HEADROOM, LEAST = 0.99, 0.01
local WINDOW_END_MARGIN = 3 * SECOND
local FULL = 0.75 -- a bucket this full may have spilled some of what it gained
local FULL_GROWTH_FACTOR = 1.5

-- all, early         fading sums over the spans between readings; `from` is the earliest time that they trust
-- last, base         the newest reading, and the newest that was not empty; `drained` is the newest that was
-- longest, lately    the longest wait for a reset, over two terms and over the one that began at `turned`
-- fullest, opening   the most that was ever left, and what the last window began with
-- level              from 0 to 1, how much the resets behave like those of a bucket; `flat`, the gains of a window
-- caution            a margin that grows with each refusal; `surprises` counts the recent ones
local function new(from)
  return {
    all = { gain = 0, time = 0 }, early = { gain = 0, time = 0, due = 0, ours = 0, moved = 0 },
    longest = 0, lately = 0, turned = now, fullest = 0, level = 0, flat = 0, caution = 0, surprises = 0, count = 0,
    paced_until = 0, steered_until = 0, fresh_until = 0, changed = now, from = from, drained = { at = 0 },
  }
end

local function fade(sums, kept)
  for name, value in pairs(sums) do sums[name] = value * kept end
end

-- Adds the span between two readings to `all`, and to `early` if no reset fell in it.
local function measure(g, a, b, usual, typical)
  local time, gain = b.at - a.at, b.total + b.left - a.total - a.left
  local kept = exp(-time / max(MEMORY, FEWEST * typical / max(g.rate or usual, usual / 4)))
  local refill, all, early = allowance.refill_rate(a, usual), g.all, g.early
  fade(all, kept)
  fade(early, g.refills and kept or kept ^ 0.4)
  g.surprises = g.surprises * exp(-time / (10 * SECOND))
  g.caution = g.caution * exp(-time / (30 * SECOND))
  local likely = max(allowance.refill_rate(a, 0), all.time > 0 and all.gain / all.time or usual)
  -- A quota that was full gives only a lower bound on its rate, so the estimate must be able to grow.
  local was_full = b.most and b.left + typical >= b.most
  if was_full then likely = FULL_GROWTH_FACTOR * likely end
  local spilled = (was_full or b.left > FULL * g.fullest) and min(usual, refill, likely) * time or gain
  all.gain, all.time = all.gain + max(gain, spilled), all.time + time
  if not (a.resets and b.resets) then return end
  local jumped = gain > 2 * typical + 1.5 * min(usual, refill) * time or was_full
  -- A span of several calls that gained nothing is a window's, and then any gain is a reset.
  local ours = b.total - a.total
  if ours >= 2.5 * typical then g.flat = g.flat + ((gain <= 0 and 1 or 0) - g.flat) / 6 end
  jumped = jumped or (g.flat > 0.15 and gain > typical / 2)
  local same = a.stamp and abs(b.resets - a.resets) < SECOND / 2
  local is_before_reset = b.at < a.resets - 10 * MS and (same or not jumped or b.at < a.resets - a.slack)
  if is_before_reset and not (b.is_window and b.left >= a.left) then -- a located boundary is only approximate
    early.gain, early.time, early.due = early.gain + gain, early.time + time, early.due + min(usual, refill) * time
    early.moved = early.moved + b.resets - a.resets
    if a.slack + b.slack == 0 then early.ours = early.ours + ours end
  end
  if a.left ~= b.left then -- in a true bucket, the time to refill follows what is missing
    local follows = abs(allowance.refill_rate(b, usual) / refill - 1) < 0.25 and b.resets - b.at ~= a.resets - a.at
    g.level = g.level + ((follows and 1 or 0) - g.level) / 4
  end
end

-- The longest wait for a reset of late: a window's length, or at most the time that a bucket takes to fill.
local function track_period(g, reading)
  if now > g.turned + (g.refills and 10 * SECOND or g.longest + 5 * SECOND) then
    g.longest, g.lately, g.turned = g.lately, 0, now
  end
  local length = reading.resets and reading.resets - reading.at or 0
  g.longest, g.lately = max(g.longest, length), max(g.lately, length)
end

-- Each call puts a bucket's reset off, and not a window's. Rounded resets hide that, but not what a bucket gains.
local function classify(g, usual, typical)
  local early = g.early
  if early.ours >= 3 * typical then
    g.refills = early.moved > min(early.ours / usual, early.time + 50 * MS) / 3
  elseif early.moved > early.time + 2 * SECOND then
    g.refills = true
  elseif early.due >= 4 * typical and early.time > g.all.time / 5 then
    g.refills, g.sure = early.gain > early.due / 10, true
  elseif not g.sure and g.all.time > SECOND and early.time <= g.all.time / 20 and early.ours < typical then
    g.refills = true
  end
end

-- When a reading's window ends. Each reset that was rounded up is a bound on the true one.
local function edge(g, reading)
  local resets = reading.resets
  if not resets or (g.edge and g.edge > resets - reading.slack and g.edge <= resets) then return resets and g.edge end
  if not g.edge or resets > g.edge - reading.slack then g.edge = resets end
  return resets
end

-- Takes in a reading. An empty quota hides how many calls it refused, and its quick reply overtakes the slow ones,
-- so slopes are taken between the others.
local function read(g, reading, usual, typical)
  local last, base = g.last, g.base
  if not last or reading.at > last.at then
    if last and last.most and reading.most and last.most ~= reading.most then
      local ratio = reading.most / last.most
      g.fullest, g.all.gain = g.fullest * ratio, g.all.gain * ratio
      fade(g.early, 0.25)
      fade(g.all, 0.25)
    end
    if last and reading.is_window and not last.is_window then -- the hidden boundary has distorted all of these
      fade(g.early, 0)
      g.surprises, g.caution = 0, 0
    end
    if last and last.resets and reading.at >= last.resets - last.slack and reading.left > last.left then
      g.opening = reading.left + reading.total - last.total
    end
    g.last = reading
  end
  if reading.most ~= g.last.most then return end
  g.count, g.fullest = g.count + 1, max(g.fullest, reading.left)
  if reading.left >= typical and (not base or reading.at > base.at) then
    if base and base.most == reading.most and base.at >= g.from then measure(g, base, reading, usual, typical) end
    g.base = reading
    classify(g, usual, typical)
  end
  if g.last.is_window then g.refills = false end
  if g.refills == nil then g.refills = reading.refills end
  track_period(g, reading)
end

-- The rate at which other clients use a window.
local function rivals(g, typical)
  return not g.refills and g.early.gain < -0.75 * typical and -g.early.gain / max(g.early.time, SECOND / 4) or 0
end

-- What they may have taken of a reading's figure by the time that our next call arrives.
local function taken_unseen(g, reading, typical)
  local others, ends = rivals(g, typical), edge(g, reading) or now
  return min(others * (ends - reading.at), others * (now - reading.at + typical / (g.rate or math.huge)) + typical)
end

local function window_of(g, r)
  local period = ceil(g.longest / SECOND - 0.1) * SECOND
  return (period <= 0 or abs(period - r.period) <= r.period / 10) and r.period or period
end

local function window_pace(g, r, since, typical)
  local reading, period = g.last, window_of(g, r)
  local others = rivals(g, typical)
  local whole = (reading.most or g.opening or r.n * period / r.period) / period
  local rate = max(whole / 10, HEADROOM * (whole - others) - g.caution / period)
  local rest = (edge(g, reading) or 0) - now
  if rest < SECOND / 2 or period < 2 * SECOND then return rate, rate, now end
  local spare = reading.left - since - g.caution - typical - others * (now - reading.at + rest)
  -- After a burst, slow down, or the window would end in a long stall. The margin ensures that it is still used up.
  local min_pace = min(rate, max(rate / 2, (spare + rate * WINDOW_END_MARGIN) / rest))
  return rate, max(min_pace, spare / rest), now + rest - SECOND / 4
end

-- Steers toward a margin: far enough from empty to be safe, and from full to waste nothing.
local function refill_pace(g, r, since, typical)
  local reading, usual = g.last, r.n / r.period
  local gain = min(g.all.time > SECOND / 2 and g.all.gain / g.all.time or usual, allowance.refill_rate(reading, usual))
  local lag = now - reading.at
  local least = max(0.03 * g.fullest, reading.slack > 0 and 2 * typical or 0)
  local margin = min(g.level > 0.5 and 0.45 * g.fullest or least, 4 * typical + gain * SECOND) + g.caution
  local level = min(g.fullest, reading.left - since + gain * lag)
  local time = max(2 * SECOND, 1.5 * lag, 4 * typical / max(gain, LEAST * usual))
  local longest = g.longest - (reading.stamp and reading.slack or 0)
  local ceiling = reading.most and longest > 0 and reading.most / longest or math.huge
  local pace = min(max(gain / 2, gain + (level - min(margin, g.fullest / 2)) / time), ceiling * HEADROOM)
  return min(gain + max(0, level - margin) / max(longest, SECOND), ceiling), pace, now + time
end

-- Sets `rate`, which can be kept up, and `pace`, which holds until `steered_until`.
local function steer(g, r, total, typical)
  local usual, since = r.n / r.period, total - g.last.total
  local rate, pace, till = (g.refills and refill_pace or window_pace)(g, r, since, typical)
  if not g.steady or abs(rate / g.steady - 1) > 0.15 then g.steady, g.changed = max(rate, LEAST * usual), now end
  g.rate, g.pace, g.steered_until = max(rate, LEAST * usual), max(pace, LEAST * usual), till
  g.scarce = g.rate < SCARCE * usual
  g.fresh_until = now + max(FRESH, 2 * typical / g.rate)
  if g.scarce then g.paced_until = now + KEEP_PACING end
end

-- Whether the headers account for the refusal of a call that was admitted at `at`.
local function explains(g, at, typical)
  if not g.last or g.count < 3 or g.fullest < 2 * typical then return false end
  return g.surprises < 3 and abs(g.drained.at - at) < 2 * SECOND
end

-- After a refusal that it should have foreseen. What we did not use of a window that ran out, others did.
local function take_care(g, r, typical, total_at)
  if g.scarce and now > g.changed + MEMORY then g.caution = min(g.caution + typical / 3, g.fullest / 4) end
  g.surprises, g.paced_until = g.surprises + 1, now + KEEP_PACING
  fade(g.all, min(1, SECOND / max(1, g.all.time)))
  local empty = g.drained
  if g.refills or not (empty.most and empty.resets) then return end
  local began = edge(g, empty) - window_of(g, r)
  local theirs, time = empty.most - (empty.total - total_at(began)), empty.at - began
  local doubt = (empty.stamp or empty.slack == 0) and typical / 2 or 2 * typical + 0.3 * theirs
  if began >= g.from and time > SECOND / 4 and theirs > rivals(g, typical) * time + doubt then
    g.early.gain, g.early.time, g.from = -theirs / time * SECOND, SECOND, began
  end
end

return {
  new = new, read = read, taken_unseen = taken_unseen, edge = edge, steer = steer, explains = explains,
  take_care = take_care,
}
