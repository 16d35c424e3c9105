-- Chooses the subqueues from which `status` estimates when a policy's wait queue will be empty. That depends on the
-- slowest key, which a uniform sample of many keys would miss.
local core = require('core')
local line = require('line')
local prefix, call = core.prefix, core.call

local MAX_EXACT, RANDOM_COUNT, EXTREME_COUNT, MAX_GROUPS = 120, 40, 8, 4

local function append_all(list, items, max_count)
  for i = 1, math.min(#items, max_count or #items) do list[#list + 1] = items[i] end
end

local function append_lanes_of_key(lanes, policy, key)
  lanes[#lanes + 1] = (call('HGET', prefix .. 'keyed', policy .. ':' .. key) or ''):match('(%S+) $')
end

-- The subqueues that are oldest, newest, largest, held for longest, or blocked for longest by a key's own limit.
local function list_extremes(policy, random_lanes)
  local lanes, groups, group_count = call('ZRANGE', prefix .. 'heads:' .. policy, 0, EXTREME_COUNT - 1), {}, 0
  local candidates = { unpack(lanes) }
  append_all(lanes, call('ZREVRANGE', prefix .. 'heads:' .. policy, 0, EXTREME_COUNT - 1))
  append_all(candidates, random_lanes, EXTREME_COUNT)
  for _, key in ipairs(call('ZREVRANGE', prefix .. 'waiting:' .. policy, 0, EXTREME_COUNT - 1)) do
    append_lanes_of_key(lanes, policy, key)
  end
  for _, member in ipairs(call('ZREVRANGE', prefix .. 'holds:' .. policy, 0, EXTREME_COUNT - 1)) do
    append_lanes_of_key(lanes, policy, member:match('[^:=]*$'))
  end
  for _, id in ipairs(call('HRANDFIELD', prefix .. 'tickets', EXTREME_COUNT)) do -- large subqueues, under any keys
    lanes[#lanes + 1] = line.read_ticket(id).lane
  end
  for _, lane in ipairs(candidates) do
    local id = core.first(prefix .. 'lane:' .. lane)
    local ticket = id and line.read_ticket(id)
    if ticket and not groups[ticket.group] and group_count < MAX_GROUPS then
      groups[ticket.group], group_count = true, group_count + 1
      for _, pen in ipairs(call('ZREVRANGE', prefix .. 'asleep:' .. ticket.group, 0, EXTREME_COUNT - 1)) do
        lanes[#lanes + 1] = core.first(line.pen_key(ticket.group, pen))
      end
    end
  end
  return lanes
end

-- Returns the subqueues that stand only for themselves, and a uniform sample; that is empty if the first are all.
local function choose_lanes(policy)
  local heads = prefix .. 'heads:' .. policy
  if call('ZCARD', heads) <= MAX_EXACT then return call('ZRANGE', heads, 0, -1), {} end
  local random_lanes = call('ZRANDMEMBER', heads, RANDOM_COUNT)
  return list_extremes(policy, random_lanes), random_lanes
end

return { choose_lanes = choose_lanes }
