-- Finds tickets by their task's id, whose digest starts theirs. `held:HOLDER` serves for the kept ones.
-- For the parked ones, the hash `ids` maps a digest to the rest of one ticket's id, and `twins` has any others.
-- Finds lanes by their key too: `keyed` has those that each has had, since it began to wait.
-- Release 0.1.0 keeps none of these, so they may have gaps, and leftovers.
local core = require('core')
local prefix, call = core.prefix, core.call

local DIGEST = 16
local IDS, TWINS, KEYED = prefix .. 'ids', prefix .. 'twins', prefix .. 'keyed'

local function add(id)
  if call('HSETNX', IDS, id:sub(1, DIGEST), id:sub(DIGEST + 1)) == 0 then call('ZADD', TWINS, 0, id) end
end

local function drop(id)
  if call('ZREM', TWINS, id) == 0 then call('HDEL', IDS, id:sub(1, DIGEST)) end
end

local function lookup(digest)
  local rest, sets = call('HGET', IDS, digest), { TWINS }
  local ids = { rest and digest .. rest or nil }
  for i, holder in ipairs(call('ZRANGE', prefix .. 'holders', 0, -1)) do sets[i + 1] = prefix .. 'held:' .. holder end
  for _, set in ipairs(sets) do
    for _, id in ipairs(call('ZRANGEBYLEX', set, '[' .. digest, '(' .. digest .. '\255', 'LIMIT', 0, 20)) do
      ids[#ids + 1] = id
    end
  end
  return ids
end

-- Gaps and leftovers could cancel out, so a line that is quick to search is never taken on trust.
local function is_whole()
  local parked = call('HLEN', prefix .. 'messages')
  if parked == 0 then return true end
  return call('HLEN', prefix .. 'tickets') > 5000 and parked == call('HLEN', IDS) + call('ZCARD', TWINS)
end

local function add_lane(policy, key, lane)
  local lanes = call('HGET', KEYED, policy .. ':' .. key) or ' '
  if lanes:find(' ' .. lane .. ' ', 1, true) then return end
  call('HSET', KEYED, policy .. ':' .. key, lanes .. lane .. ' ')
end

local function drop_key(policy, key) call('HDEL', KEYED, policy .. ':' .. key) end

-- The lanes of a policy's only key, if they account for all of its tasks but those that have left their lanes.
local function lanes_of(policy, key)
  local lanes = call('HGET', KEYED, policy .. ':' .. key) or ''
  local missing = tonumber(call('ZSCORE', prefix .. 'waiting:' .. policy, key)) or 0
  for lane in lanes:gmatch('%S+') do missing = missing - call('ZCARD', prefix .. 'lane:' .. lane) end
  return missing <= (lanes == '' and 0 or call('ZCARD', prefix .. 'out')) and lanes
end

local function clear() call('UNLINK', IDS, TWINS, KEYED) end

return {
  add = add, drop = drop, lookup = lookup, is_whole = is_whole, add_lane = add_lane, drop_key = drop_key,
  lanes_of = lanes_of, clear = clear,
}
