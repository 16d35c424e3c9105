-- When a bucket will have admitted an amount of work, for the estimates of `status` and `find`. It writes nothing.
local buckets = require('buckets')
local floor, ceil, max, min = math.floor, math.ceil, math.max, math.min

-- Returns the time, from `start_time` on, at which the bucket admits `need` after a total cost of `ahead`, in tasks
-- of `mean_cost`. If all of a window's room appears at that time, it also returns the cost that the window admits.
local function project_own_rule(b, start_time, ahead, need, mean_cost, reserve)
  local r, level = b.r, b.algorithm.left(b.r, b.s, start_time)
  local left = max(0, level)
  if r.kind == 'leaky' then return buckets.earliest(b, start_time, need) + ahead * require('leaky').spacing(r) end
  local excess = ahead + need - left
  if excess <= 1e-12 * left then return start_time end
  if r.kind == 'smooth' then return start_time + (ahead + need - level) * r.period / r.n end
  -- A window admits the same again in each period, in whole tasks.
  local per_period = max(1, floor(min(r.n, r.capacity - reserve) / mean_cost + 1e-9)) * mean_cost
  local windows = ceil(excess / per_period - 1e-9)
  local last_window_cost = (r.kind == 'fixed' or r.kind == 'interval') and excess - (windows - 1) * per_period or nil
  if r.kind == 'fixed' then
    return require('fixed').serves(r, b.s, start_time, left + (windows - 1e-9) * r.n), last_window_cost
  end
  local periods = max(0, ceil((ahead + need - r.capacity) / per_period - 1e-9))
  local first_cost = min(r.capacity, max(need, ahead + need - periods * per_period))
  return buckets.earliest(b, start_time, first_cost) + periods * r.period, last_window_cost
end

-- The same for a charge whose own cost is `cost`, under a learned rate too. Returns nothing if `cost` cannot fit.
local function project(charge, start_time, ahead, cost, mean_cost)
  local b, reserve = charge.bucket, charge.need and charge.need - charge.cost or 0
  if cost + reserve > b.r.capacity then return nil end
  start_time = max(start_time, b.s.last or start_time)
  local paced = buckets.earliest(b, start_time, cost + reserve) + (b.learned and ahead * b.r.period / b.learned or 0)
  local time, last_window_cost = project_own_rule(b, start_time, ahead, cost + reserve, mean_cost, reserve)
  return max(paced, time), last_window_cost
end

return { project = project }
