-- A keeper that has no place for its tasks lends their messages to the queue's other workers.
local core = require('core')
local buckets = require('buckets')
local line = require('line')
local offers = require('offers')
local prefix, call, SECOND = core.prefix, core.call, core.SECOND
local ceil, max, min = math.ceil, math.max, math.min

local AT_ONCE, LANES = 32, 32

-- About a second's worth, so that little of a slow lane lies in Redis. It shares some limits with other `lanes`.
local function share_of(ticket, lanes)
  local share = AT_ONCE
  for _, policy in ipairs(buckets.read_demand(ticket.entries, buckets.open_bucket)) do
    for _, charge in ipairs(policy.charges) do
      local r = charge.bucket.r
      local starts = r.n / max(charge.cost, 1) * (r.period > 0 and SECOND / r.period or 1)
      share = min(share, ceil(starts / (charge.keyed and 1 or lanes)))
    end
  end
  return share
end

-- Returns those of `queues` that have a borrower, and {ticket, owner} for tickets that wait only for their keeper.
local function wanted(keeper, queues, most)
  local open, rows, pen = {}, {}, '@' .. keeper
  local groups = call('ZRANGE', prefix .. 'rivals:' .. pen, 0, LANES)
  for _, queue in ipairs(#groups > 0 and queues or {}) do
    if offers.has_taker(queue) then open[#open + 1] = queue end
  end
  for place, group in ipairs(#open > 0 and groups or {}) do
    local key = line.pen_key(group, pen)
    local lanes = call('ZCARD', key) + call('ZCARD', prefix .. 'ready:' .. group)
    for _, lane in ipairs(call('ZRANGE', key, 0, LANES)) do
      if #rows >= most * place / #groups then break end -- the rest is for the other groups
      -- To the back, in case the keeper cannot lend these.
      call('ZADD', key, call('ZRANGE', key, -1, -1, 'WITHSCORES')[2] + 1, lane)
      local share
      for i, id in ipairs(call('ZRANGE', prefix .. 'lane:' .. lane, 0, AT_ONCE - 1)) do
        local ticket = line.read_ticket(id)
        share = share or ticket and share_of(ticket, lanes)
        if not ticket or i > share then break end
        rows[#rows + 1] = { id, ticket.owner }
      end
    end
  end
  return open, rows
end

-- {ticket, `Fate`} for each of these lent tickets that has left the line.
local function fates(ids)
  local rows = {}
  for _, id in ipairs(ids) do
    if call('HEXISTS', prefix .. 'messages', id) == 0 or call('HEXISTS', prefix .. 'tickets', id) == 0 then
      local how = line.read_gone(id)
      local fate = not how and 'missing' or how == 'rejected' and how or 'done'
      if not how and call('EXISTS', prefix .. 'requeued:' .. id) == 1 then fate = 'requeued' end
      if how ~= 'running' then rows[#rows + 1] = { id, fate } end
    end
  end
  return rows
end

return { wanted = wanted, fates = fates }
