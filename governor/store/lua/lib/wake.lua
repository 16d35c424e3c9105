-- Ends the sleep of whatever waits in line, or for its bell.
local core = require('core')
local prefix, call, whole, now = core.prefix, core.call, core.whole, core.now

-- Has whatever waits for a bucket, a hold or a destination looked at now.
local function poke(id)
  for _, group in ipairs(call('ZRANGE', prefix .. 'rivals:' .. id, 0, -1)) do
    call('ZADD', prefix .. 'asleep:' .. group, 'XX', 'LT', whole(now), id)
    call('ZADD', prefix .. 'due', 'XX', 'LT', whole(now), group)
  end
end

local function ring(holder)
  local bell = prefix .. 'bell:' .. holder
  if call('EXISTS', bell) == 0 then
    call('RPUSH', bell, 1)
    call('EXPIRE', bell, 5)
  end
end

-- Has every worker that has an advance ask again, since a pause, a hold or a rule has changed.
local function recall_advances()
  for _, packed in ipairs(call('HVALS', prefix .. 'advances')) do ring(cmsgpack.unpack(packed).holder) end
end

return { poke = poke, ring = ring, recall_advances = recall_advances }
