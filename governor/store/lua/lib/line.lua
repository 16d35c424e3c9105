-- The line. A ticket stands for one waiting task, and is in one state:
--   line      in its lane
--   claimed   given a turn, and not yet through the gate
--   turn      the same, in an outbox; only release 0.1 gives these
--   running   through the gate, or being ended; it stays until the worker reports
--   ended     in `ends`, for a worker to fail with the ticket's verdict
-- Its `dest` says who may start it. A kept ticket names the worker that has the message. A parked one names
-- a queue, and Redis has the message. A lent one is parked under '~' and the queue, while its `keeper` still
-- owes the broker an acknowledgement.
local core = require('core')
local forecast = require('forecast')
local wake = require('wake')
local prefix, call, whole, now, first, up_to = core.prefix, core.call, core.whole, core.now, core.first, core.up_to

local FIELDS = {
  'state', 'lane', 'order', 'since', 'demand', 'dest', 'home', 'group', 'parked', 'owner',
  'redeliver', 'verdict', 'doom', 'chords', 'bookings', 'labels', 'copy', 'keeper', 'lapsed', 'received',
  'weight', 'paid', 'about', 'attempt_id', 'redeliver_at', 'scope', 'delivery_count', 'interrupted',
}
local WAITING = { line = true, turn = true, claimed = true }
local FRONT = 2 ^ 52
local DAY, DIGEST = 86400, 16
local RANK = 2 ^ 45 -- a ticket's order is its rank times this, plus its arrival in steps of 100 µs

local function read_ticket(id)
  local packed = call('HGET', prefix .. 'tickets', id)
  if not packed then return nil end
  local values, ticket = cmsgpack.unpack(packed), { id = id }
  for i, field in ipairs(FIELDS) do ticket[field] = values[i] or nil end
  ticket.entries, ticket.lent = cjson.decode(ticket.demand), ticket.dest:sub(1, 1) == '~'
  return ticket
end

-- The ticket that a sorted set names. An entry that has none, as eviction can leave, is dropped.
local function ticket_in(key, id)
  local ticket = id and read_ticket(id)
  if id and not ticket then call('ZREM', key, id) end
  return ticket
end

-- Calls `visit` for the tickets of a sorted set up to a score; returns whether there may be more.
local function each_ticket(key, score, most, visit)
  local ids = up_to(key, score, most)
  for _, id in ipairs(ids) do
    local ticket = ticket_in(key, id)
    if ticket then visit(ticket) end
  end
  return #ids == most
end

-- Calls `visit(policy name, key, index)` for each policy that makes the ticket wait.
local function each_policy(ticket, visit)
  for i, entry in ipairs(ticket.entries) do
    if not entry[4] then visit(entry[1], table.concat(entry[2], ','), i) end
  end
end

-- Whether a policy makes the ticket wait, under a key as `names.matches` takes it.
local function belongs(ticket, policy, key)
  for _, entry in ipairs(ticket.entries) do
    if entry[1] == policy and not entry[4] then return require('names').matches(entry, key) end
  end
  return false
end

local function count_event(ticket, field, amount)
  each_policy(ticket, function(name) call('HINCRBY', prefix .. 'policy:' .. name, field, amount) end)
end

local function count_waiting(ticket, change)
  count_event(ticket, 'waiting', change)
  each_policy(ticket, function(name, key, i)
    local count = tonumber(call('ZINCRBY', prefix .. 'waiting:' .. name, change, key))
    if count <= 0 then
      call('ZREM', prefix .. 'waiting:' .. name, key)
      call('HDEL', prefix .. 'labels:' .. name, key)
      if #key == DIGEST then require('index').drop_key(name, key) end
    elseif count == 1 and ticket.labels then
      call('HSET', prefix .. 'labels:' .. name, key, ticket.labels[i])
    end
  end)
end

-- Stores the ticket in a new state, or deletes it for none.
local function set_state(ticket, state)
  if WAITING[state] ~= WAITING[ticket.state] then count_waiting(ticket, WAITING[state] and 1 or -1) end
  if ticket.parked and not (state and ticket.state) then require('index')[state and 'add' or 'drop'](ticket.id) end
  ticket.state = state
  if state ~= 'running' then ticket.attempt_id, ticket.redeliver_at = nil, nil end
  if not state then return call('HDEL', prefix .. 'tickets', ticket.id) end
  local values = {}
  for i, field in ipairs(FIELDS) do values[i] = ticket[field] or false end
  call('HSET', prefix .. 'tickets', ticket.id, cmsgpack.pack(values))
end

-- A lane is {pen, sums, resume}: where it stands, the total cost in it for each bucket, and see `shares.lua`.
local function read_lane(id)
  local packed = call('HGET', prefix .. 'lanes', id)
  return packed and cmsgpack.unpack(packed) or { sums = {} }
end

local function write_lane(id, lane)
  call('HSET', prefix .. 'lanes', id, cmsgpack.pack(lane))
end

local function add_costs(lane, ticket, sign)
  for _, entry in ipairs(ticket.entries) do
    for _, wanted in ipairs(entry[3]) do
      local name = entry[1] .. ':' .. wanted[1]
      lane.sums[name] = (lane.sums[name] or 0) + sign * (wanted[3] or 0)
    end
  end
end

local function pen_key(group, pen) return prefix .. 'pen:' .. group .. ':' .. pen end

local function leave_pen(ticket, lane)
  if not lane.pen then return end
  local key = pen_key(ticket.group, lane.pen)
  call('ZREM', key, ticket.lane)
  if call('EXISTS', key) == 0 then
    call('ZREM', prefix .. 'ready:' .. ticket.group, lane.pen)
    call('ZREM', prefix .. 'rivals:' .. lane.pen, ticket.group)
    if call('ZREM', prefix .. 'asleep:' .. ticket.group, lane.pen) == 1 then wake.poke(lane.pen) end
  end
end

-- A queue's parked tickets with the same keys all stand in one lane.
local function may_have_siblings(ticket) return not ticket.parked or ticket.dest:sub(1, 1) == '~' end

-- A lane whose first ticket changed goes to its home pen, where lanes stand in the order of their first tickets.
local function send_home(ticket, lane, to_front)
  local ready, home = prefix .. 'ready:' .. ticket.group, '#' .. ticket.home
  local head, order = first(prefix .. 'lane:' .. ticket.lane)
  if may_have_siblings(ticket) then require('siblings').note(ticket, order) end
  require('layouts').update_index(ticket, lane, order)
  if lane.pen ~= home or not head then leave_pen(ticket, lane) end
  if not head then
    call('HDEL', prefix .. 'lanes', ticket.lane)
    each_policy(ticket, function(name) call('ZREM', prefix .. 'heads:' .. name, ticket.lane) end)
    return
  end
  lane.pen = home
  write_lane(ticket.lane, lane)
  call('ZADD', pen_key(ticket.group, home), whole(order), ticket.lane)
  if to_front then
    call('ZADD', ready, 'LT', whole(core.stamp() - FRONT), home)
  else
    require('shares').make_ready(ticket.group, home, ticket)
  end
  call('ZADD', prefix .. 'due', 'LT', whole(now), ticket.group)
  local arrived = whole(order % RANK * 100)
  each_policy(ticket, function(name, key)
    local is_new = call('ZADD', prefix .. 'heads:' .. name, arrived, ticket.lane) == 1
    if is_new and #key == DIGEST then require('index').add_lane(name, key, ticket.lane) end
  end)
end

local function enqueue(ticket, to_front)
  local key, lane = prefix .. 'lane:' .. ticket.lane, read_lane(ticket.lane)
  call('ZADD', key, whole(ticket.order), ticket.id)
  set_state(ticket, 'line')
  add_costs(lane, ticket, 1)
  if ticket.labels then require('holds').label_holds(ticket.entries, ticket.labels) end
  local leads = call('ZRANGE', key, 0, 0)[1] == ticket.id
  if leads then
    call('SADD', prefix .. 'dests:' .. ticket.group, ticket.dest)
    send_home(ticket, lane, to_front)
  else
    write_lane(ticket.lane, lane)
  end
end

-- Takes a ticket out of wherever it stands. The caller gives it a new state.
local function detach(ticket, resume)
  if ticket.state == 'line' then
    local key, lane = prefix .. 'lane:' .. ticket.lane, read_lane(ticket.lane)
    local led = call('ZRANGE', key, 0, 0)[1] == ticket.id
    call('ZREM', key, ticket.id)
    add_costs(lane, ticket, -1)
    lane.resume = resume
    if led then send_home(ticket, lane) else write_lane(ticket.lane, lane) end
    return
  end
  call('ZREM', prefix .. 'out', ticket.id)
  if ticket.state == 'turn' then call('ZREM', prefix .. 'outbox:' .. ticket.dest, ticket.id) end
  if ticket.state == 'ended' then call('ZREM', prefix .. 'ends:' .. ticket.dest, ticket.id) end
  forecast.unbook(ticket)
end

local function put_out(ticket, state, lapses)
  call('ZADD', prefix .. 'out', whole(lapses), ticket.id)
  set_state(ticket, state)
end

local function discard(ticket)
  detach(ticket)
  set_state(ticket, nil)
  if ticket.parked then
    call('HDEL', prefix .. 'messages', ticket.id)
  else
    call('ZREM', prefix .. 'held:' .. ticket.dest, ticket.id)
  end
  if ticket.doom then call('ZREM', prefix .. 'deadlines', ticket.id) end
  for _, chord in ipairs(ticket.chords or {}) do
    if call('HINCRBY', prefix .. 'chords', chord, -1) <= 0 then call('HDEL', prefix .. 'chords', chord) end
  end
end

-- Drops a kept ticket, but remembers its place, and any verdict, for when the broker delivers the message again.
-- `is_admitted` says that the task has passed the gate, so that a redelivery counts, and has no claim to the place.
local function step_out(ticket, seconds, is_admitted)
  local place = cmsgpack.pack({
    ticket.order, ticket.since, ticket.verdict or false, ticket.delivery_count or false, is_admitted or false,
  })
  core.set_expiring(prefix .. 'place:' .. ticket.id, place, 1000 * (seconds or DAY))
  discard(ticket)
end

local function condemn(ticket, verdict)
  detach(ticket)
  ticket.verdict = verdict
  call('ZADD', prefix .. 'ends:' .. ticket.dest, whole(ticket.order), ticket.id)
  set_state(ticket, 'ended')
end

-- Takes back a turn or a claim that was not used.
local function take_back(ticket)
  if ticket.verdict then return condemn(ticket, ticket.verdict) end
  detach(ticket)
  enqueue(ticket, true)
end

-- Notes that a ticket's task has left the line, for when another copy of its message turns up.
-- `how` is 'started' (by its keeper), 'done' or 'rejected' (by a borrower), or 'running' (a borrower still has it).
local function note_gone(id, how, copy, attempt, seconds)
  core.set_expiring(prefix .. 'seen:' .. id, string.format('%s %d %s', how, copy, attempt), 1000 * seconds)
end

-- Returns what `note_gone` took. For a message that was parked: 'parked', when (if it was no first delivery),
-- and who parked it.
local function read_gone(id)
  local seen = call('GET', prefix .. 'seen:' .. id)
  if not seen then return nil end
  local how, copy, attempt = seen:match('^(%a+) (%d+) (.*)')
  return how or 'parked', tonumber(copy), attempt or seen
end

-- A ticket's id starts with the digest of its task's id. A parked one that has no scope has one in its destination.
local function is_revoked(ticket)
  local digest, scope = ticket.id:sub(1, DIGEST), ticket.scope or ticket.dest:match('[^~:]*:') or ''
  local scores = call('ZMSCORE', prefix .. 'revoked', digest, digest .. scope)
  return scores[1] or scores[2]
end

return {
  WAITING = WAITING, read_ticket = read_ticket, ticket_in = ticket_in, each_ticket = each_ticket,
  each_policy = each_policy, count_event = count_event, read_lane = read_lane,
  write_lane = write_lane, pen_key = pen_key, leave_pen = leave_pen, enqueue = enqueue, detach = detach,
  put_out = put_out, discard = discard, step_out = step_out, condemn = condemn, take_back = take_back,
  is_revoked = is_revoked, note_gone = note_gone, read_gone = read_gone, DAY = DAY, RANK = RANK,
  belongs = belongs, may_have_siblings = may_have_siblings,
}
