-- Numbers the windows of a rule that follows a calendar. Its option is the calendar's number times 100, plus the
-- months in a window, if it counts in those. The hash `calendars` has each calendar as JSON; number 0 is plain UTC.
--   changes      Unix seconds, each followed by the zone's offset from then on; every beat keeps them years ahead
--   start        what the zone's clocks showed as window 0 began; month (since 1970) and day count from 0
--   offset       the zone's offset at that time
local core = require('core')
local SECOND, skew = core.SECOND, core.skew
local floor, min, max = math.floor, math.min, math.max

local HOUR, DAY = 3600 * SECOND, 86400 * SECOND
local MONTH, FIRST_MONDAY = 30.436875 * DAY, 4 * DAY

local known = {}

local function calendar_of(r)
  local number = floor(r.option / 100)
  known[number] = known[number] or cjson.decode(
    number > 0 and core.call('HGET', core.prefix .. 'calendars', core.whole(number)) or '{"offset":0,"changes":[0,0]}')
  return known[number]
end

-- When a zone's clocks show `wall`. As in zoneinfo, a time that is skipped or repeated takes the earlier offset.
local function instant(changes, wall)
  local i = 2
  while changes[i + 1] and wall >= (changes[i + 1] + max(changes[i], changes[i + 2])) * SECOND do i = i + 2 end
  return wall - changes[i] * SECOND
end

-- Days from 1970 to a month's first. Years are counted from March, so that a leap day comes last.
local function first_day(month)
  local year, since_march = 1970 + floor((month - 2) / 12), (month - 2) % 12
  local leap_days = floor(year / 4) - floor(year / 100) + floor(year / 400)
  return 365 * year + leap_days + floor((153 * since_march + 2) / 5) - 719468
end

-- When a window begins.
local function opening(r, number)
  local calendar, months = calendar_of(r), r.option % 100
  local wall = calendar.start or (months == 0 and r.period % (7 * DAY) == 0 and FIRST_MONDAY or 0)
  if months > 0 then
    local month = (calendar.month or 0) + number * months
    wall = min(first_day(month) + (calendar.day or 0), first_day(month + 1) - 1) * DAY + wall % DAY
  else
    wall = wall + number * r.period
  end
  -- Short windows go by elapsed time, or the hour that is repeated would be a single window.
  return skew + (r.period <= HOUR and wall - calendar.offset * SECOND or instant(calendar.changes, wall))
end

-- The number of the window that t is in.
local function window(r, t)
  local months = r.option % 100
  local number = floor((t - opening(r, 0)) / (months > 0 and months * MONTH or r.period))
  if t >= core.FOREVER then return number end -- where adding one may change nothing
  while opening(r, number) > t do number = number - 1 end
  while opening(r, number + 1) <= t do number = number + 1 end
  return number
end

return { opening = opening, window = window }
