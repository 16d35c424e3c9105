-- Reads the line for `find`, `list` and `purge`, in short steps. ARGV: time, an action, its JSON.
require('draining')
local core = require('core')
local line = require('line')
local prefix, call, whole = core.prefix, core.call, core.whole

local LOOKS, BYTES = 200, 2 ^ 20 -- lanes and messages in one call
local actions = {}

-- Returns the tickets that a task may have, and 1 if there can be no others.
function actions.locate(request)
  local index = require('index')
  return { index.lookup(request.digest), index.is_whole() and 1 or 0 }
end

local function has_key(lane, policy, key)
  local id = call('ZRANGE', prefix .. 'lane:' .. lane, 0, 0)[1]
  local packed = id and call('HGET', prefix .. 'tickets', id)
  return packed and packed:find(key:match('[^=]*$'), 1, true) and line.belongs(line.read_ticket(id), policy, key)
end

-- Walks a policy's lanes, or one key's, until it has about `most`. Returns the next cursor, and the lanes.
function actions.lanes(request)
  local names = require('names').names_of(request.policy).all
  if request.key ~= '' and request.cursor == '0' and next(names) and not next(names, (next(names))) then
    local known = require('index').lanes_of(request.policy, request.key)
    if known then return { '0', known } end
  end
  local cursor, found, looks = request.cursor, {}, 0
  repeat
    local scan = call('ZSCAN', prefix .. 'heads:' .. request.policy, cursor, 'COUNT', math.min(request.most, 100))
    cursor, looks = scan[1], looks + 1 + #scan[2] / 2
    for i = 1, #scan[2], 2 do
      if request.key == '' or has_key(scan[2][i], request.policy, request.key) then found[#found + 1] = scan[2][i] end
    end
  until cursor == '0' or #found >= request.most or looks >= LOOKS
  return { cursor, table.concat(found, ' ') }
end

-- Merges lanes in the order of their tickets. Each is {lane, the scores to pass over, the last ticket read, if any}.
-- Returns "order lane ticket" for each of the next `count`.
function actions.merge(request)
  local heads, rows = {}, {}
  local function advance(head)
    local found = call('ZRANGE', head.key, head.rank, head.rank, 'WITHSCORES')
    head.id, head.order, head.rank = found[1], tonumber(found[2]) or math.huge, head.rank + 1
  end
  for i, row in ipairs(request.lanes) do
    local key = prefix .. 'lane:' .. row[1]
    local last = row[3] and call('ZRANK', key, row[3])
    heads[i] = { lane = row[1], key = key, rank = last and last + 1 or call('ZCOUNT', key, '-inf', row[2]) }
    advance(heads[i])
  end
  while #rows < request.count do
    local best = heads[1]
    for _, head in ipairs(heads) do
      if head.order < best.order then best = head end
    end
    if not (best and best.id) then break end
    rows[#rows + 1] = whole(best.order) .. ' ' .. best.lane .. ' ' .. best.id
    advance(best)
  end
  return table.concat(rows, '\n')
end

local function describe(ticket, policy)
  local policies, label = {}, nil
  line.each_policy(ticket, function(name, key, i)
    policies[#policies + 1] = name
    if key ~= '' and (policy or name) == name then label = label or ticket.labels and ticket.labels[i] end
  end)
  local kept = ticket.about or call('HEXISTS', prefix .. 'running', ticket.dest) == 1 -- callers report no tasks
  return cjson.encode({
    ticket.id, ticket.state, core.now - ticket.since, ticket.parked and 'parked' or kept and 'kept' or 'caller',
    label or '', policies, ticket.about or false,
  })
end

-- Returns how many of `ids` it has read, then a `Row` for each that is of the policy and the key, if those are given.
-- A parked message follows on the next line: all of it for `bodies`, and otherwise its head.
function actions.tickets(request)
  local rows, bytes = { 0 }, 0
  for i, id in ipairs(request.ids) do
    local ticket = line.read_ticket(id)
    if ticket and (not request.policy or line.belongs(ticket, request.policy, request.key)) then
      local message = ticket.parked and call('HGET', prefix .. 'messages', id) or ''
      bytes = bytes + #message
      if not request.bodies then message = message:sub(1, message:find('\n', 1, true) or 0) end
      rows[#rows + 1] = describe(ticket, request.policy) .. '\n' .. message
    end
    rows[1] = i
    if bytes > BYTES then break end
  end
  return rows
end

return actions[ARGV[2]](cjson.decode(ARGV[3]))
