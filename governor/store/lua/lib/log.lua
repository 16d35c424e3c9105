-- Sliding window log: s.log is packed (time, cost) pairs and s.sum their total. Past EXACT entries, those
-- in one slice of the period merge under the later time. That errs on the safe side, and bounds the work.
local amounts = require('amounts')
local add, round, subtract = amounts.add, amounts.round, amounts.subtract
local floor, min, max = math.floor, math.min, math.max

local ENTRY, EXACT, SLICES = 16, 128, 256

local function log_expired(r, s, t)
  local entries, offset, sum = s.log or '', 1, s.sum or 0
  while offset < #entries do
    local time, cost = struct.unpack('<dd', entries, offset)
    if time + r.period > t then break end
    offset, sum = offset + ENTRY, sum - cost
  end
  return entries, offset, offset < #entries and sum or 0
end

local function earliest(r, s, t, cost)
  local sum, offset = s.sum or 0, 1
  while subtract(r, r.n, sum, cost) < 0 and offset < #(s.log or '') do
    local time, freed
    time, freed, offset = struct.unpack('<dd', s.log, offset)
    sum, t = sum - freed, max(t, time + r.period)
  end
  return t
end

local function take(r, s, t, cost)
  local entries, offset, sum = log_expired(r, s, t)
  local keep = #entries
  local amount = add(r, 0, cost)
  if keep - offset > EXACT * ENTRY then
    local time, merged = struct.unpack('<dd', entries, keep - ENTRY + 1)
    local slice = r.period / SLICES
    if floor(time / slice) == floor(t / slice) then
      keep, sum, amount = keep - ENTRY, sum - merged, add(r, merged, cost)
    end
  end
  s.log, s.sum = entries:sub(offset, keep) .. struct.pack('<dd', t, amount), sum + amount
end

local function left(r, s, t)
  local _, _, sum = log_expired(r, s, t)
  return round(r, r.n - sum)
end

-- Charges of one instant are separate entries, and the last of them may have merged with a later one.
local function refund(r, s, t, at, amount)
  if at + r.period <= t or (s.log or '') == '' then return end
  local offset, slice = #s.log - ENTRY + 1, r.period / SLICES
  while offset > 1 and struct.unpack('<d', s.log, offset - ENTRY) >= at do offset = offset - ENTRY end
  repeat
    local time, cost = struct.unpack('<dd', s.log, offset)
    local part = cost - max(0, add(r, cost, -min(amount, cost)))
    s.log = s.log:sub(1, offset - 1) .. struct.pack('<dd', time, cost - part) .. s.log:sub(offset + ENTRY)
    s.sum, amount, offset = s.sum - part, round(r, amount - min(amount, cost)), offset + ENTRY
    local later = amount > 0 and offset < #s.log and struct.unpack('<d', s.log, offset)
  until not (later == time or (later and time == at and floor(later / slice) == floor(at / slice)))
end

local function idle(r, s) return s.last + r.period end

local function full(r, s, t) return earliest(r, s, t, r.n) end

return { earliest = earliest, take = take, left = left, refund = refund, idle = idle, full = full }
