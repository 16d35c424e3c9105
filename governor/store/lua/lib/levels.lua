-- Levels: urgent work first, then Celery's priorities. Each level has lanes and groups of its own, whose names end
-- in "!LEVEL!FLAGS" unless it is 0. Lower goes first. FLAGS has a 1 for each policy under which the work is urgent.
local core = require('core')
local UNIT = core.UNIT
local floor, max, min = math.floor, math.max, math.min

local function level_of(name)
  return tonumber(name:match('!(-?%d+)!')) or 0
end

local function is_urgent(name)
  return name:find('!%d+$') ~= nil
end

local function is_urgent_under(policy, demand, lane)
  local flags, place = lane:match('!(%d+)$'), 0
  for _, entry in ipairs(flags and demand or {}) do
    if not entry[4] then place = place + 1 end
    if entry[1] == policy.name then return entry[4] or flags:sub(place, place) == '1' end
  end
  return false
end

-- Returns the cost of `charge` plus the share `reserve` of `capacity`. However low an override takes `capacity`, there
-- is room for a cost of one; but with costs below one, the whole budget may be less than that.
local function get_required_amount(charge, capacity, reserve)
  if charge.cost < UNIT then return require('amounts').round(charge.bucket.r, charge.cost + capacity * reserve) end
  return charge.cost + max(0, min(floor(capacity * reserve + 0.5), capacity - UNIT))
end

-- Gives the charges of ordinary work a `need`: the cost, and the reserve that it must leave.
local function keep_reserve(policy, demand, lane)
  if is_urgent_under(policy, demand, lane) then return end
  for _, charge in ipairs(policy.charges) do
    local r = charge.bucket.r
    if r.kind ~= 'leaky' and charge.cost > 0 then
      charge.need = get_required_amount(charge, r.capacity, policy.reserve)
    end
  end
end

return {
  level_of = level_of, is_urgent = is_urgent, keep_reserve = keep_reserve, get_required_amount = get_required_amount,
}
