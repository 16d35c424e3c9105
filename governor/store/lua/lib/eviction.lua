-- Tells a key that a server has evicted from one that never was. The index of pins.lua lists each state until it
-- is idle, and has a marker that reveals its own eviction. A policy's `indexed` is the marker that it last saw.
local core = require('core')
local INDEX = require('pins').INDEX
local prefix, call, whole, now = core.prefix, core.call, core.whole, core.now

local MARKER, MARKER_OFFSET = 'created', 2 ^ 52 -- its score is the index's creation time, too far ahead to expire

-- Has the wait queue checked, and the next heartbeat log it.
local function record_eviction()
  call('HSET', core.CLOCK, 'evicted_at', whole(now))
end

-- Without the index any state that is missing may have been evicted. Returns the time of such a loss, if it is new.
local function verify_index(policy_key)
  call('ZADD', INDEX, 'NX', whole(MARKER_OFFSET + now), MARKER)
  local created_at = call('ZSCORE', INDEX, MARKER) - MARKER_OFFSET
  local indexed = tonumber(call('HGET', policy_key, 'indexed'))
  if indexed == created_at then return nil end
  call('HSET', policy_key, 'indexed', whole(created_at))
  if not indexed then return nil end
  record_eviction()
  call('HSET', policy_key, 'lost', whole(created_at))
  return created_at
end

-- For a bucket that has no state: the latest time at which it may have been charged, if it was evicted.
-- `linger` is how long its state is kept once it is idle.
local function get_spent_time(policy, bucket_id, rule, linger)
  local lost = verify_index(policy.key)
  if lost then policy.lost, policy.losses = lost, nil end
  local idle_at = (tonumber(call('ZSCORE', INDEX, prefix .. 'state:' .. bucket_id)) or 0) - linger
  if idle_at <= now then return nil end
  record_eviction()
  return math.min(now, idle_at - rule.period)
end

-- Only clients know the leases, pauses and overrides that are gone, so admissions wait until they have restored them.
local function request_restore()
  local epochs = require('epochs')
  record_eviction()
  epochs.begin_epoch(core)
  epochs.hold_admissions(core, now)
  core.held_until = core.held_until or now + 100 * core.MS -- this client restores them before its next call
end

local function verify_holds(policy)
  if call('EXISTS', prefix .. 'holds:' .. policy.name) == 1 then return end
  call('HSET', policy.key, 'held', 0)
  request_restore()
end

-- For a bucket of slots that has no lease. An earlier release leaves an empty set in the index, with a short expiry.
local function verify_leases(bucket_id)
  local key = prefix .. 'slots:' .. bucket_id
  local expires_at = call('EXISTS', key) == 0 and tonumber(call('ZSCORE', INDEX, key))
  if not expires_at then return end
  call('ZREM', INDEX, key)
  if expires_at > now + core.LEASE then request_restore() end
end

return {
  record_eviction = record_eviction, verify_index = verify_index, get_spent_time = get_spent_time,
  request_restore = request_restore, verify_holds = verify_holds, verify_leases = verify_leases,
}
