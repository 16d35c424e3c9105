-- Offers: what each worker, or process of callers, can start. A turn goes only to one that has a place for it.
-- An offer is {free, late, gap, lead} as in `Offer`, and:
--   ends      when it lapses            starts    its turns in each SLICE of time
--   number    its latest call's number  rung      since when turns have lain in its inbox
local core = require('core')
local leads = require('leads')
local line = require('line')
local ring = require('wake').ring
local prefix, call, whole, now = core.prefix, core.call, core.whole, core.now
local MS, SECOND, FOREVER = core.MS, core.SECOND, core.FOREVER
local max, min = math.max, math.min

local SILENCE = 5 * SECOND -- a process that is silent for this long has no offer, and loses its kept tickets
local OVERDUE = 150 * MS -- one that leaves a turn in its inbox for this long is stalled
local SLICE = 20 * MS -- turns may stand behind each other in a pool, if it can start them all within this
local CLAIM = 3 * SECOND -- a collected turn that has not reached the gate by then is taken over
local TAKEN = 500 -- milliseconds for which a worker whose places have all been taken counts as about to have more
local LOOKS = 8 -- offers tried for one turn
local SQUEEZES = { 1, 0.5 } -- of a gap, which is cautious: where no pool can keep up, a queue in each keeps it busy

local known, changed, serial = {}, {}, 0
local own, own_queues, own_turns, stem = nil, {}, {}, nil

local function queue_of(dest) return (dest:gsub('^~', '')) end

local function read(holder)
  if not known[holder] then
    local packed = call('GET', prefix .. 'offer:' .. holder)
    known[holder] = packed and cmsgpack.unpack(packed) or { free = 0, late = 0, gap = 0, lead = 0, ends = 0 }
    known[holder].holder = holder
  end
  return known[holder]
end

local function enlist(set, queue, holder)
  local key = prefix .. set .. queue
  if call('ZADD', key, whole(now + SILENCE), holder) == 1 then call('ZREMRANGEBYSCORE', key, '-inf', whole(now)) end
end

-- Takes the offer in a report. Returns the turns that lay in its inbox, as {ticket, owner, time, late}.
local function renew(report)
  stem = report.id
  if not report.holder then return {} end
  own = read(report.holder)
  local offered, inbox, turns = report.offer, prefix .. 'inbox:' .. report.holder, {}
  own.free, own.late, own.gap, own.lead = offered[1], offered[2], offered[3], offered[4]
  if own.rung then
    for i, packed in ipairs(call('LRANGE', inbox, 0, -1)) do
      turns[i] = cmsgpack.unpack(packed)
      local kind = turns[i][4] and 'late' or 'free'
      own[kind] = own[kind] - 1
    end
    call('DEL', inbox)
  end
  own.ends, own.number, own.rung, changed[report.holder] = now + SILENCE, report.number, nil, true
  for _, queue in ipairs(report.queues) do
    own_queues[queue] = true
    if report.beat then enlist('workers:', queue, report.holder) end
    if own.free > 0 then enlist('takers:', queue, report.holder) end
    if own.late > 0 then enlist('late:', queue, report.holder) end
  end
  for _, queue in ipairs(report.left) do
    for _, set in ipairs({ 'workers:', 'takers:', 'late:' }) do call('ZREM', prefix .. set .. queue, report.holder) end
  end
  leads.need(own.lead, report.holder)
  return turns
end

local function has(offer, kind)
  return offer[kind] > 0 and offer.ends > now and not (offer.rung and offer.rung + OVERDUE + offer.lead < now)
end

-- The first time from t on at which an offer can start a task. Only one that must be `punctual` waits for the lead.
local function earliest(offer, t, squeeze, punctual)
  local at, gap = max(t, now + (punctual and offer.lead or 0)), offer.gap * squeeze
  local starts, span = offer.starts, math.ceil(offer.gap / SLICE)
  local slice, last = at - at % SLICE, at - at % SLICE + (span - 1) * SLICE
  while starts and slice <= last do
    if (starts[whole(slice / SLICE)] or 0) * gap >= SLICE then at, last = slice + SLICE, slice + span * SLICE end
    slice = slice + SLICE
  end
  return at
end

-- A queue's offers of one kind, the caller's first, since it need not be woken.
local function offers_for(queue, kind)
  local key, holders, i = prefix .. (kind == 'free' and 'takers:' or 'late:') .. queue, nil, 0
  local mine = own_queues[queue] and has(own, kind)
  return function()
    if mine then
      mine = false
      return own
    end
    while true do
      if not holders or (i == LOOKS and holders.stale) then holders, i = call('ZREVRANGE', key, 0, LOOKS - 1), 0 end
      i = i + 1
      if not holders[i] then return nil end
      if has(read(holders[i]), kind) then return known[holders[i]] end
      call('ZREM', key, holders[i])
      if kind == 'free' and known[holders[i]] ~= own then call('SET', prefix .. 'taken:' .. queue, '', 'PX', TAKEN) end
      holders.stale = true
    end
  end
end

-- In a rolling deploy from release 0.1, its workers make no offers: they ask for room in an outbox.
local function outbox_of(dest)
  local room, outbox = tonumber(call('GET', prefix .. 'room:' .. dest)), prefix .. 'outbox:' .. dest
  if not room or call('ZCARD', outbox) >= room or call('ZCOUNT', outbox, 0, whole(now - OVERDUE)) > 0 then return end
  return { outbox = outbox }
end

-- Who can start a ticket at t, and whether that will be late. If nobody: when somebody could, if that is known.
local function find(ticket, t, punctual)
  if not ticket.parked then
    local keeper = read(ticket.dest)
    if not has(keeper, 'free') then return keeper.ends == 0 and outbox_of(ticket.dest) end
    local at = earliest(keeper, t, SQUEEZES[#SQUEEZES], punctual)
    if at > t then return nil, nil, at end
    return keeper, false
  end
  local queue, soonest = queue_of(ticket.dest), FOREVER
  for _, squeeze in ipairs(SQUEEZES) do
    for offer in offers_for(queue, 'free') do
      soonest = min(soonest, earliest(offer, t, squeeze, punctual))
      if soonest == t then return offer, false end
    end
    if soonest == FOREVER then break end
  end
  if soonest < FOREVER then return nil, nil, soonest end
  local outbox = outbox_of(ticket.dest)
  if outbox then return outbox, false end
  return offers_for(queue, 'late')(), true
end

local function has_taker(queue)
  return offers_for(queue, 'free')() or offers_for(queue, 'late')() or call('EXISTS', prefix .. 'taken:' .. queue) == 1
end

local function is_served(dest)
  return call('ZCOUNT', prefix .. 'workers:' .. queue_of(dest), whole(now), '+inf') > 0
end

-- A parked ticket gets a new owner for each attempt; a kept one stays its job's.
local function take_ownership(ticket)
  serial = serial + 1
  if ticket.parked then ticket.owner = stem .. '.' .. serial end
end

local function give(offer, ticket, t, late)
  if offer.outbox then
    leads.outrun_old()
    call('ZADD', offer.outbox, whole(t), ticket.id)
    return line.put_out(ticket, 'turn', FOREVER)
  end
  local kind = late and 'late' or 'free'
  offer[kind], changed[offer.holder] = offer[kind] - 1, true
  for slice = t / SLICE, late and 0 or t / SLICE + math.ceil(offer.gap / SLICE) - 1 do
    offer.starts = offer.starts or {}
    offer.starts[whole(slice)] = (offer.starts[whole(slice)] or 0) + 1
  end
  take_ownership(ticket)
  if offer == own then
    own_turns[#own_turns + 1] = { ticket, t, late }
    return line.put_out(ticket, 'claimed', t + CLAIM)
  end
  local inbox = prefix .. 'inbox:' .. offer.holder
  if call('RPUSH', inbox, cmsgpack.pack({ ticket.id, ticket.owner, t, late })) == 1 then
    call('PEXPIRE', inbox, 2 * SILENCE / MS)
    ring(offer.holder)
  end
  offer.rung = offer.rung or now
  line.put_out(ticket, 'claimed', t + OVERDUE + offer.lead)
end

local function save()
  for holder in pairs(changed) do
    local starts = known[holder].starts
    for slice in pairs(starts or {}) do
      if tonumber(slice) < now / SLICE - 1 then starts[slice] = nil end
    end
    core.set_expiring(prefix .. 'offer:' .. holder, cmsgpack.pack(known[holder]), '600000')
  end
end

return {
  SILENCE = SILENCE, CLAIM = CLAIM, own_turns = own_turns, read = read, renew = renew, find = find,
  has_taker = has_taker, is_served = is_served, take_ownership = take_ownership, give = give, save = save,
}
