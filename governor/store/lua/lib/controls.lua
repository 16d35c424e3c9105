-- Replicates controls, which are pauses and overrides, to every client, so that any can restore them after a loss.
-- The sorted set `controls` has the version of each: the sequence of its latest change. Its name is the JSON of
-- {'pause', policy, key} or {'set', policy, key, limit, keyed}. Its record is MessagePack: name, version, value and
-- label, where the value of one that was lifted is false.
local core = require('core')
local prefix, call, whole = core.prefix, core.call, core.whole

local VERSIONS = prefix .. 'controls'
local PAGE_SIZE, NOTIFIED_CLIENTS = 100, 4
local KINDS = { pause = 'pause', resume = 'pause', set = 'set', unset = 'set' }

local function read_value(kind, policy, key, limit)
  local hash = prefix .. 'policy:' .. policy
  if kind == 'pause' then
    return call('ZSCORE', prefix .. 'holds:' .. policy, 'pause:' .. key), call('HGET', hash, 'label:pause:' .. key)
  end
  local field = 'set:' .. limit .. ':' .. key
  return unpack(call('HMGET', hash, field, 'label:' .. field))
end

local function write_field(hash, field, value)
  if value then call('HSET', hash, field, value) else call('HDEL', hash, field) end
end

local function write_value(value, label, kind, policy, key, limit, keyed)
  local hash, holds = prefix .. 'policy:' .. policy, prefix .. 'holds:' .. policy
  local field = kind == 'pause' and 'pause:' .. key or 'set:' .. limit .. ':' .. key
  write_field(hash, 'label:' .. field, label)
  if kind == 'pause' then
    if value then call('ZADD', holds, value, field) else call('ZREM', holds, field) end
    call('HSET', hash, 'held', call('ZRANGE', holds, -1, -1, 'WITHSCORES')[2] or 0)
    require('wake').recall_advances()
  else
    require('change').apply(policy, limit, key, keyed, function() write_field(hash, field, value) end)
  end
  core.stir()
end

local function set_version(name, version)
  call('ZADD', VERSIONS, whole(version), name)
  core.controls_version = whole(math.max(core.controls_version, version))
  call('HSET', core.CLOCK, 'controls', core.controls_version)
end

-- Takes each action of adjust.lua after it has run.
local function record_action(action, policy, key, limit, keyed)
  local kind = KINDS[action]
  if not kind then return end
  local name = cjson.encode(kind == 'set' and { kind, policy, key, limit, keyed } or { kind, policy, key })
  set_version(name, core.advance_sequence())
  -- The command's own process is about to exit, so some workers must not wait for their heartbeat.
  for _, client_id in ipairs(call('ZREVRANGE', prefix .. 'holders', 0, NOTIFIED_CLIENTS - 1)) do
    require('wake').ring(client_id)
  end
end

-- Appends to `reply` the next controls that the client lacks.
local function append_changes(reply)
  local after = '(' .. core.seen_controls
  local changes = call('ZRANGEBYSCORE', VERSIONS, after, '+inf', 'WITHSCORES', 'LIMIT', 0, PAGE_SIZE)
  for i = 1, #changes, 2 do
    local name, version = changes[i], tonumber(changes[i + 1])
    reply[#reply + 1] = { name, version, cmsgpack.pack(name, version, read_value(unpack(cjson.decode(name)))) }
  end
end

-- Restores a client's record, unless Redis has a later version. Returns the policy's name if that changed anything.
local function restore(record)
  local name, version, value, label = cmsgpack.unpack(record)
  if version < (tonumber(call('ZSCORE', VERSIONS, name)) or 0) then return nil end
  set_version(name, version)
  local control = cjson.decode(name)
  if control[1] == 'pause' and value and tonumber(value) <= core.now then value, label = false, false end
  if read_value(unpack(control)) == value then return nil end
  write_value(value, label, unpack(control))
  return control[2]
end

return { record_action = record_action, append_changes = append_changes, restore = restore }
