-- Holds a bucket to what its vendor has said, on top of its own rule. The record `h` (heard:BUCKET) has:
--   total, log   all that was charged, less refunds; and packed (time, total) pairs of the recent past
--   typical      the usual charge for a call; `excess` is how much of that is refunded
--   allowance    what the vendor said is left; see allowance.lua
--   long_term    the same for a quota with a much longer period, with its `size` and `period`
--   gauge        the rate that headers imply; see gauge.lua
--   probe        the rate that refusals imply; see probe.lua
--   unconfirmed  a single throttling response, which sets no rate until a second one confirms it; see probe.lua
--   spread_until until then, a burst is spread out, so that few calls are in flight if the vendor throttles it
--   credit, last the pacer, which spaces calls at the lowest of those rates
local core = require('core')
local allowance = require('allowance')
local probe = require('probe')
local prefix, call, whole, now = core.prefix, core.call, core.whole, core.now
local MS, SECOND, UNIT, FOREVER = core.MS, core.SECOND, core.UNIT, core.FOREVER
local ceil, min, max = math.ceil, math.min, math.max

local ENTRY, LONGEST_LOG = 16, 96
-- The pacer saves up this much time, so that one late start does not delay the rest.
-- It saves more where refunds come late, or where the vendor is known to save up too.
local TOLERANCE, LOOSELY = 25 * MS, 250 * MS
local BURST_RATE_FACTOR = 8 -- a spread burst runs at this multiple of the configured rate
local REMEMBER = 60 * SECOND -- a record outlives all that it enforces by this much

-- Thins the older half of a full log, so that it is exact for the last moments and still reaches far back.
local function note(h, t)
  h.log = h.log .. struct.pack('<dd', t, h.total)
  if #h.log <= LONGEST_LOG * ENTRY then return end
  local kept, half = {}, LONGEST_LOG / 2 * ENTRY
  for offset = ENTRY + 1, half, 2 * ENTRY do kept[#kept + 1] = h.log:sub(offset, offset + ENTRY - 1) end
  h.log = table.concat(kept) .. h.log:sub(half + 1)
end

local function total_at(h, t)
  local later, more
  for offset = #h.log - ENTRY + 1, 1, -ENTRY do
    local time, total = struct.unpack('<dd', h.log, offset)
    if time <= t then return later and total + (more - total) * (t - time) / (later - time) or total end
    later, more = time, total
  end
  return more
end

-- Returns the latest logged time from which at least `amount` was charged up to `t`, or nil. It does not interpolate,
-- since a thinned log can hide a burst.
local function find_span_start(h, t, amount)
  local end_total
  for offset = #h.log - ENTRY + 1, 1, -ENTRY do
    local time, total = struct.unpack('<dd', h.log, offset)
    if time < h.born then return nil end -- older entries are estimates
    end_total = end_total or (time <= t and total)
    if end_total and total <= end_total - amount then return time end
  end
end

local function is_gauged(h, t) return h.gauge and t < min(h.gauge.paced_until, h.gauge.fresh_until) end
local function is_scarce(h) return is_gauged(h, now) and h.gauge.scarce end

local function get_estimated_rate(h, t)
  local gauge, probed = h.gauge, h.probe and probe.rate(h.probe, t)
  local gauged = is_gauged(h, t) and (t < gauge.steered_until and gauge.pace or gauge.rate)
  return gauged and probed and min(gauged, probed) or gauged or probed
end

-- The pace at t, in cost a microsecond, or nil for none.
local function pace(h, t)
  local rate = get_estimated_rate(h, t)
  if not h.spread_until or t >= h.spread_until then return rate end
  return min(rate or FOREVER, BURST_RATE_FACTOR * h.usual)
end

-- Once the rate is back, idle time earns a burst again.
local function credit_at(h, t, rate)
  local loose = h.excess > h.typical / 20 or (h.gauge and not h.probe and h.gauge.refills and h.gauge.level > 0.5)
  local most = rate * (loose and LOOSELY or TOLERANCE)
  local elapsed = max(0, t - h.last)
  local credit = min(max(h.credit, most), h.credit + rate * elapsed)
  if is_scarce(h) or (h.probe and not probe.is_back(h.probe, t)) or t < (h.spread_until or 0) then return credit end
  -- A pace above the configured rate only uses up a window's remainder, so it must not earn a burst in the next.
  return max(credit, min(h.capacity - h.typical, h.credit + min(rate, h.usual) * elapsed))
end

-- The refund of a call that was charged at `at` frees quota in that call's window only.
local function is_from_earlier_window(h, at, t)
  local g = h.gauge
  if not g or g.refills or not g.edge then return false end
  return at < (t >= g.edge and g.edge or g.edge - g.longest)
end

local function learned(h, r)
  local probed = h.probe and probe.rate(h.probe, now)
  local rate = min(is_scarce(h) and h.gauge.rate or FOREVER, probed and probed < h.probe.top and probed or FOREVER)
  return rate * r.period < r.n and (r.costs and rate * r.period or ceil(rate * r.period)) or nil
end

local function save(policy, b)
  local h, key = b.heard, prefix .. 'heard:' .. b.id
  if policy.pinned then
    call('SET', key, cmsgpack.pack(h))
    call('ZADD', prefix .. 'expiry', whole(h.ends), key)
  else
    call('SET', key, cmsgpack.pack(h), 'PX', whole((h.ends - now) / MS + 1))
  end
end

local function wrap(policy, b, h)
  local own = b.algorithm
  local both = setmetatable({}, { __index = own })
  local usual = b.r.n / b.r.period
  if h.probe and h.usual ~= usual then h.probe.top = h.probe.top * usual / h.usual end -- the rule has changed
  h.usual, h.capacity = usual, b.r.capacity

  function both.earliest(r, s, t, cost)
    if h.allowance then t = allowance.earliest(h.allowance, t, cost) end
    if h.long_term then t = allowance.earliest(h.long_term, t, cost) end
    local rate = h.credit < 0 and pace(h, h.last)
    if rate then t = max(t, min(h.last + ceil(-h.credit / rate), h.ends - REMEMBER)) end
    return own.earliest(r, s, t, cost)
  end

  function both.take(r, s, t, cost)
    own.take(r, s, t, cost)
    if h.allowance then allowance.take(h.allowance, t, cost) end
    if h.long_term then allowance.take(h.long_term, t, cost) end
    local rate = pace(h, h.last)
    h.credit, h.last = rate and credit_at(h, t, rate) - cost or 0, max(t, h.last)
    h.total, h.typical, h.excess = h.total + cost, h.typical + (cost - h.typical) / 16, h.excess * 15 / 16
    note(h, t)
  end

  function both.left(r, s, t)
    local long_term_left = h.long_term and allowance.left(h.long_term, t) or FOREVER
    return min(own.left(r, s, t), h.allowance and allowance.left(h.allowance, t) or FOREVER, long_term_left)
  end

  function both.full(r, s, t)
    local long_term_full = h.long_term and allowance.earliest(h.long_term, t, r.capacity) or t
    return max(own.full(r, s, t), h.allowance and allowance.earliest(h.allowance, t, r.capacity) or t, long_term_full)
  end

  function both.refund(r, s, t, at, amount)
    own.refund(r, s, t, at, amount)
    if h.allowance then allowance.refund(h.allowance, t, at, amount) end
    if h.long_term then allowance.refund(h.long_term, t, at, amount) end
    local rate = pace(h, h.last)
    if rate and not is_from_earlier_window(h, at, t) then
      local credit = credit_at(h, t, rate)
      h.credit, h.last = min(credit + amount, max(credit, rate * SECOND, 3 * h.typical)), max(t, h.last)
    end
    h.total, h.excess = h.total - amount, h.excess + amount / 16
    note(h, t)
  end

  b.algorithm, b.heard, b.learned = both, h, learned(h, b.r)
  local also = b.also_save
  function b.also_save()
    if also then also() end
    save(policy, b)
  end
end

local function apply(policy, b)
  local packed = call('GET', prefix .. 'heard:' .. b.id)
  local h = packed and cmsgpack.unpack(packed)
  if not h or h.ends <= now then return end
  local found = call('HMGET', policy.key, 'heard_since', 'adaptive')
  if h.born < (tonumber(found[1]) or 0) then return end
  if found[2] ~= '1' and h.gauge then h.gauge.paced_until = 0 end
  if found[2] ~= '1' then h.probe, h.unconfirmed, h.spread_until = nil, nil, nil end
  wrap(policy, b, h)
end

-- What a bucket with no record has been charged since `at`. Its history is coarse, so the count that the gate
-- reported then, `remaining`, narrows it down.
local function charged_since(b, at, cost, remaining, times, totals)
  local s, r, before = b.s, b.r, 0
  if s.last < at then return 0 end
  for i, time in ipairs(times) do
    if time <= at then before = totals[i] + (time < at and cost or 0) end
  end
  local most, gained = max(0, s.total - max(before, cost)), (s.last - at) * r.n / r.period
  local unknown = s.last > at and most or 0
  if r.kind == 'leaky' then return r.costs and unknown or min(most, ceil(gained / UNIT) * UNIT) end
  local used = math.floor(remaining - math.floor(b.algorithm.left(r, s, s.last) / UNIT) + gained / UNIT) * UNIT
  return used > 0 and min(most, used) or unknown
end

-- A bucket's record, begun from its history if it has none. `heard` describes the call that brings the news.
local function open(policy, charge, heard)
  local b = charge.bucket
  if b.heard then return b.heard end
  local s = b.s
  local h = {
    born = now, ends = now, log = '', total = 0, typical = max(charge.cost, 1e-6), excess = 0, credit = 0, last = now,
  }
  if s.last then
    local times, totals = require('history').read(s)
    local then_total = s.total - charged_since(b, heard.at, charge.cost, heard.remaining, times, totals)
    for i, time in ipairs(times) do
      h.total = min(totals[i], then_total)
      if time < heard.at then note(h, time) end
    end
    h.total = then_total
    note(h, heard.at)
    h.total = s.total
  end
  note(h, max(heard.at, s.last or 0))
  wrap(policy, b, h)
  return h
end

-- Stores a record that has had news. To delete the policy's field `heard` is to forget all of its records.
local function keep(policy, b)
  local h = b.heard
  local binds = max(now, h.allowance and h.allowance.ends or 0, h.gauge and h.gauge.paced_until or 0)
  binds = max(binds, h.long_term and h.long_term.ends or 0, h.spread_until or 0)
  h.ends = max(binds, h.unconfirmed and h.unconfirmed.ends or 0, h.probe and probe.ends(h.probe) or 0) + REMEMBER
  local known = tonumber(call('HGET', policy.key, 'heard')) or 0
  if known <= now then
    call('HSET', policy.key, 'heard_since', whole(now))
    require('wake').recall_advances()
  end
  if h.ends > known then call('HSET', policy.key, 'heard', whole(h.ends + SECOND)) end
  save(policy, b)
end

-- Changes the pace by `edit`, from now on and not for the time that has passed.
local function repace(h, edit)
  local rate = pace(h, h.last)
  h.credit, h.last = rate and credit_at(h, now, rate) or 0, max(now, h.last)
  edit()
end

return {
  apply = apply, open = open, keep = keep, total_at = total_at, find_span_start = find_span_start, pace = pace,
  repace = repace,
}
