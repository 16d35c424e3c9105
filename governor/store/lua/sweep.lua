-- One short step of converting the states of keyed limits whose rules have changed. ARGV: time.
-- Returns 1 if there is more to do.
require('draining')
local core = require('core')
local change = require('change')
local prefix, call = core.prefix, core.call

local STEP = 2 * core.MS

local function clock()
  local time = call('TIME')
  return time[1] * core.SECOND + time[2]
end

local cursor, ends = call('HGET', change.SWEEP, 'cursor'), clock() + STEP
if not cursor then return 0 end
local states = prefix .. 'state:'
local pattern = states:gsub('%p', '\\%0') .. '*'
repeat
  local found = call('SCAN', cursor, 'MATCH', pattern, 'COUNT', 10)
  for _, state in ipairs(found[2]) do
    local name, limit, key = state:match('^(.*):([^:]*):([^:]+)$', #states + 1)
    if name and call('HEXISTS', change.SWEEP, name .. ':' .. limit) == 1 then change.convert(name, limit, key) end
  end
  cursor = found[1]
  if cursor == '0' then
    call('DEL', change.SWEEP)
    return 0
  end
until clock() > ends
call('HSET', change.SWEEP, 'cursor', cursor, 'stepped', core.whole(core.now))
return 1
