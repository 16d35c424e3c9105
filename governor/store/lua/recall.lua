-- Takes a batch of a policy's tickets out of the line, for `purge` and `requeue`.
-- ARGV: time, JSON {policy, key, before, scopes, verdict, owner, cursor, tickets}. The first call has no cursor.
-- With `tickets`, it takes only those, and the cursor is how many it has been through.
-- Returns the next cursor ('' at the end), how many tickets it left for workers to end,
-- and {ticket, owner, message} rows.
require('draining')
local core = require('core')
local line = require('line')
local offers = require('offers')
local prefix, call, now, whole = core.prefix, core.call, core.now, core.whole
local LEASE = core.LEASE

local BATCH, BYTES = 40, 2 ^ 20
local request = cjson.decode(ARGV[2])
local rows, condemned, bytes = {}, 0, 0

local function matches(ticket) return line.belongs(ticket, request.policy, request.key) end

local function full() return #rows + condemned >= BATCH or bytes > BYTES end

local function is_own(dest)
  for _, scope in ipairs(request.scopes) do
    if dest:sub(1, #scope) == scope then return true end
  end
end

-- Workers end a task, since they have its hooks; the caller does so only for a parked one that has no worker.
local function recall(ticket)
  if ticket.since > request.before or not matches(ticket) then return false end
  local ours = ticket.parked and is_own(ticket.dest)
  if ours and not (request.verdict and offers.is_served(ticket.dest)) then
    line.detach(ticket)
    ticket.owner, ticket.redeliver, ticket.verdict = request.owner, true, request.verdict
    line.put_out(ticket, 'running', now + LEASE)
    rows[#rows + 1] = { ticket.id, ticket.owner, call('HGET', prefix .. 'messages', ticket.id) }
    bytes = bytes + #rows[#rows][3]
  elseif request.verdict then
    line.condemn(ticket, request.verdict)
    condemned = condemned + 1
  else
    return false
  end
  return true
end

-- Returns how many of them it has been through, unless that is all.
local function recall_each(ids, done)
  for i = done + 1, #ids do
    if full() then return whole(i - 1) end
    local ticket = line.read_ticket(ids[i])
    if ticket and line.WAITING[ticket.state] then recall(ticket) end
  end
end

if request.tickets then
  local cursor = recall_each(request.tickets, tonumber(request.cursor) or 0) or ''
  return { cursor, condemned, rows }
end

-- First those that are already on their way, since they are the oldest.
if not request.cursor then
  if request.verdict then
    local purges = prefix .. 'purges:' .. request.policy
    call('ZREMRANGEBYSCORE', purges, '-inf', whole(now - line.DAY * core.SECOND))
    call('ZADD', purges, whole(request.before), cjson.encode({ request.key, request.verdict }))
    require('pins').expire_after(purges, 1000 * line.DAY)
  end
  local cursor = not recall_each(call('ZRANGE', prefix .. 'out', 0, -1), 0) and '0'
  return { cursor, condemned, rows }
end

local scan = call('ZSCAN', prefix .. 'heads:' .. request.policy, request.cursor, 'COUNT', BATCH)
for i = 1, #scan[2], 2 do
  local lane, from = prefix .. 'lane:' .. scan[2][i], '-inf'
  while true do
    if full() then return { request.cursor, condemned, rows } end
    local id = call('ZRANGEBYSCORE', lane, from, '+inf', 'LIMIT', 0, 1)[1]
    local ticket = line.ticket_in(lane, id)
    if not id or (ticket and not matches(ticket)) then break end
    if ticket and not recall(ticket) then
      if ticket.since <= request.before then break end
      -- The rest of its priority are newer still, but a lower priority may have older ones.
      from = whole((math.floor(ticket.order / line.RANK) + 1) * line.RANK)
    end
  end
end
if scan[1] ~= '0' then return { scan[1], condemned, rows } end
-- Last, those that were given a turn in the meantime.
return { recall_each(call('ZRANGE', prefix .. 'out', 0, -1), 0) and request.cursor or '', condemned, rows }
