-- The forecast: real state, plus the turns that are out. It is rebuilt in each call and never saved,
-- so a late start, a lost task or a new rate corrects the plan by itself.
local core = require('core')
local buckets = require('buckets')
local prefix, call, whole, now = core.prefix, core.call, core.whole, core.now
local MS = core.MS
local min, max = math.min, math.max

local LAPSE = 500 * MS -- a turn this overdue no longer holds anything back
local RECHECK = 500 * MS -- no group goes longer without a look, while a worker lives

local forecasts, leaky = {}, false

local function open_forecast(policy, id, rule)
  local b = forecasts[id]
  if b then return b end
  b = buckets.open_bucket(policy, id, rule)
  b.has_free_slot = not b.algorithm and b.used < b.r.n
  b.pending, b.next, b.bound = {}, 1, 0
  local turns = call('ZRANGEBYSCORE', prefix .. 'turns:' .. id, whole(now - LAPSE), '+inf')
  for i, member in ipairs(turns) do
    local at, cost, bound = struct.unpack('<ddB', member)
    b.pending[i] = { at, cost }
    if bound == 1 or not b.algorithm then b.bound = i end
  end
  forecasts[id], leaky = b, leaky or b.r.kind == 'leaky'
  return b
end

-- Turns that waited for this bucket come first. The others leave gaps, which later comers may use.
local function forecast_earliest(b, t, cost)
  while true do
    local turn = b.pending[b.next]
    if not turn or b.next > b.bound then
      local at = buckets.earliest(b, t, cost)
      if not turn or at < turn[1] then return at end
    end
    buckets.take(b, b.algorithm and buckets.earliest(b, max(now, turn[1]), min(turn[2], b.r.capacity)) or now, turn[2])
    b.next = b.next + 1
  end
end

-- Records a turn against a bucket; returns what `unbook` needs.
local function book(charge, id, at)
  local b, key = charge.bucket, prefix .. 'turns:' .. charge.id
  local bound = at > now and forecast_earliest(b, now, charge.need or charge.cost) >= at - MS
  buckets.take(b, at, charge.cost)
  local member = struct.pack('<ddB', at, charge.cost, bound and 1 or 0) .. id
  call('ZADD', key, whole(at), member)
  call('PEXPIRE', key, 5000)
  return { key, member }
end

local function unbook(ticket)
  for _, booking in ipairs(ticket.bookings or {}) do call('ZREM', booking[1], booking[2]) end
  ticket.bookings = nil
end

-- The group that comes first for a bucket, and when it will next try: none of a lower level than `asker`, which is a
-- group or a lane. One that no worker has looked at lately has no say.
local function first_rival(charge, asker)
  local groups, best, best_wakes, best_due = call('ZRANGE', prefix .. 'rivals:' .. charge.id, 0, 7), nil, nil, nil
  for _, group in ipairs(groups) do
    if group ~= asker and require('levels').level_of(group) > require('levels').level_of(asker) then break end
    local due = tonumber(call('ZSCORE', prefix .. 'due', group))
    local wakes = due
    if due and charge.keyed then wakes = tonumber(call('ZSCORE', prefix .. 'asleep:' .. group, charge.id)) end
    local alive = group == asker or (wakes and due > now - 2 * RECHECK)
    if alive and (not best or require('shares').precedes(group, best)) then
      best, best_wakes, best_due = group, wakes, due
      if charge.keyed then break end
    end
  end
  return best, best_wakes, best_due
end

return {
  LAPSE = LAPSE, RECHECK = RECHECK, open_forecast = open_forecast,
  forecast_earliest = forecast_earliest, book = book, unbook = unbook, first_rival = first_rival,
  has_leaky = function() return leaky end,
}
