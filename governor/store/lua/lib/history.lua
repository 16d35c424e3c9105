-- A state's coarse record of past use, which every algorithm can be rebuilt from. s.marks is packed (time, total)
-- pairs, oldest first, and (s.last, s.total) ends them. What lies between two marks is taken as used at the later
-- one, which errs on the safe side.
local core = require('core')
local SECOND, skew = core.SECOND, core.skew
local min, max = math.min, math.max

local MARK, MOST, THINNED = 16, 32, 22
local HOUR, DAY = 3600 * SECOND, 86400 * SECOND

local function read(s)
  local times, totals = {}, {}
  for i = 1, #s.marks / MARK do times[i], totals[i] = struct.unpack('<dd', s.marks, (i - 1) * MARK + 1) end
  return times, totals
end

-- The starts of the hour and the day that t is in; under a calendar, those of its day, week and month too.
local function edges_at(s, t)
  local edges = { t - (t - skew) % HOUR, t - (t - skew) % DAY }
  local option = tonumber((s.rule or ''):match('^fixed %d+ %d+ ([1-9]%d*)'))
  for _, days in ipairs(option and { 1, 7, 31 } or {}) do
    local calendar, r = require('calendar'), { period = days * DAY, option = option - option % 100 }
    if days == 31 then r.option = r.option + 1 end
    edges[#edges + 1] = calendar.opening(r, calendar.window(r, t))
  end
  return edges
end

-- Merges marks into spans that grow with their age. It never merges over an edge, so that a fixed window does not
-- inherit use from the one before.
local function thin(s)
  local times, totals = read(s)
  local newest, growth = times[#times], 1 / 4
  local before_edge = {}
  for _, edge in ipairs(edges_at(s, newest)) do
    local i = #times
    while i > 0 and times[i] >= edge do i = i - 1 end
    before_edge[i] = true
  end
  local kept
  repeat
    kept, growth = { #times }, growth * 1.3
    for i = #times - 1, 1, -1 do
      local later = times[kept[#kept]]
      if later - times[i] >= growth * (newest - later) or before_edge[i] then kept[#kept + 1] = i end
    end
  until #kept <= THINNED
  local marks = {}
  for place, i in ipairs(kept) do marks[#kept + 1 - place] = struct.pack('<dd', times[i], totals[i]) end
  s.marks = table.concat(marks)
end

-- Closes the present span. Afterwards s.last may move without making past use look later.
local function mark(s)
  if s.total <= (s.marks == '' and 0 or struct.unpack('<d', s.marks, #s.marks - 7)) then return end
  s.marks = s.marks .. struct.pack('<dd', s.last, s.total)
  if #s.marks > MOST * MARK then thin(s) end
end

local function refund(s, at, amount)
  mark(s)
  local times, totals = read(s)
  local from = #times + 1
  while from > 1 and times[from - 1] >= at do from = from - 1 end
  if not times[from] then return end
  amount = min(amount, totals[from] - (totals[from - 1] or 0))
  -- The newest span stays open, or each refund would add a mark.
  local marks = { s.marks:sub(1, (from - 1) * MARK) }
  for i = from, #times - (times[#times] == s.last and 1 or 0) do
    marks[#marks + 1] = struct.pack('<dd', times[i], totals[i] - amount)
  end
  s.marks, s.total = table.concat(marks), s.total - amount
end

-- For a state that 0.1.0 wrote, which knows only its last two periods: what came before is put as late as r allowed.
local function infer(r, s)
  local start, older = s.last - s.last % r.period, max(0, s.total - s.lately - s.before)
  s.marks = struct.pack('<dd', start - 1, max(0, s.total - s.lately))
  local back = 0
  while back * r.n < older and back * r.period < 366 * DAY do
    s.marks = struct.pack('<dd', start - 1 - (back + 1) * r.period, older - back * r.n) .. s.marks
    back = math.floor(back * 1.5) + 1
  end
  if #s.marks > MOST * MARK then thin(s) end
end

return { read = read, mark = mark, refund = refund, infer = infer }
