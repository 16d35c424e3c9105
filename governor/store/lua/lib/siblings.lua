-- Siblings are lanes that differ only in who may start their tickets: each keeper's, and the one that they lend to.
-- They wait in different pens, so a sorted set has them in the order of their first tickets.
local core = require('core')
local prefix, call, first = core.prefix, core.call, core.first

local FORGET = 86400 -- seconds; release 0.1 empties lanes without telling

local function key_of(ticket)
  local key = prefix .. 'siblings:' .. ticket.group .. ':' .. ticket.home
  for _, entry in ipairs(ticket.entries) do key = key .. table.concat(entry[2]) end
  return key
end

-- The ticket's lane now begins at `order`, or is empty.
local function note(ticket, order)
  local key = key_of(ticket)
  if not order then return call('ZREM', key, ticket.lane) end
  if call('ZADD', key, core.whole(order), ticket.lane) == 1 then call('EXPIRE', key, FORGET) end
end

-- The id of a sibling's first ticket that should go before this one, if there is any.
local function elder_of(ticket)
  local key = key_of(ticket)
  local lane = first(key)
  if not lane or lane == ticket.lane then return nil end
  local id, order = first(prefix .. 'lane:' .. lane)
  if not id then call('ZREM', key, lane) end
  return id and order < ticket.order and id
end

return { note = note, elder_of = elder_of }
