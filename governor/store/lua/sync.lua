-- A process's one call to the line: takes its news and arrivals, tidies up after dead ones, plans, and hands over
-- its turns. Repeating any of its news is harmless.
-- ARGV: time, JSON (see `Report`), then each arrival's message, or '' if its worker keeps it. Returns a `Reply`.

-- A full Redis refuses only a script's first write, so this must come before any other.
local full = #ARGV > 2 and redis.pcall('SET', KEYS[1] .. 'nothing', '', 'PX', 1).err ~= nil
require('draining')
local core = require('core')
local line = require('line')
local offers = require('offers')
local prefix, call, whole, now, up_to = core.prefix, core.call, core.whole, core.now, core.up_to
local MS, SECOND, LEASE = core.MS, core.SECOND, core.LEASE
local max = math.max

local BATCH = 25
local POLL = 80 * MS -- while anything waits, some process plans this often
local LAST_POLL = 2 * SECOND -- by then every process calls anyway

local report = cjson.decode(ARGV[2])
local holder, turns, bytes = report.holder, {}, 0

local function note_holder()
  local known = call('ZADD', prefix .. 'holders', whole(now), holder) == 0
  if report.running then call('HSET', prefix .. 'running', holder, report.running) end
  for _, row in ipairs(report.unseen) do call('ZADD', prefix .. 'unseen:' .. row[1], whole(now), row[2]) end
  for i, id in ipairs(report.confirm) do report.confirm[i] = prefix .. 'seen:' .. id end
  if #report.confirm > 0 then require('pins').delete(unpack(report.confirm)) end
  return known
end

local function join_all()
  local standings, size = {}, 0
  for i = 3, #ARGV do size = size + #ARGV[i] end
  local tight = full or require('memory').is_tight(size)
  for i, arrival in ipairs(report.arrivals) do
    local standing, detail = 'full', nil
    if not full or arrival.again or (arrival.known and ARGV[i + 2] == '') then
      standing, detail = require('arrivals').join(arrival, ARGV[i + 2], tight)
    end
    standings[i] = detail and standing .. ' ' .. detail or standing
  end
  return standings, tight
end

local function enforce_deadline(ticket)
  if ticket.state == 'line' or ticket.state == 'turn' then
    call('HINCRBY', prefix .. 'policy:' .. ticket.doom:match(' (.*)'), 'overflowed', 1)
    line.condemn(ticket, ticket.doom)
    call('ZREM', prefix .. 'deadlines', ticket.id)
  else -- it is on its way to the gate, but may yet come back
    call('ZADD', prefix .. 'deadlines', whole(now + SECOND), ticket.id)
  end
end

local function bury_a_holder()
  local dead = up_to(prefix .. 'holders', whole(now - offers.SILENCE), 1)[1]
  if dead and not line.each_ticket(prefix .. 'held:' .. dead, 0, BATCH, line.step_out) then
    call('ZREM', prefix .. 'holders', dead)
    call('HDEL', prefix .. 'running', dead)
  end
  return dead ~= nil
end

local function expire_claim(ticket) require('attempts').expire_claim(ticket) end

-- Returns whether there is more to do.
local function tidy()
  local more = line.each_ticket(prefix .. 'deadlines', whole(now), BATCH, enforce_deadline)
  for _, queue in ipairs(report.beat and report.queues or {}) do
    more = line.each_ticket(prefix .. 'outbox:' .. queue, whole(now - SECOND), BATCH, line.take_back) or more
  end
  -- After an outage everyone looks dead, so only a process that has been connected for a while may say so.
  if not report.may_reap then return more end
  if report.beat and call('EXISTS', prefix .. 'advances') == 1 then require('advances').close_lapsed() end
  more = line.each_ticket(prefix .. 'out', whole(now), BATCH, expire_claim) or more
  return bury_a_holder() or more
end

local function hand_over(ticket, at, late)
  local message = ticket.parked and call('HGET', prefix .. 'messages', ticket.id)
  if ticket.parked and not message then return line.discard(ticket) end -- only after eviction
  bytes = bytes + #(message or '')
  local failure_reason = ticket.verdict and require('bounds').describe_overflow(ticket, ticket.verdict)
  -- One string, because a client reads that faster than an array.
  local head = { ticket.id, ticket.owner, whole(at), late or false, ticket.lent or false, failure_reason or '',
    ticket.demand, ticket.delivery_count or false, ticket.interrupted or false,
    ticket.home .. (ticket.group:match('!.*') or ''), whole(ticket.since) }
  turns[#turns + 1] = cjson.encode(head) .. '\n' .. (message or '')
end

local function collect(inbox)
  for _, turn in ipairs(inbox) do
    local ticket = line.read_ticket(turn[1])
    if ticket and ticket.state == 'claimed' and ticket.owner == turn[2] then
      call('ZADD', prefix .. 'out', whole(max(now, turn[3]) + offers.CLAIM), ticket.id)
      hand_over(ticket, turn[3], turn[4])
    end
  end
end

-- Takes tasks that must fail. Returns whether any are left.
local function collect_ends(dests)
  local spare = report.ends
  for _, dest in ipairs(dests) do
    for _, id in ipairs(call('ZRANGE', prefix .. 'ends:' .. dest, 0, spare)) do
      if spare == 0 or bytes > 2 ^ 20 then return true end
      local ticket = line.ticket_in(prefix .. 'ends:' .. dest, id)
      if ticket then
        line.detach(ticket)
        offers.take_ownership(ticket)
        spare, ticket.redeliver = spare - 1, true
        line.put_out(ticket, 'running', now + LEASE)
        hand_over(ticket, now)
      end
    end
  end
  return false
end

-- Has the lanes that slept for want of a place looked at again.
local function open(dests)
  local offer = offers.read(holder)
  if offer.free <= 0 and offer.late <= 0 then return end
  for _, dest in ipairs(dests) do require('wake').poke('@' .. dest) end
end

-- Processes take turns at planning, so the calls that it costs do not grow with the fleet.
local function next_poll()
  local at = max(now, tonumber(call('HGET', prefix .. 'clock', 'poll')) or 0) + POLL
  if at > now + LAST_POLL then return 0 end
  call('HSET', prefix .. 'clock', 'poll', whole(at))
  return at
end

local function leave()
  call('HDEL', prefix .. 'running', holder)
  call('DEL', prefix .. 'alive:' .. holder)
  if call('EXISTS', prefix .. 'held:' .. holder) == 0 then call('ZREM', prefix .. 'holders', holder) end
end

-- A call that timed out may arrive after the next, whose news is newer.
local last_number = holder and offers.read(holder).number or 0
if holder and report.number <= last_number then return redis.error_reply('overtaken') end

-- Until its heartbeat is recorded the client counts as blocked, so one renewal cannot expire its other leases.
for _, row in ipairs(report.renewals) do require('attempts').renew(row, report.restore) end
-- After a rollback Redis knows the client, but not all of the calls that it has answered.
local known = (not holder or note_holder()) and last_number >= report.answered_number
if holder and core.held_until then known = require('epochs').check_in(core, report, known) end
local inbox = offers.renew(report)
for _, row in ipairs(report.finishes) do require('attempts').finish(row) end
local is_subscribed = not report.beat or require('liveness').record_heartbeat(holder, report.liveness_timeout)
local standings, tight = {}, false
local lacking = report.kept > 0 and call('ZCARD', prefix .. 'held:' .. holder) < report.kept
if #ARGV > 2 then standings, tight = join_all() end
if holder and core.eviction == 'all' then require('reconciliation').reconcile(report) end
collect(inbox)
local more, ends, poll, open_queues, wanted = tidy(), false, 0, {}, {}
local busy = call('EXISTS', prefix .. 'tickets', prefix .. 'due') > 0
if busy then
  local dests = { holder or nil }
  for _, queue in ipairs(report.queues) do
    dests[#dests + 1], dests[#dests + 2] = queue, '~' .. queue
  end
  if holder then open(dests) end
  if report.plan then more = require('plan').plan() or more end
  for _, turn in ipairs(offers.own_turns) do hand_over(unpack(turn)) end
  ends = collect_ends(dests)
  if report.lend > 0 then open_queues, wanted = require('lending').wanted(holder, report.lend_to, report.lend) end
  if report.wants_poll then poll = next_poll() end
end
local fates = #report.lent > 0 and require('lending').fates(report.lent) or {}
offers.save()
if report.leaving then leave() end

local free = holder and offers.read(holder).free or 0
local summary = {
  busy, more, ends, not known, lacking, tight, free, whole(poll), standings, open_queues, wanted, fates,
  call('HGET', prefix .. 'clock', 'purges') or '', is_subscribed,
}
return { now, cjson.encode(summary), unpack(turns) }
