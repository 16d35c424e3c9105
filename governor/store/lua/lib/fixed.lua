-- Fixed window; algorithms.lua has the contract. s.count is the use of the window that closes at s.ends, and s.owed
-- an overrun that later windows pay off. A rule with an option follows a calendar, where s.window is that window's
-- number: so no day is granted twice if the clock steps back, or if workers disagree about a zone.
local amounts = require('amounts')
local add, round, subtract, count_periods = amounts.add, amounts.round, amounts.subtract, amounts.count_periods
local skew = require('core').skew
local floor, min, max = math.floor, math.min, math.max

local fixed = {}

local function window_at(r, s, t)
  if s.ends and t < s.ends then return s.ends, s.count, s.owed, s.window end
  local ends, skipped, number
  if r.option == 0 then
    ends, skipped = t - (t - skew) % r.period + r.period, s.ends and floor((t - s.ends) / r.period)
  else
    local calendar = require('calendar')
    number = max(calendar.window(r, t), s.window or -math.huge)
    ends, skipped = calendar.opening(r, number + 1), s.window and number - s.window - 1
    if number == s.window then return ends, s.count, s.owed, number end
  end
  local owed = skipped and max(0, add(r, s.owed, -skipped * r.n)) or 0
  return ends, min(owed, r.n), max(0, add(r, owed, -r.n)), number
end

-- The end of the window that comes `count` after this one.
local function later(r, ends, number, count)
  if count == 0 or not number then return ends + count * r.period end
  return require('calendar').opening(r, number + 1 + count)
end

function fixed.earliest(r, s, t, cost)
  local ends, count, owed, number = window_at(r, s, t)
  if subtract(r, r.n, count, cost) >= 0 then return t end
  return later(r, ends, number, max(0, count_periods(r, owed + cost) - 1))
end

function fixed.take(r, s, t, cost)
  local ends, count, owed, number = window_at(r, s, t)
  local fits = min(cost, max(0, r.n - count))
  s.ends, s.count, s.owed, s.window = ends, add(r, count, fits), add(r, owed, cost - fits), number
end

function fixed.left(r, s, t)
  local _, count = window_at(r, s, t)
  return round(r, r.n - count)
end

function fixed.refund(r, s, t, at, amount)
  if t >= s.ends or at < later(r, s.ends, s.window, -1) then return end
  local repaid = min(amount, s.owed)
  s.owed, s.count = add(r, s.owed, -repaid), max(0, add(r, s.count, repaid - amount))
end

function fixed.idle(r, s)
  return max(s.last + r.period, s.owed > 0 and later(r, s.ends, s.window, count_periods(r, s.owed)) or s.ends)
end

function fixed.full(r, s, t) return fixed.earliest(r, s, t, r.n) end

-- The first time by which `total` can have been taken, in as many parts as it needs.
function fixed.serves(r, s, t, total)
  local ends, count, owed, number = window_at(r, s, t)
  local rest = round(r, total - max(0, r.n - count))
  return rest > 0 and later(r, ends, number, count_periods(r, owed + rest) - 1) or t
end

return fixed
