-- Fair shares within a level, by start-time fair queueing. A key's *tag* is the cost that it has had, over its
-- weight, and the pen with the lowest tag goes next. The *clock* is the latest tag served; no key may start from
-- before it, so an idle key saves nothing up.
--
-- Cost is that of the limit that binds the group. Groups that one bucket binds share a clock and their keys' tags.
-- A group's record is {policy, limit, id (the bucket's, if it has no key), lead, step (the latest cost), served}.
local core = require('core')
local levels = require('levels')
local prefix, call, first = core.prefix, core.call, core.first
local SECOND, UNIT = core.SECOND, core.UNIT
local max, min = math.max, math.min

local RECORDS = prefix .. 'sharing'
local FORGET = 86400 -- seconds; to lose a clock or a tag blurs one round of turns
local LONGEST_LEAD = 2 * SECOND -- another limit binds once it has held the group up for this much longer

local records, clocks, tags = {}, {}, {}

local function record_of(group)
  if not records[group] then
    local packed = call('HGET', RECORDS, group)
    records[group] = packed and cmsgpack.unpack(packed) or { lead = 0, step = UNIT, served = 0 }
  end
  return records[group]
end

local function contest_of(group)
  local id = record_of(group).id
  return id and id .. levels.level_of(group) or '#' .. group
end

local function clock_of(contest)
  clocks[contest] = clocks[contest] or tonumber(call('HGET', RECORDS, contest)) or 0
  return clocks[contest]
end

local function save(group)
  local contest = contest_of(group)
  if call('HSET', RECORDS, group, cmsgpack.pack(records[group]), contest, clock_of(contest)) > 0 then
    call('EXPIRE', RECORDS, FORGET)
  end
end

local function fair_key(entry)
  local names = require('names')
  local fair = names.names_of(entry[1]).fair
  for _, key in ipairs(fair and names.hold_keys(entry) or {}) do
    if key:sub(1, #fair + 1) == fair .. '=' then return key:sub(#fair + 2) end
  end
end

-- Whose share some entries are: their fair_by's, or else all of their keys'. It is '' if they have none.
local function key_of(entries)
  if #entries == 1 and #entries[1][2] <= 1 then return entries[1][2][1] or '' end
  local fair, all = '', ''
  for _, entry in ipairs(entries) do
    if not entry[4] and entry[2][1] then fair, all = fair .. (fair_key(entry) or ''), all .. table.concat(entry[2]) end
  end
  return fair ~= '' and fair or all
end

-- Returns the ticket's share, and its tag.
local function tag_of(ticket, contest)
  local share = key_of(ticket.entries)
  if share == '' then share = ticket.home end
  local id = contest .. share
  tags[id] = tags[id] or tonumber(call('ZSCORE', prefix .. 'shares:' .. contest, share)) or 0
  return share, tags[id]
end

-- The least step that a tag of this size can tell apart.
local function hair(tag) return max(1e-6, tag * 2 ^ -48) end

-- Puts a pen among the ready, unless it is there: a ticket's home a turn's length from the front, and a pen that
-- has slept at the front, where it was. The clock creeps, so that equals keep the order that they came in.
local function make_ready(group, pen, ticket)
  local contest = contest_of(group)
  local clock = clock_of(contest) + hair(clock_of(contest))
  local tag = ticket and max(select(2, tag_of(ticket, contest)), clock + records[group].step / (ticket.weight or 1))
  if call('ZADD', prefix .. 'ready:' .. group, 'NX', tag or clock, pen) == 1 then
    clocks[contest] = clock
    save(group)
  end
end

-- Tags in the old measure would mean nothing in the new, so the clock moves past them: each has one more turn.
local function bind(group, charge)
  local record = record_of(group)
  record.policy, record.limit, record.id = charge.policy, charge.limit, not charge.keyed and charge.id or nil
  local contest = contest_of(group)
  local last = tonumber(call('ZRANGE', prefix .. 'ready:' .. group, -1, -1, 'WITHSCORES')[2]) or 0
  clocks[contest], record.step = max(clock_of(contest), last), charge.cost
end

-- A bucket that has no key holds a group up for a while.
local function note_wait(group, charge, wait)
  local record = record_of(group)
  if record.id == charge.id and record.lead >= LONGEST_LEAD then return end
  record.lead = record.lead + min(wait, SECOND) * (record.id == charge.id and 1 or -1)
  if record.lead < 0 then
    record.lead = -record.lead
    bind(group, charge)
  end
  save(group)
end

-- Until a limit has been seen to bind, the likeliest is one with no key, and then one with costs.
local function binding_charge(group, policies)
  local record, best, best_rank = record_of(group), nil, 0
  for _, policy in ipairs(policies) do
    for _, charge in ipairs(policy.charges) do
      if charge.policy == record.policy and charge.limit == record.limit then return charge end
      local rank = (charge.keyed and 1 or 3) + (charge.bucket.r.costs and 1 or 0)
      if rank > best_rank then best, best_rank = charge, rank end
    end
  end
  if best then bind(group, best) end
  return best
end

local function settled_key(entry, limit)
  return prefix .. 'settled:' .. entry[1] .. ':' .. limit .. ':' .. key_of({ entry })
end

-- `key` holds an integer, as format 1 requires, so the fraction of `amount` has a key of its own.
local function add_settled(key, amount)
  local integer, fraction = math.modf(amount)
  call('INCRBY', key, core.whole(integer))
  call('EXPIRE', key, 600)
  if fraction == 0 then return end
  call('INCRBYFLOAT', key .. ':fraction', fraction)
  call('EXPIRE', key .. ':fraction', 600)
end

-- `demand` has the differences between true costs and estimates. They count at each key's next turns.
local function note_settled(demand)
  for _, entry in ipairs(demand) do
    local waiting = entry[2][1] and tonumber(call('HGET', prefix .. 'policy:' .. entry[1], 'waiting')) or 0
    for _, charge in ipairs(waiting > 0 and entry[3] or {}) do
      add_settled(settled_key(entry, charge[1]), charge[3])
    end
  end
end

local function true_cost(ticket, charge)
  for _, entry in ipairs(ticket.entries) do
    if entry[1] == charge.policy and entry[2][1] then
      local key = settled_key(entry, charge.limit)
      local settled = call('GETDEL', key)
      local cost = charge.cost + (settled and settled + (call('GETDEL', key .. ':fraction') or 0) or 0)
      if cost < 0 then add_settled(key, cost) end
      return max(0, cost)
    end
  end
  return charge.cost
end

-- Counts a turn against its key's share, once however many turns the ticket needs, and moves its pen back.
local function charge_turn(ticket, policies, pen, pen_tag)
  local group = ticket.group
  local charge = binding_charge(group, policies)
  local record, contest = records[group], contest_of(group)
  local key, clock = prefix .. 'shares:' .. contest, max(clock_of(contest), pen_tag)
  local share, tag = tag_of(ticket, contest)
  local cost = ticket.paid and 0 or charge and true_cost(ticket, charge) or UNIT
  local length = max(cost / (ticket.weight or 1), hair(clock))
  tag = max(tag, clock) + length
  ticket.paid, tags[contest .. share], clocks[contest] = true, tag, clock
  record.step, record.served = charge and charge.cost or UNIT, core.stamp()
  call('ZADD', prefix .. 'ready:' .. group, 'XX', pen == '#' .. ticket.home and tag or clock + length, pen)
  if call('ZADD', key, tag, share) == 1 then
    local passed = min(2, call('ZCOUNT', key, '-inf', clock))
    if passed > 0 then call('ZREMRANGEBYRANK', key, 0, passed - 1) end
    call('EXPIRE', key, FORGET)
  end
  save(group)
end

-- Where a lane stands in a pen whose lanes all wait for one thing. `resume` is where its latest turn left it.
local function place_in_pen(key, ticket, blocker, resume)
  local front = select(2, first(key)) or 0
  if resume and resume.pen == blocker.id then return min(resume.tag, front + resume.length) end
  local length = (blocker.cost or record_of(ticket.group).step) / (ticket.weight or 1)
  return front + length + call('ZCARD', key) * hair(front)
end

local function resume_after(ticket, policies, pen, lane_tag)
  local cost = record_of(ticket.group).step
  for _, policy in ipairs(policies) do
    for _, charge in ipairs(policy.charges) do
      if charge.id == pen then cost = charge.cost end
    end
  end
  local length = max(cost / (ticket.weight or 1), hair(lane_tag))
  return { pen = pen, tag = lane_tag + length, length = length }
end

-- Of two groups that could both go, whether `a` goes first.
local function precedes(a, b)
  local ahead = levels.level_of(b) - levels.level_of(a)
  if ahead ~= 0 then return ahead > 0 end
  if contest_of(a) == contest_of(b) then
    local _, tag = first(prefix .. 'ready:' .. a)
    local _, other = first(prefix .. 'ready:' .. b)
    if tag and other and tag ~= other then return tag < other end
  end
  return records[a].served < records[b].served
end

-- A group has emptied. While others wait for its bucket it keeps its place among them.
local function close(group)
  local id, contest = record_of(group).id, contest_of(group)
  if id and call('EXISTS', prefix .. 'rivals:' .. id) == 1 then return end
  call('UNLINK', prefix .. 'shares:' .. contest)
  call('HDEL', RECORDS, group, contest, '#' .. group)
end

return {
  make_ready = make_ready, note_wait = note_wait, note_settled = note_settled, charge_turn = charge_turn,
  place_in_pen = place_in_pen, resume_after = resume_after, precedes = precedes, close = close,
}
