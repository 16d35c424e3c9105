-- Sliding window counter: s.counts[1] is the slot of s.last, and the rest go back in time; r.option is the
-- number of slots. The weighted slot counts in whole tasks, rounded down: else each period would lose one.
local amounts = require('amounts')
local add, round, subtract = amounts.add, amounts.round, amounts.subtract
local UNIT = require('core').UNIT
local floor, ceil, min, max = math.floor, math.ceil, math.min, math.max

local function counts_at(r, s, t)
  local length = ceil(r.period / r.option)
  local slot, counts, sum = floor(t / length), {}, 0
  local shift = s.counts and slot - floor(s.last / length) or 0
  for i = 1, r.option + 1 do
    counts[i] = s.counts and s.counts[i - shift] or 0
    sum = sum + counts[i]
  end
  return counts, sum, slot * length, length
end

local function earliest(r, s, t, cost)
  local counts, sum, start, length = counts_at(r, s, t)
  for i = #counts, 1, -1 do
    sum = sum - counts[i]
    local room = subtract(r, r.n, sum, cost)
    if room >= 0 or i == 1 then
      room = max(0, room) + min(cost, UNIT) - min(1, cost / UNIT)
      return max(t, room >= counts[i] and start or start + ceil(length * (counts[i] - room) / counts[i]))
    end
    start = start + length
  end
end

local function take(r, s, t, cost)
  s.counts = counts_at(r, s, t)
  s.counts[1] = add(r, s.counts[1], cost)
end

local function left(r, s, t)
  local counts, sum, start, length = counts_at(r, s, t)
  local oldest = counts[#counts]
  local weighted = oldest * (1 - (t - start) / length)
  -- Under a limit with costs, one unit may be many tasks, or the entire budget.
  return subtract(r, r.n, sum - oldest, r.costs and round(r, weighted) or floor(weighted / UNIT) * UNIT)
end

local function refund(r, s, _, at, amount)
  local length = ceil(r.period / r.option)
  local i = 1 + floor(s.last / length) - floor(at / length)
  if s.counts[i] then s.counts[i] = max(0, add(r, s.counts[i], -amount)) end
end

local function idle(r, s) return s.last + r.period + ceil(r.period / r.option) end

local function full(r, s, t) return earliest(r, s, t, r.n) end

return { earliest = earliest, take = take, left = left, refund = refund, idle = idle, full = full }
