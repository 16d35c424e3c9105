-- Heads every script. KEYS[1] is the prefix of all keys; ARGV[1] is the call's context, joined by spaces: the time, or
-- nothing for Redis's clock; the TTL of idempotency records, in milliseconds; the sequence, epoch and version of
-- controls that the client has seen (epochs.lua); and the script's digest, if the client had to send its source.
-- Times are integer microseconds; counts and costs are thousandths, which may be fractional; see amounts.lua.
--
-- clock                 hash    last, skew: a clock that never steps back; version; stamp; poll; purges; eviction;
--                               the fields of epochs.lua and journal.lua
-- awaited, replayed     set     after a restart: clients that have yet to report; charges that they have replayed
-- controls              zset    pauses and overrides, by the version of each
-- audit                 hash    the progress of checking the wait queue, on a server that may evict any key
-- policies, vouched     set, zset   every policy; those that a live process has, by when it last said so
-- policy:POLICY         hash    rules in force, overrides, counters
-- holds:POLICY          zset    pauses and RetryAfter holds, by their end
-- state:BUCKET          string  one limit's state for one key; BUCKET is POLICY:LIMIT:KEY
-- calendars             hash    each calendar's start, and its zone's changes of offset
-- plans:POLICY          hash    the latest plan of each key that waits
-- sent:BUCKET           string  the send time and plan of a key's latest call
-- declared:DIGEST       string  some worker has just declared these policies
-- sweep                 hash    limits whose keys are being converted to a new rule, and the cursor
-- backoff:POLICY:KEY    string  the last hold for a refusal that gave no time
-- heard:BUCKET          string  what the vendor has said is left, and the rate learned from it
-- refused:POLICY:KEY    string  when an adaptive policy was last refused
-- refusals:POLICY, refusals:BUCKET   string   whether other calls get through while a task is refused
-- slots:BUCKET          zset    concurrency leases, by their end
-- advances, promised    hash    starts promised to busy workers; their sum for each bucket
-- expiry                zset    keys kept without a TTL on an evicting server, by their end
-- tickets, messages     hash    every waiting task; the message of each parked one
-- ids, twins            hash, zset   parked tickets, by their task's id; further tickets of one task
-- keyed                 hash    the lanes of each waiting key
-- lane:LANE             zset    tickets, by priority and arrival
-- lanes                 hash    each lane's pen, the costs in it, and where its share resumes
-- siblings:GROUP:KEYS   zset    kept and lent lanes with the same keys, by their first tickets
-- pen:GROUP:PEN         zset    lanes that share a home, or wait for the same thing
-- ready:GROUP           zset    pens, in the order that they take turns
-- sharing, shares:CONTEST   hash, zset   what binds each group, and the clocks; each key's tag
-- settled:POLICY:LIMIT:KEY  string  true costs less estimates, yet to count against a key's share
-- asleep:GROUP          zset    pens, by when they wake; stirred:GROUP holds those to wake early
-- due, groups           zset, hash   groups (one for each level and mix of policies), by when to look; what blocks each
-- rivals:BUCKET         zset    groups that wait for a bucket, by level and then first come first
-- turns:BUCKET          zset    turns given out and not yet used
-- dests:GROUP           set     who may start a group's tickets
-- ends:DEST             zset    tickets to fail
-- offer:HOLDER, lead    string  what a process can start; the longest lead that any needs
-- workers:QUEUE         zset    live workers; takers: and late: have those that offer a place
-- taken:QUEUE           string  some worker offered a place a moment ago
-- inbox:, bell:HOLDER   list    turns for a process to collect; a wake-up call
-- outbox:, room:DEST    zset, string   turns for workers of release 0.1; how many they want
-- out                   zset    tickets outside their lanes, by when their claim lapses
-- deadlines             zset    tickets, by the end of max_wait or expires
-- holders, held:HOLDER  zset    live workers and callers; tickets whose message each holds
-- running               hash    each worker's count of running tasks
-- waiting:POLICY        zset    keys, by tasks waiting; labels:POLICY has their text
-- heads:POLICY          zset    lanes, by the arrival of their first ticket
-- unseen:POLICY         zset    queues of which some worker takes in no more
-- arrivals:POLICY       hash    each flow's recent arrivals, for `find`
-- purges, answers:PURGE hash, list   purges in which workers have a part, with their ends; the workers' answers
-- purges:POLICY         zset    the last day's purges, by time, for tickets that were out of the line
-- rated                 set     tasks that have a rate only by remote control
-- alive:CLIENT          channel, string   subscribed while a client's process exists
-- brokers               hash    the identity last seen at each broker address
-- revoked, stamps:SCOPE zset, set   revoked task ids and stamped headers
-- chords                hash    chords, and how many of their members wait
-- layouts:POLICY, layout:LAYOUT:KEYS   set, zset   subqueues by key, across a change of policy; see layouts.lua
-- redefined:POLICY      string  new requests may have another layout than the entries
-- deferred:CALL         string  a call was deferred, so its key's later tasks must wait too
-- requeued:TICKET       string  an offloaded task asked to be requeued
-- receipt:CALL          string  the answer to a call that may be repeated
-- seen:, place:, lapsed:TICKET   string   for a message that may come again: its fate, its place, its last owner

local prefix, call = KEYS[1], redis.call

local MS, SECOND, FOREVER = 1000, 1000000, 2 ^ 53
local UNIT = 1000
local LEASE = 15 * SECOND -- a slot, or a running task's claim, outlives its last renewal by this much
local VOUCH = 8 * SECOND -- a process that has not declared a policy for this long no longer has it

local CLOCK = prefix .. 'clock'

local function whole(number)
  return string.format('%d', number)
end

local injected_time, RECEIPT, seen_sequence, seen_epoch, seen_controls, loaded_sha =
  ARGV[1]:match('^(%d*) ?(%d*) ?(%d*) ?(%d*) ?(%d*) ?(%x*)')
if RECEIPT == '' then RECEIPT = '5000' end
seen_sequence = tonumber(seen_sequence) or 0

local clock = call('HMGET', CLOCK, 'last', 'skew', 'version', 'eviction', 'sequence', 'epoch', 'held_until', 'controls')
local last_call, skew, version = tonumber(clock[1]) or 0, tonumber(clock[2]) or 0, clock[3] or '0'
local eviction = clock[4] -- which keys the server may evict: 'volatile' for those with a TTL, 'all', or false
local now = tonumber(injected_time)
if not now then
  local time = call('TIME')
  now = time[1] * SECOND + time[2]
end
now = now + skew
local has_jumped = now < last_call or now > last_call + 50 * MS -- true after any restart or failover
if now < last_call then -- the clock stepped back: carry on from where it was
  skew, now = skew + last_call - now, last_call
  call('HSET', CLOCK, 'skew', whole(skew))
elseif has_jumped then
  call('HSET', CLOCK, 'last', whole(now))
end

-- The lowest member of a sorted set, and its score.
local function first(key)
  local found = call('ZRANGE', key, 0, 0, 'WITHSCORES')
  return found[1], tonumber(found[2])
end

local function up_to(key, score, count)
  return call('ZRANGEBYSCORE', key, '-inf', score, 'LIMIT', 0, count)
end

local function stamp()
  return call('HINCRBY', prefix .. 'clock', 'stamp', 1)
end

-- Has every sleeping lane looked at again, after a change of rules.
local function stir()
  call('HINCRBY', prefix .. 'clock', 'version', 1)
end

-- Stores a string for `ttl_ms`, such that `volatile-*` eviction cannot drop it. With 'NX' as `condition` it
-- overwrites nothing. Returns whether it stored `value`.
local function set_expiring(key, value, ttl_ms, condition)
  if condition and call('EXISTS', key) == 1 then return false end
  if eviction then
    call('SET', key, value)
    require('pins').pin(key, now + ttl_ms * MS)
  else
    call('SET', key, value, 'PX', type(ttl_ms) == 'string' and ttl_ms or whole(ttl_ms))
  end
  return true
end

local held_until = clock[7] and tonumber(clock[7])
-- `charged` has the buckets that this call has changed, for journal.lua. No admission comes before `held_until`.
local core = {
  prefix = prefix, call = call, MS = MS, SECOND = SECOND, FOREVER = FOREVER, UNIT = UNIT, LEASE = LEASE,
  RECEIPT = RECEIPT, whole = whole, now = now, skew = skew, version = version, first = first, up_to = up_to,
  stamp = stamp, stir = stir, VOUCH = VOUCH, eviction = eviction, set_expiring = set_expiring, CLOCK = CLOCK,
  sequence = tonumber(clock[5]) or 0, epoch = tonumber(clock[6]) or 0, charged = {},
  seen_controls = seen_controls ~= '' and seen_controls, controls_version = clock[8] or '0',
  held_until = held_until and held_until > now and held_until or nil,
}

function core.advance_sequence()
  core.sequence = math.max(now, core.sequence + 1)
  call('HSET', CLOCK, 'sequence', whole(core.sequence))
  return core.sequence
end

if has_jumped or loaded_sha ~= '' or seen_epoch ~= clock[6] or seen_sequence > core.sequence then
  local client = { sequence = seen_sequence, epoch = tonumber(seen_epoch) or 0, loaded_sha = loaded_sha }
  require('epochs').verify(core, client, last_call)
end
return core
