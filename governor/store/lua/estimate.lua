-- What `status` and `find` need in order to say when tasks will start. ARGV: time, an action, its JSON, whose
-- `ticket` is the one that `find` asks about, or false.
-- Returns JSON, or nothing if that ticket has left its lane. Times are seconds from now.
require('draining')
local core = require('core')
local admission_time = require('admission_time')
local buckets = require('buckets')
local forecast = require('forecast')
local levels = require('levels')
local line = require('line')
local offers = require('offers')
local prefix, call, whole, now, first = core.prefix, core.call, core.whole, core.now, core.first
local SECOND, UNIT = core.SECOND, core.UNIT

local NEIGHBOURS = 50
local request = cjson.decode(ARGV[3])
local own = request.ticket and line.read_ticket(request.ticket)
if request.ticket and not (own and own.state == 'line') then return nil end
local own_pen = own and line.read_lane(own.lane).pen
local at_home = own and own_pen == '#' .. own.home
local actions = {}

local function policies_of(ticket)
  local policies = {}
  for _, policy in ipairs(buckets.read_demand(ticket.entries, forecast.open_forecast)) do
    if not policy.shadow then
      if policy.reserve then levels.keep_reserve(policy, ticket.entries, ticket.lane) end
      policies[#policies + 1] = policy
    end
  end
  return policies
end

-- Returns when the ticket's holds end, and the policy that has the last.
local function held(policies)
  local ends, last = now, nil
  for _, policy in ipairs(policies) do
    local own_end = require('holds').held_until_any(policy)
    if own_end > ends then ends, last = own_end, policy end
  end
  return ends, last
end

local function is_paused(policy, ends)
  for _, key in ipairs({ '', unpack(policy.keys) }) do
    if tonumber(call('ZSCORE', prefix .. 'holds:' .. policy.name, 'pause:' .. key)) == ends then return true end
  end
  return false
end

-- The sorted set in which the ticket's lane awaits its turn, and a lane's member of that.
local function standing(lane, pen)
  if at_home then return prefix .. 'ready:' .. own.group, pen end
  return line.pen_key(own.group, own_pen), lane
end

-- Whether the scheduler last found no worker with a free pool slot for a lane.
local function lacks_workers(group, pen)
  return (pen or ''):sub(1, 1) == '@' or (call('HGET', prefix .. 'groups', group .. ':blocker') or ''):sub(1, 1) == '@'
end

function actions.place()
  local policies, costs = policies_of(own), {}
  local ends, holder = held(policies)
  for _, policy in ipairs(policies) do
    for _, charge in ipairs(policy.charges) do costs[charge.id] = charge.cost end
  end
  local near = { own.lane }
  for _, pen in ipairs({ '#' .. own.home, not at_home and own_pen or nil }) do
    for _, lane in ipairs(call('ZRANGE', line.pen_key(own.group, pen), 0, NEIGHBOURS)) do near[#near + 1] = lane end
  end
  local shares, measure = call('HGET', prefix .. 'sharing', own.group), nil
  shares = shares and cmsgpack.unpack(shares) or {}
  if not at_home and call('ZCARD', line.pen_key(own.group, own_pen)) > 1 then measure = own_pen:match('^([^@].*):') end
  return {
    near = near, rank = call('ZRANK', standing(own.lane, own_pen)) or 0,
    measure = measure or shares.policy and shares.policy .. ':' .. shares.limit or '',
    hold = holder and { is_paused(holder, ends) and 'pause' or 'retry_after', holder.name } or false,
    running = cjson.decode(call('HGET', prefix .. 'running', own.dest) or '{}'),
    crowded = lacks_workers(own.group, own_pen), costs = costs,
  }
end

local function supply_of(charge)
  local b, turns = charge.bucket, 0
  for _, turn in ipairs(b.pending) do turns = turns + turn[2] end
  local rate = b.algorithm and (b.learned or b.r.n) * SECOND / b.r.period or 0
  local left, reserve = buckets.left(b), charge.need and charge.need - charge.cost or 0
  local is_paced = b.r.kind == 'leaky' or b.learned ~= nil
  return { charge.policy, charge.limit, charge.keyed, rate, b.r.n, left, turns, #b.pending, left - reserve, is_paced }
end

-- Returns when the last of a ticket's rates admits it, and that bucket's id.
local function find_blocker(policies)
  local latest, blocker = now, ''
  for _, policy in ipairs(policies) do
    for _, charge in ipairs(policy.charges) do
      local b, need = charge.bucket, charge.need or charge.cost
      if b.algorithm then
        local time = need > b.r.capacity and core.FOREVER or buckets.earliest(b, now, need)
        if time > latest then latest, blocker = time, charge.id end
      end
    end
  end
  return latest, blocker
end

-- Returns a `Lane` for one task with `mean_costs` that has no queue position, and adds its buckets to `supplies`.
local function describe_task(ticket, mean_costs, supplies)
  local policies, costs, names = policies_of(ticket), {}, {}
  for i, policy in ipairs(policies) do
    names[i] = policy.name
    for _, charge in ipairs(policy.charges) do
      supplies[charge.id] = supplies[charge.id] or supply_of(charge)
      costs[charge.id] = charge.bucket.algorithm and (mean_costs[policy.name .. ':' .. charge.limit] or 0) or UNIT
    end
  end
  local hold_end, holder = held(policies)
  local admitted_at, blocker = find_blocker(policies)
  return {
    id = ticket.lane, home = ticket.group .. '#' .. ticket.home, policies = names, level = levels.level_of(ticket.lane),
    size = 1, earlier = 0, weight = ticket.weight or 1, mates = 1, lead = 0, held = (hold_end - now) / SECOND,
    served = not ticket.parked or offers.is_served(ticket.dest), keeper = ticket.parked and '' or ticket.dest,
    costs = costs, demand = ticket.demand, holder = holder and holder.name or '',
    delay = (admitted_at - now) / SECOND, blocker = blocker,
  }
end

local function describe_lane(ticket, supplies)
  local key, lane, home = prefix .. 'lane:' .. ticket.lane, line.read_lane(ticket.lane), '#' .. ticket.home
  local size, mean_costs = call('ZCARD', key), {}
  for name, sum in pairs(lane.sums) do mean_costs[name] = sum / size end
  local row = describe_task(ticket, mean_costs, supplies)
  row.size, row.waited = size, (now - ticket.since) / SECOND
  if own then
    local tag = ticket.group == own.group and call('ZSCORE', standing(ticket.lane, lane.pen))
    local own_tag = call('ZSCORE', standing(own.lane, own_pen))
    row.earlier = ticket.lane == own.lane and call('ZRANK', key, own.id)
      or call('ZCOUNT', key, '-inf', whole(own.order))
    row.mates = lane.pen == home and call('ZCARD', line.pen_key(ticket.group, home)) or 1
    row.lead = tag and own_tag and own_tag - tag or false
  else
    row.lacks_workers, row.key_counts = lacks_workers(ticket.group, lane.pen), {}
    line.each_policy(ticket, function(name, keys)
      row.key_counts[name] = { keys, tonumber(call('ZSCORE', prefix .. 'waiting:' .. name, keys)) or 0 }
    end)
  end
  return row
end

-- Returns a `Lane` for each of `lanes` and for that of each of `tickets`, and a `Supply` for each of their buckets.
function actions.lanes()
  local rows, supplies, seen, ids = {}, {}, {}, request.tickets or {}
  for _, lane in ipairs(request.lanes or {}) do ids[#ids + 1] = first(prefix .. 'lane:' .. lane) end
  for _, id in ipairs(ids) do
    local ticket = line.read_ticket(id)
    if ticket and ticket.state == 'line' and not seen[ticket.lane] then
      rows[#rows + 1], seen[ticket.lane] = describe_lane(ticket, supplies), true
    end
  end
  return { rows, supplies }
end

function actions.sample() return { require('sampling').choose_lanes(request.policy) } end

-- Returns the same for each flow of `policy` that is receiving tasks; and its record's id, samples and age.
function actions.arrivals()
  local rows, supplies, histories, second = {}, {}, {}, math.floor(now / SECOND)
  for i, record in ipairs(require('arrival_history').read_active(request.policy)) do
    record.entry.entries = cjson.decode(record.entry.demand)
    for j = 1, #record.samples, 3 do record.samples[j] = second - record.samples[j] end
    rows[i] = describe_task(record.entry, record.costs, supplies)
    histories[i] = { record.id, record.samples, now / SECOND - record.since }
  end
  return { rows, supplies, histories }
end

-- Each of `queries` is a demand, its lane, and the fields of a `Query`. Returns a `Projection` for each, or false.
function actions.times()
  local projections = {}
  for i, query in ipairs(request.queries) do
    local demand, lane, bucket_id, start_seconds, cost_ahead, cost, mean_cost = unpack(query)
    projections[i] = { start_seconds, 0 } -- for a limit that a deploy has just removed
    for _, policy in ipairs(policies_of({ entries = cjson.decode(demand), lane = lane })) do
      for _, charge in ipairs(policy.charges) do
        if charge.id == bucket_id and charge.bucket.algorithm then
          local start_time = now + math.ceil(start_seconds * SECOND)
          local time, last_window_cost = admission_time.project(charge, start_time, cost_ahead, cost, mean_cost)
          projections[i] = time and { (time - now) / SECOND, last_window_cost or 0 } or false
        end
      end
    end
  end
  return projections
end

return cjson.encode(actions[ARGV[2]]())
