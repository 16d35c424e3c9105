-- A limit with several rules: in a deploy, or under an override.
local core = require('core')
local rules = require('rules')
local call, now, parse, is_planned = core.call, core.now, rules.parse, rules.is_planned

local function pace(text)
  local r = parse(text)
  if r.n == 0 or (r.kind == 'fixed' and r.option > 0) then return math.huge end
  return r.n / math.max(1, r.period)
end

-- The order of a limit's live rules. 0.1.0 enforces only the first, so that is the slowest that it understands.
local function precedes(a, b)
  return pace(a) < pace(b)
end

-- A worker of 0.1.0 writes its own rule as it starts, and obeys whichever it finds: put a slower one back at once.
local function slowest(key, limit, rule, live)
  local ours = live:match('[^,]+')
  if not precedes(ours, rule) or ours:find('^slots') ~= rule:find('^slots') then return rule end
  if (tonumber(call('HGET', key, 'ours')) or 0) < now - core.VOUCH then return rule end -- a rollback
  call('HSET', key, 'limit:' .. limit, ours)
  return ours
end

-- Every rule that is alive for one bucket. The first `binding` of them are enforced: one for each live definition.
-- The rest lie beneath an override, and only keep count.
local function stack(key, limit, defined, live, for_all, for_key)
  if live and live:sub(1, #defined) ~= defined then defined = slowest(key, limit, defined, live) end
  local definitions, texts = { defined }, {}
  for text in (live or ''):gmatch('[^,]+') do
    if text ~= defined and text:find('^slots') == defined:find('^slots') then
      definitions[#definitions + 1] = text
    end
  end
  local function add(suffix)
    for _, text in ipairs(definitions) do texts[#texts + 1] = text .. suffix end
  end
  if for_key and for_key ~= for_all then add(' ' .. for_key) end
  if for_all then add(' ' .. for_all) end
  add('')
  texts.binding = #definitions
  for _, text in ipairs(definitions) do texts.planned = texts.planned or is_planned(text) end
  return texts
end

return { precedes = precedes, stack = stack }
