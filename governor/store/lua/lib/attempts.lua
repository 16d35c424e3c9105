-- What becomes of a ticket and its slots while a worker has it, and when the worker is done or dead.
local core = require('core')
local line = require('line')
local prefix, call, whole, now, LEASE = core.prefix, core.call, core.whole, core.now, core.LEASE

local LAPSES = 8 -- attempts remembered
local LIVENESS_INTERVAL = 3 * core.SECOND

local function nothing() end

-- The worker died, or lost its pool process. A task that had passed the gate runs again only with acks_late.
local function take_over(ticket)
  if ticket.state ~= 'running' or ticket.redeliver then
    if ticket.attempt_id then ticket.delivery_count, ticket.interrupted = (ticket.delivery_count or 0) + 1, true end
    ticket.lapsed = ticket.parked and { ticket.owner, unpack(ticket.lapsed or {}, 1, LAPSES - 1) }
    return line.take_back(ticket)
  end
  -- Its worker may only be cut off, and know that the task never started.
  core.set_expiring(prefix .. 'lapsed:' .. ticket.id, ticket.owner, 1000 * line.DAY)
  line.discard(ticket)
end

-- A broker redelivers a message when its consumer's connection closes, or at a timeout; not when the consumer is slow.
local function expire_claim(ticket)
  local is_protected = ticket.state == 'running' and ticket.attempt_id and now < ticket.redeliver_at
  if is_protected and require('liveness').get_live_client(ticket.attempt_id) then
    return call('ZADD', prefix .. 'out', whole(now + LIVENESS_INTERVAL), ticket.id)
  end
  take_over(ticket)
end

-- What each `Outcome` does to a ticket, by where it stands:
--   kept    the reporter's own kept ticket
--   mine    a parked one that is claimed or running for this attempt
--   line    a parked one that waits again, since this attempt lapsed
--   other   one that another attempt or keeper has taken over, or a later one with the same id
local FINISH = {
  ended = { kept = line.discard, mine = line.discard, line = line.discard, other = nothing },
  rejected = { kept = line.discard, mine = line.discard, line = line.discard, other = nothing },
  requeued = { kept = nothing, mine = line.discard, line = line.discard, other = nothing },
  returned = { kept = line.take_back, mine = line.take_back, line = nothing, other = nothing },
  lost = { kept = line.take_back, mine = take_over, line = nothing, other = nothing },
  left = { kept = line.step_out, mine = nothing, line = nothing, other = nothing },
}

local function standing(ticket, owner)
  if not ticket.parked then return ticket.owner == owner and 'kept' or 'other' end
  if ticket.owner == owner and (ticket.state == 'claimed' or ticket.state == 'running') then return 'mine' end
  for _, lapsed in ipairs(ticket.state ~= 'running' and ticket.lapsed or {}) do
    if lapsed == owner then return 'line' end
  end
  return 'other'
end

local function finish(row)
  if row.demand then
    local demand = cjson.decode(row.demand)
    if row.unheard then require('charges').cancel(demand, row.unheard, row.made or 0) end
    require('slots').free(demand, row.lease)
  end
  if not row.ticket then return end
  local ticket = line.read_ticket(row.ticket)
  -- Its group may be asleep on account of this ticket, and would keep newcomers out until it woke.
  if ticket and line.WAITING[ticket.state] then call('ZADD', prefix .. 'due', 'XX', 'LT', whole(now), ticket.group) end
  -- A rollback can bring back the entry of a lent task that has ended, with any owner.
  local is_revived = ticket and ticket.lent and row.is_repeat and ticket.state ~= 'running'
  if ticket then FINISH[row.outcome][is_revived and 'line' or standing(ticket, row.owner)](ticket) end
  if row.outcome == 'requeued' then -- only a lent task reports this, for its keeper to requeue the message
    core.set_expiring(prefix .. 'requeued:' .. row.ticket, '', 600000)
    if ticket and ticket.keeper then require('wake').ring(ticket.keeper) end
  elseif row.lent and (row.outcome == 'ended' or row.outcome == 'rejected') then
    line.note_gone(row.ticket, row.outcome == 'ended' and 'done' or 'rejected', 0, row.owner, line.DAY)
    if ticket and ticket.keeper then require('wake').ring(ticket.keeper) end
  end
end

-- `restore` says that Redis may have lost the lease while its task ran.
local function renew(row, restore)
  local ticket = row.ticket and line.read_ticket(row.ticket)
  if ticket and ticket.state == 'running' and ticket.owner == row.owner then
    call('ZADD', prefix .. 'out', whole(now + LEASE), row.ticket)
  elseif row.lent and not ticket then -- so that its keeper does not put it in line again
    line.note_gone(row.ticket, 'running', 0, row.owner, LEASE / core.SECOND)
  end
  if not row.demand then return end
  local buckets = require('buckets')
  for _, policy in ipairs(buckets.read_demand(cjson.decode(row.demand), buckets.open_bucket)) do
    for _, charge in ipairs(policy.charges) do
      local holds = call('ZSCORE', prefix .. 'slots:' .. charge.id, row.lease) or (restore and not policy.shadow)
      if holds and not charge.bucket.algorithm then require('slots').lease(policy, charge.id, row.lease) end
    end
  end
end

return { finish = finish, renew = renew, expire_claim = expire_claim }
