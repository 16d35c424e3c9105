-- Whether a task may wait: max_waiting, max_wait, and its own deadlines.
local core = require('core')
local buckets = require('buckets')
local forecast = require('forecast')
local line = require('line')
local prefix, call, whole, now, FOREVER = core.prefix, core.call, core.whole, core.now, core.FOREVER
local floor, max = math.floor, math.max

local OVERFLOW_CAUSES = { max_waiting = true, max_wait = true, expires = true, result_expires = true }

-- The earliest that a bucket can admit `cost`, after all that is `ahead` of it.
local function served(b, ahead, cost)
  local fits = forecast.forecast_earliest(b, now, cost)
  if b.r.kind == 'fixed' then -- its windows end at set times, and may differ in length
    local total = (b.r.costs and ahead or floor(ahead)) + cost
    return max(fits, require('fixed').serves(b.r, b.s, max(now, b.s.last or now), total))
  end
  local periods = max(0, ahead - max(0, buckets.left(b) - cost)) / b.r.n
  return fits + (b.r.smooth and periods or floor(periods)) * b.r.period
end

-- The earliest start of `ticket` behind the entries of its subqueue up to `max_order`; other keys only delay it.
-- Also returns the charge that sets this time, if a limit does; a charge with no free slot; and whether a pause has no
-- end.
local function estimate_earliest_start(ticket, max_order)
  local key, lane = prefix .. 'lane:' .. ticket.lane, line.read_lane(ticket.lane)
  local share = call('ZCOUNT', key, '-inf', max_order) / max(1, call('ZCARD', key))
  local at, bottleneck, full_slots, is_paused = now, nil, nil, false
  for _, policy in ipairs(buckets.read_demand(ticket.entries, forecast.open_forecast)) do
    if not policy.shadow then
      local held = require('holds').held_until_any(policy)
      if held >= FOREVER then is_paused = true elseif held > at then at, bottleneck = held, nil end
      for _, charge in ipairs(policy.charges) do
        local b = charge.bucket
        if b.algorithm and charge.cost > 0 and charge.cost <= b.r.capacity then
          local start = served(b, share * (lane.sums[policy.name .. ':' .. charge.limit] or 0), charge.cost)
          if start > at then at, bottleneck = start, charge end
        elseif not (b.algorithm or b.has_free_slot) then
          full_slots = charge
        end
      end
    end
  end
  return at, bottleneck, full_slots, is_paused
end

-- Appends "\nLIMIT MICROSECONDS" to an overflow's `reason`: the bottleneck limit and the wait of the same task if it
-- were sent now. Either may be empty. The result is for replies only, since 0.1.0 parses the reasons that are stored.
local function describe_overflow(ticket, reason)
  local cause, policy = reason:match('^(%S+) (.*)')
  if not OVERFLOW_CAUSES[cause] then return reason end
  local at, bottleneck, full_slots, is_paused = estimate_earliest_start(ticket, '+inf')
  if is_paused then return reason end
  if full_slots and (at == now or call('HGET', prefix .. 'policy:' .. full_slots.policy, 'binds') == full_slots.limit)
  then
    at, bottleneck = now, full_slots -- the time at which a slot is released is unknown
  end
  -- A task's own deadline belongs to no policy, so the error names the policy that the task would wait for.
  if bottleneck and cause:find('expires') then policy = bottleneck.policy end
  local limit = bottleneck and bottleneck.policy == policy and bottleneck.limit or ''
  return string.format('%s %s\n%s %s', cause, policy, limit, at > now and whole(math.ceil(at - now)) or '')
end

-- Returns an overflow, as "cause policy", or else the ticket's deadline.
local function check(ticket, arrival, returning)
  local deadline, full = FOREVER, nil
  line.each_policy(ticket, function(name, key)
    local most = call('HMGET', prefix .. 'policy:' .. name, 'max_waiting', 'max_wait')
    local waiting, wait = tonumber(most[1]), tonumber(most[2])
    if waiting and (waiting == 0 or not returning)
        and (tonumber(call('ZSCORE', prefix .. 'waiting:' .. name, key)) or 0) >= waiting then
      full = 'max_waiting ' .. name
    end
    if wait and ticket.since + wait < deadline then deadline, ticket.doom = ticket.since + wait, 'max_wait ' .. name end
    if arrival.expires and arrival.expires < deadline then
      deadline, ticket.doom = arrival.expires, 'expires ' .. name
    end
    if arrival.chord_expires and arrival.chord_expires < deadline then
      deadline, ticket.doom = arrival.chord_expires, 'result_expires ' .. name
    end
  end)
  if full then return full end
  if ticket.doom and estimate_earliest_start(ticket, whole(ticket.order)) > deadline then return ticket.doom end
  return nil, deadline
end

return { check = check, describe_overflow = describe_overflow }
