-- The gate, for a task that comes from the line. Of all attempts at one ticket, only one gets through.
-- ARGV: time, demand, call id, lease id, JSON (see `Ticket`), and any predecessors (see predecessors.lua).
require('draining')
local core = require('core')
local buckets = require('buckets')
local decision = require('decision')
local line = require('line')
local whole, now = core.whole, core.now
local MS, SECOND, LEASE = core.MS, core.SECOND, core.LEASE
local max = math.max

local WAITS = { 0.1, 0.5, 1, 5, 15, 60, 300, 900, 3600, 21600, 86400 }

local answer = decision.earlier_answer(ARGV[3])
if answer then return answer end
local attempt_id, shown = ARGV[4], cjson.decode(ARGV[5])
local ticket = line.read_ticket(shown.id)

local function may_enter()
  if not ticket then return false end
  local mine = ticket.owner == shown.owner
  -- An attempt may repeat its call after a lost reply, when its idempotency record has expired.
  if not line.WAITING[ticket.state] then
    return mine and (ticket.attempt_id == attempt_id or (shown.ending and ticket.verdict))
  end
  return mine or (ticket.parked and shown.parked)
end

local function pass()
  if ticket.parked then
    line.detach(ticket)
    ticket.owner, ticket.redeliver, ticket.interrupted = shown.owner, shown.rerun, nil
    ticket.attempt_id, ticket.redeliver_at = attempt_id, now + shown.redelivery_timeout * SECOND
    line.put_out(ticket, 'running', now + LEASE)
  else
    -- A copy or a redelivery arrived later than its task did, so it would lose its place if its charge went stale.
    if shown.remember > 0 and not shown.ending then line.step_out(ticket, 60, true) else line.discard(ticket) end
    local attempt = attempt_id .. ' ' .. whole(ticket.received or 0)
    if shown.remember > 0 then line.note_gone(ticket.id, 'started', shown.copy, attempt, shown.remember) end
  end
end

local function count_wait()
  local waited, bound = max(0, now - ticket.since), '+Inf'
  for i = #WAITS, 1, -1 do
    if waited <= WAITS[i] * SECOND then bound = WAITS[i] end
  end
  line.count_event(ticket, 'waited:' .. bound, 1)
  line.count_event(ticket, 'waited_ms', whole(waited / MS))
end

if not may_enter() then return decision.answer_of('gone') end

-- The first call's charge is stale by now, so a repeat is charged again. Its slots are leased again too.
local is_repeat = ticket.attempt_id == attempt_id
if is_repeat then require('slots').free(cjson.decode(ARGV[2]), attempt_id) end

local demand, policies = shown.ending and {} or cjson.decode(ARGV[2]), {}
for _, policy in ipairs(buckets.read_demand(demand, buckets.open_bucket)) do
  -- A worker that lacks the task's policies keeps to them, unless no worker has them any more.
  if shown.inherited then policy.undeclared = nil end
  if not (shown.inherited and policy.orphan) then policies[#policies + 1] = policy end
end

local admitted
answer, admitted = decision.decide(
  demand, policies, ticket.lane, ARGV[3], attempt_id, true, is_repeat, shown.ahead, ARGV[6])
if admitted and not (shown.ending or is_repeat) then count_wait() end
if admitted then pass() end
return answer
