-- Reads some policies, in work that does not grow with the line. ARGV: time, then each policy's name.
-- Returns now, then JSON for each; see `_Reading`.
require('draining')
local core = require('core')
local line = require('line')
local usage = require('usage')
local prefix, call, whole, now, first = core.prefix, core.call, core.whole, core.now, core.first

local FIELDS = 300 -- a hash with more, for its keys' overrides, is left for the caller to read in steps

local reports, running = call('HGETALL', prefix .. 'running'), {}
for i = 1, #reports, 2 do
  if (tonumber(call('ZSCORE', prefix .. 'holders', reports[i])) or 0) > now - core.LEASE then
    for name, count in pairs(cjson.decode(reports[i + 1])) do running[name] = (running[name] or 0) + count end
  end
end

local function busiest_keys(name)
  local busiest, keys = call('ZREVRANGE', prefix .. 'waiting:' .. name, 0, 4, 'WITHSCORES'), {}
  for i = 1, #busiest, 2 do
    local label = busiest[i] ~= '' and (call('HGET', prefix .. 'labels:' .. name, busiest[i]) or '')
    if label then keys[#keys + 1] = { label, tonumber(busiest[i + 1]) } end
  end
  return keys
end

local function shared_limits(hash)
  local limits = {}
  for _, limit in ipairs(cjson.decode(call('HGET', hash, 'spec') or '{"limits": []}').limits) do
    local stored = limit.name:gsub('[^a-zA-Z0-9_.~-]', function(byte) return ('%%%02X'):format(byte:byte()) end)
    if not limit.keyed then limits[#limits + 1] = stored end
  end
  return limits
end

local function queue_of(lane)
  local id = lane and first(prefix .. 'lane:' .. lane)
  local ticket = id and line.read_ticket(id)
  return ticket and (ticket.parked and ticket.dest:match(':(.*)') or ticket.about and ticket.about[3]) or false
end

local function read(name)
  local hash, lane, oldest = prefix .. 'policy:' .. name, first(prefix .. 'heads:' .. name)
  return cjson.encode({
    call('HLEN', hash) <= FIELDS and call('HGETALL', hash), oldest and now - oldest or 0, busiest_keys(name),
    call('ZREVRANGEBYSCORE', prefix .. 'holds:' .. name, '+inf', whole(now + 1), 'WITHSCORES', 'LIMIT', 0, 100),
    running[name] or 0, call('ZRANGEBYSCORE', prefix .. 'unseen:' .. name, whole(now - 5 * core.SECOND), '+inf'),
    usage.of(name, shared_limits(hash), ''), queue_of(lane),
  })
end

local answers = { now }
for i = 2, #ARGV do answers[i] = read(ARGV[i]) end
return answers
