-- Puts tasks in line. Repeating an arrival changes nothing.
--
-- One task may have several messages: the broker redelivers, and a hop publishes a copy whose number is higher
-- than its original's. A message is called `gone`, and so acknowledged, only if its task is parked, has
-- started, or has a higher copy. The highest copy therefore lives until the task starts.
local core = require('core')
local bounds = require('bounds')
local buckets = require('buckets')
local decision = require('decision')
local line = require('line')
local prefix, call, whole, now, FOREVER = core.prefix, core.call, core.whole, core.now, core.FOREVER
local floor = math.floor

local RANK = line.RANK

-- The answer for a message that came from the line, if the line has gone on without it.
local function settle_return(arrival, old)
  if old then return old.owner ~= arrival.owner and 'gone' end
  return call('GETDEL', prefix .. 'lapsed:' .. arrival.id) ~= arrival.owner and 'gone'
end

-- The first delivery of a producer's message is a task in its own right, whatever its id.
local function is_fresh(arrival)
  return not (arrival.redelivered or arrival.known) and arrival.copy == 0
end

-- Whether it is the message that was parked: by this job, or by another after this one had lost it.
local function was_parked(arrival, how, at, parker)
  return how == 'parked' and (parker == arrival.owner or arrival.since < (at or 0))
end

-- Whether the arrival says that this start did not count. `tried` is the lease of that attempt; or, on a copy of a
-- redelivered message, "copy/time": a start of that copy (of any, for '*') from a delivery before that time.
local function disowns(arrival, copy, attempt)
  local lease, received = attempt:match('^(%S*) (%d+)')
  local original, before = (arrival.tried or ''):match('^(.*)/(%d+)$')
  if not original then return lease == arrival.tried end
  return tonumber(received) < tonumber(before) and (original == '*' or tonumber(original) == copy)
end

local function settle_with_ticket(arrival, old, fresh)
  if old.scope and old.scope ~= arrival.scope then return 'clash' end -- another deployment's task
  -- Offloaded under a scope that no worker has any more, so this message takes its place.
  if old.lent and not (fresh or old.scope or require('offers').is_served(old.dest)) and old.state == 'line' then
    return nil
  end
  if old.parked then
    if fresh and not was_parked(arrival, line.read_gone(old.id)) then return 'clash' end
    return old.lent and 'lent' or 'gone'
  end
  if old.owner == arrival.owner then return nil end
  if fresh then return 'clash' end
  if arrival.copy < (old.copy or 0) then return 'gone' end
  return arrival.copy == (old.copy or 0) and arrival.known and 'taken'
end

local function settle_with_record(arrival, fresh)
  local how, copy, attempt = line.read_gone(arrival.id)
  if not how then return nil end
  if was_parked(arrival, how, copy, attempt) then return 'gone' end
  -- A broker may deliver a rejected message again (SQS; a dead-letter cycle), and then Celery runs it again.
  fresh = fresh or (how == 'rejected' and not arrival.known)
  local redelivery = how == 'started' and copy == arrival.copy
  if not (fresh or (how == 'started' and disowns(arrival, copy, attempt)) or (redelivery and not arrival.known)) then
    return redelivery and 'taken' or how == 'running' and 'lent' or how == 'rejected' and how or 'gone'
  end
  call('DEL', prefix .. 'seen:' .. arrival.id)
end

-- The answer for an arrival that must not stand in line, because of another message with its ticket's id.
local function settle_copies(arrival, old)
  if arrival.again then return settle_return(arrival, old) end
  if old then return settle_with_ticket(arrival, old, is_fresh(arrival)) end
  return settle_with_record(arrival, is_fresh(arrival))
end

-- The verdict of a purge that came while the ticket was out of the line.
local function missed_purge(ticket)
  for _, entry in ipairs(ticket.entries) do
    local purges = call('ZRANGEBYSCORE', prefix .. 'purges:' .. entry[1], whole(ticket.since), '+inf')
    for _, purge in ipairs(purges) do
      local key, verdict = unpack(cjson.decode(purge))
      if line.belongs(ticket, entry[1], key) then return verdict end
    end
  end
end

-- Returns {order, since, verdict, delivery_count} for a task that has waited before, and removes any record of them.
local function take_position(arrival, old)
  if old then return { old.order, old.since, old.verdict, old.delivery_count } end
  local packed = call('GETDEL', prefix .. 'place:' .. arrival.id)
  local position = packed and cmsgpack.unpack(packed)
  -- An admitted task keeps its position only if its charge expired, and so its own job or a copy brings it back.
  local is_rerun = position and position[5] and arrival.redelivered and not arrival.known
  return not is_rerun and position
end

local function new_ticket(arrival, message, old, place)
  local ticket = {
    id = arrival.id, lane = arrival.lane, demand = arrival.demand, entries = cjson.decode(arrival.demand),
    dest = arrival.dest, home = arrival.home, group = arrival.group, owner = arrival.owner, parked = message ~= '',
    since = arrival.since, order = arrival.rank * RANK + floor(arrival.since / 100), chords = arrival.chords,
    labels = arrival.labels, copy = arrival.copy > 0 and arrival.copy, keeper = arrival.keeper or old and old.keeper,
    lapsed = old and old.lapsed, received = message == '' and arrival.since, weight = arrival.weight,
    paid = old and old.paid, about = message == '' and arrival.about,
    scope = arrival.scope, delivery_count = place and place[4] or arrival.delivery_count or 0,
  }
  ticket.demand = ticket.demand:gsub(',"@%d+"%]', ']') -- stored demands have no send time, which format 1 lacks
  if place then ticket.order, ticket.since, ticket.verdict = place[1], place[2], place[3] end
  ticket.verdict = ticket.verdict or arrival.verdict
  if not (ticket.verdict or is_fresh(arrival) or arrival.again or arrival.front) then
    ticket.verdict = missed_purge(ticket)
  end
  if arrival.front then ticket.order = ticket.order % RANK - RANK end
  return ticket
end

-- A task that comes back to the front is never a key's latest.
local function note_plans(ticket, arrival)
  for _, entry in ipairs(ticket.entries) do
    for _, wanted in ipairs(entry[3]) do
      if wanted[4] then require('latest').note(entry[1], wanted, arrival.front and 0 or ticket.since) end
    end
  end
end

local function need_not_wait(ticket)
  if call('EXISTS', prefix .. 'lane:' .. ticket.lane) == 1 then return false end
  local policies = buckets.read_demand(ticket.entries, buckets.open_bucket)
  local outcome = decision.judge(ticket.entries, policies, ticket.lane)
  return outcome == 'ok' or outcome == 'never'
end

local function store(ticket, arrival, message)
  if ticket.parked then
    call('HSET', prefix .. 'messages', ticket.id, message)
    -- Until the worker confirms its acknowledgement, the broker may deliver the message again.
    local at = is_fresh(arrival) and 0 or now
    if arrival.remember then line.note_gone(ticket.id, 'parked', at, arrival.owner, arrival.remember) end
  else
    call('ZADD', prefix .. 'held:' .. ticket.dest, 0, ticket.id)
  end
  for _, chord in ipairs(ticket.chords or {}) do call('HINCRBY', prefix .. 'chords', chord, 1) end
end

-- A delivery in which the task only waited does not count, and only its entry can tell.
local function get_corrected_count(arrival, ticket)
  local count = ticket and ticket.delivery_count
  return count ~= (arrival.delivery_count or 0) and count
end

-- Returns the fields of `Joined`. `tight` says that Redis has no room for messages.
local function join(arrival, message, tight)
  local old = line.read_ticket(arrival.id)
  local settled = settle_copies(arrival, old)
  if settled then return settled, settled == 'lent' and get_corrected_count(arrival, old) end
  if tight and message ~= '' and not arrival.again then return 'no_room' end
  if old and not old.parked and message == '' and old.owner == arrival.owner and old.state == 'line' then
    return 'in_line', get_corrected_count(arrival, old)
  end

  local place = take_position(arrival, old)
  if arrival.must_replay and not (place or arrival.known) then return 'replay' end
  local ticket = new_ticket(arrival, message, old, place)
  note_plans(ticket, arrival)
  local passes = arrival.may_pass and not place and need_not_wait(ticket)
  -- A message that may have a double goes through the line, which lets only one of them start.
  if passes and not arrival.redelivered and arrival.copy == 0 then return 'pass' end
  local overflow, deadline = nil, FOREVER
  if not (arrival.caller or passes or ticket.verdict) then
    overflow, deadline = bounds.check(ticket, arrival, place or arrival.front or arrival.known)
  end
  if overflow then
    call('HINCRBY', prefix .. 'policy:' .. overflow:match(' (.*)'), 'overflowed', 1)
    -- One that has stood in line is ended from there, so that it ends once.
    if not (old or arrival.again or arrival.redelivered or arrival.copy > 0) then
      return 'overflow', bounds.describe_overflow(ticket, overflow)
    end
  end

  if old then line.discard(old) end
  store(ticket, arrival, message)
  if overflow or ticket.verdict then
    line.condemn(ticket, overflow or ticket.verdict)
  else
    if ticket.doom then call('ZADD', prefix .. 'deadlines', whole(math.max(now, deadline)), ticket.id) end
    if not (place or passes) or arrival.front then line.count_event(ticket, 'deferred', 1) end
    if not place then require('arrival_history').record_arrival(ticket) end
    line.enqueue(ticket, place or arrival.front)
  end
  return 'in_line', get_corrected_count(arrival, ticket)
end

return { join = join }
