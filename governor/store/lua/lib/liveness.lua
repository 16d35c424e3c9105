-- Whether the client behind a lease is dead, or only blocked. `liveness.py` is the other side.
-- The channel `alive:CLIENT` has a subscriber while the client's process exists. On a server that refuses or hides
-- subscriptions, a key of that name stands in for the subscriber until a timeout.
local core = require('core')
local prefix, call, now = core.prefix, core.call, core.now

local SILENCE = 5 * core.SECOND -- more than two heartbeats

local function has_subscriber(channel)
  return (redis.pcall('PUBSUB', 'NUMSUB', channel)[2] or 0) > 0
end

-- Returns the client id in `lease_id`, if that client's process still exists.
local function get_live_client(lease_id)
  local client_id = lease_id:match('@(.+)')
  local name = client_id and prefix .. 'alive:' .. client_id
  return name and (has_subscriber(name) or call('EXISTS', name) == 1) and client_id
end

-- A client that sends heartbeats without renewing a lease no longer has it. One that is silent may.
local function is_blocked(lease_id)
  local client_id = get_live_client(lease_id)
  return client_id and (tonumber(call('ZSCORE', prefix .. 'holders', client_id)) or 0) < now - SILENCE
end

-- Returns whether `client_id` is subscribed. If not, it counts as alive for `timeout_seconds`.
local function record_heartbeat(client_id, timeout_seconds)
  local name = prefix .. 'alive:' .. client_id
  local is_subscribed = has_subscriber(name)
  if timeout_seconds > 0 and not is_subscribed then
    core.set_expiring(name, '', 1000 * timeout_seconds)
  elseif timeout_seconds > 0 then
    call('DEL', name)
  end
  return is_subscribed
end

return {
  has_subscriber = has_subscriber, get_live_client = get_live_client, is_blocked = is_blocked,
  record_heartbeat = record_heartbeat,
}
