-- The longest lead that any process needs. Turns are given that much further ahead.
local core = require('core')
local KEY, call = core.prefix .. 'lead', core.call

local LASTS = 5000 -- milliseconds

-- And whose it is.
local function longest()
  local lead, holder = (call('GET', KEY) or '0 '):match('(%d+) (.*)')
  return tonumber(lead), holder
end

-- Whoever has the longest may shorten it, since turns that are given far ahead tie up everyone's places.
local function need(lead, holder)
  local most, whose = longest()
  if holder == whose or (lead > 0 and lead >= most) then
    call('SET', KEY, core.whole(lead) .. ' ' .. (lead > 0 and holder or ''), 'PX', LASTS)
  end
end

-- Processes of release 0.1 plan further ahead than we do, and would give turns only to their own.
local function outrun_old() need(300 * core.MS, '0.1') end

return { longest = longest, need = need, outrun_old = outrun_old }
