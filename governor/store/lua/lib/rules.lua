-- Rules: "algorithm count period option costs", then the rate of an override, if any.
-- A rate is "count period", and then the months in it if it was given in those. Only a fixed window heeds them.
-- A count that is not an integer follows as "count period months =exact", and the first count is then rounded down
-- (to at least 1). A definition with such a count has that rate after its rule, before any override.

local function parse(text)
  local kind, n, period, option, costs, rest = text:match('^(%a+) (%d+) (%d+) (%d+) (%d)(.*)')
  option = tonumber(option)
  if rest ~= '' then
    local months, exact
    n, period, months, exact = (rest:match('=%S+( .+)') or rest):match('(%d+) (%d+) ?(%d*) ?=?(%S*)')
    if exact ~= '' then n = exact end
    if kind == 'fixed' then option = option - option % 100 + (tonumber(months) or 0) end -- see calendar.lua
  end
  n = tonumber(n)
  return {
    kind = kind, n = n, period = tonumber(period), option = option, costs = costs == '1',
    capacity = option > 0 and (kind == 'smooth' or kind == 'interval') and option or n,
    smooth = kind == 'smooth' or kind == 'leaky', -- it frees room all the time
  }
end

-- Whether a rule, or a stack of them, leaves its rate to each key; see plans.lua.
local function is_planned(rule)
  if type(rule) == 'table' then return rule.planned end
  return rule:find('^%a+ 0 ') ~= nil
end

return { parse = parse, is_planned = is_planned }
