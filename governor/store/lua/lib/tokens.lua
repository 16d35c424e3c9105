-- Token bucket: s.level at s.last; r.option is the burst. A 'smooth' one refills all the time, and an 'interval' one
-- each period. s.dips keeps (time, room below the brim) at each charge: a refund is capped by the least room since,
-- because the rest would have spilled over.
local amounts = require('amounts')
local floor, ceil, min, max, abs = math.floor, math.ceil, math.min, math.max, math.abs

local DIPS, FEW_DIPS = 64, 6 -- with equal costs, refunds are few and prompt

-- Returns `level` + `change`. A smooth refill is not a decimal amount, and rounding it at each charge would create or
-- lose tokens, so only floating-point error is removed from such a level.
local function change_level(r, level, change)
  if change % 1 == 0 then return level + change end
  local rounded = amounts.round(r, -amounts.add(r, -level, -change))
  local has_refill = r.kind == 'smooth' and abs(level + change - rounded) > r.capacity / 2 ^ 48
  return has_refill and level + change or rounded
end

local function refill(r, s, t)
  if r.kind == 'smooth' then return (t - s.last) * r.n / r.period end
  return (floor((t - s.anchor) / r.period) - floor((s.last - s.anchor) / r.period)) * r.n
end

local function time_to_gain(r, s, amount)
  if r.kind == 'smooth' then return s.last + ceil(amount * r.period / r.n) end
  return s.anchor + (floor((s.last - s.anchor) / r.period) + amounts.count_periods(r, amount)) * r.period
end

local function left(r, s, t)
  return s.level and min(r.capacity, s.level + refill(r, s, t)) or r.capacity
end

local function earliest(r, s, t, cost)
  if not s.level or change_level(r, s.level, -cost) >= 0 then return t end
  return max(t, time_to_gain(r, s, cost - s.level))
end

local function take(r, s, t, cost)
  local level = left(r, s, t)
  s.level, s.anchor = change_level(r, level, -cost), s.anchor or t
  local dips, room = s.dips or {}, r.costs and r.capacity - level or floor(r.capacity - level)
  while #dips > 0 and dips[#dips][2] >= room do dips[#dips] = nil end
  dips[#dips + 1] = { t, room }
  if #dips > (r.costs and DIPS or FEW_DIPS) then
    local closest = 2
    for i = 3, #dips - 1 do
      if dips[i + 1][2] - dips[i][2] < dips[closest + 1][2] - dips[closest][2] then closest = i end
    end
    dips[closest + 1][2] = min(dips[closest + 1][2], table.remove(dips, closest)[2])
  end
  s.dips = dips
end

local function refund(r, s, t, at, amount)
  if s.emptied and at <= s.emptied then return end -- use since then was not all charged; see overuse.lua
  amount = min(amount, r.capacity - left(r, s, t))
  for _, dip in ipairs(s.dips or {}) do
    if dip[1] > at then amount = min(amount, dip[2]) end
  end
  for _, dip in ipairs(s.dips or {}) do
    if dip[1] > at then dip[2] = dip[2] - amount end
  end
  s.level = change_level(r, s.level, amount)
end

local function idle(r, s)
  return max(s.last + r.period, time_to_gain(r, s, r.capacity - s.level))
end

local function full(r, s, t) return earliest(r, s, t, r.capacity) end

return { left = left, earliest = earliest, take = take, refund = refund, idle = idle, full = full }
