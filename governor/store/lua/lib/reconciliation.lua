-- Repairs the wait queue on a server that may evict any key. It has two sources of truth:
--   a client's messages   If `held:CLIENT` lists fewer entries than the client has, it enqueues them all again.
--   the hash `tickets`    An audit walks it in short steps, and puts each entry back where its state says it is.
-- The hash `audit` has the cursor, the time of the next step, and the time and the server's count of evictions
-- when the pass began.
local core = require('core')
local eviction = require('eviction')
local line = require('line')
local prefix, call, whole, now = core.prefix, core.call, core.whole, core.now

local AUDIT, TICKETS = prefix .. 'audit', prefix .. 'tickets'
local STEP_SIZE = 100
local STEP_INTERVAL, PASS_INTERVAL = 50 * core.MS, 500 * core.MS
-- Stale members of a set can strand an entry long after the eviction, so passes go on once there has been any.
local IDLE_PASS_INTERVAL = 2 * core.SECOND
local BLIND_STEP_INTERVAL = 500 * core.MS -- where the server hides its evictions, the audit never ends

local function has_member(key, member) return call('ZSCORE', prefix .. key, member) and true end

-- Whether the scheduler can reach the subqueue of `entry`, from `due`.
local function is_subqueue_reachable(entry)
  local group, subqueue_set = entry.group, line.read_lane(entry.lane).pen
  return subqueue_set and call('ZSCORE', line.pen_key(group, subqueue_set), entry.lane) and has_member('due', group)
    and (has_member('ready:' .. group, subqueue_set) or has_member('asleep:' .. group, subqueue_set)
      or has_member('stirred:' .. group, subqueue_set))
end

local function enqueue_again(entry)
  -- Its set is woken too, so that the scheduler drops any stale subqueue at the front of that.
  local subqueue_set = line.read_lane(entry.lane).pen
  if subqueue_set then call('ZADD', prefix .. 'asleep:' .. entry.group, whole(now), subqueue_set) end
  if has_member('lane:' .. entry.lane, entry.id) then line.detach(entry) end
  line.enqueue(entry)
end

-- Returns whether `entry` had to be repaired.
local function repair_entry(entry)
  local is_repaired = false
  if not entry.parked then
    is_repaired = call('ZADD', prefix .. 'held:' .. entry.dest, 0, entry.id) == 1
    call('ZADD', prefix .. 'holders', 'NX', whole(now), entry.dest) -- or a dead client's entries would stay for ever
  end
  if entry.state == 'ended' then
    return call('ZADD', prefix .. 'ends:' .. entry.dest, 'NX', whole(entry.order), entry.id) == 1 or is_repaired
  elseif entry.state ~= 'line' then
    return call('ZADD', prefix .. 'out', 'NX', whole(now + core.LEASE), entry.id) == 1 or is_repaired
  end
  local index = call('ZRANK', prefix .. 'lane:' .. entry.lane, entry.id)
  local first_id = index and index > 0 and core.first(prefix .. 'lane:' .. entry.lane)
  -- An id without an entry would hide that nothing leads to the subqueue.
  if first_id and call('HEXISTS', TICKETS, first_id) == 0 then
    call('DEL', prefix .. 'lane:' .. entry.lane)
    index = nil
  end
  if index and (index > 0 or is_subqueue_reachable(entry)) then return is_repaired end
  enqueue_again(entry)
  return true
end

-- Sets each policy's counts of waiting tasks from `entries`, which must be all that there are.
local function recount_waiting(entries)
  local totals = {}
  for _, name in ipairs(call('ZRANGE', prefix .. 'vouched', 0, -1)) do totals[name] = { count = 0, keys = {} } end
  for _, entry in ipairs(entries) do
    line.each_policy(entry, function(name, key)
      local total = line.WAITING[entry.state] and totals[name]
      if total then total.count, total.keys[key] = total.count + 1, (total.keys[key] or 0) + 1 end
    end)
  end
  for name, total in pairs(totals) do
    call('HSET', prefix .. 'policy:' .. name, 'waiting', total.count)
    call('DEL', prefix .. 'waiting:' .. name)
    for key, count in pairs(total.keys) do call('ZADD', prefix .. 'waiting:' .. name, count, key) end
  end
end

local function get_eviction_count()
  local info = redis.pcall('INFO', 'stats')
  return type(info) == 'string' and info:match('evicted_keys:(%d+)') or ''
end

local function run_audit_step()
  local cursor, next_step, eviction_count, began_at =
    unpack(call('HMGET', AUDIT, 'cursor', 'next_step', 'eviction_count', 'began_at'))
  if now < (tonumber(next_step) or 0) then return end
  local is_small = call('HLEN', TICKETS) <= STEP_SIZE
  if not cursor then
    local count = get_eviction_count()
    local is_due = count ~= '0' and now >= (tonumber(began_at) or 0) + IDLE_PASS_INTERVAL
    if count ~= '' and count == eviction_count and not is_due then
      return call('HSET', AUDIT, 'next_step', whole(now + PASS_INTERVAL))
    end
    eviction_count = count
    call('HSET', AUDIT, 'eviction_count', count, 'began_at', whole(now))
  end
  local page = is_small and { '0', call('HGETALL', TICKETS) } or call('HSCAN', TICKETS, cursor or 0, 'COUNT', STEP_SIZE)
  local entries = {}
  for i = 1, #page[2], 2 do
    entries[#entries + 1] = line.read_ticket(page[2][i])
    if repair_entry(entries[#entries]) then eviction.record_eviction() end
  end
  if is_small then recount_waiting(entries) end
  local interval = eviction_count == '' and BLIND_STEP_INTERVAL or page[1] == '0' and PASS_INTERVAL or STEP_INTERVAL
  call('HSET', AUDIT, 'cursor', page[1], 'next_step', whole(now + interval))
  if page[1] == '0' then call('HDEL', AUDIT, 'cursor') end
end

-- Keeps `held:CLIENT` true, so that its size tells the client when entries are missing.
local function reconcile_client(report)
  local held = prefix .. 'held:' .. report.holder
  for _, arrival in ipairs(report.arrivals) do
    local entry = arrival.dest == report.holder and line.read_ticket(arrival.id)
    if entry and entry.dest == report.holder then call('ZADD', held, 0, arrival.id) end
  end
  -- The hash is evicted whole, so a sample finds that out.
  for _, id in ipairs(report.beat and call('ZRANDMEMBER', held, STEP_SIZE) or {}) do
    if call('HEXISTS', TICKETS, id) == 0 then
      eviction.record_eviction()
      return call('DEL', held)
    end
  end
end

local function reconcile(report)
  reconcile_client(report)
  run_audit_step()
end

return { reconcile = reconcile }
