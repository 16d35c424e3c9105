-- Recent arrivals in the wait queue, from which `find` predicts the tasks that will yet pass an entry.
-- The hash arrivals:POLICY has a record for up to MAX_FLOWS flows, and one for the new flows of each scheduling group.
-- A record is a MessagePack map:
--   samples  a flat list of (second, tasks, new flows), for the latest seconds that had an arrival
--   since    the second of its first arrival
--   costs    the mean cost under each POLICY:LIMIT, of its latest `count` tasks
--   entry    the fields of its latest entry that decide when such a task starts
local core = require('core')
local prefix, call = core.prefix, core.call

local MAX_FLOWS, MAX_SAMPLES, MAX_COUNT = 48, 20, 200
local MIN_SAMPLES = 3 -- fewer give no rate
local TTL_SECONDS = 3600
local second = math.floor(core.now / core.SECOND)

local tables = {}

-- A flow is active until it has been idle for much longer than is usual for it.
local function is_active(record)
  local samples = record.samples
  local last = samples[#samples - 2]
  return second - last <= 1 + 3 * math.max(1, (last - samples[1]) / math.max(1, #samples / 3 - 1))
end

-- Evicts at most one record in each script call, so that a flood of distinct keys costs little.
local function open_table(policy)
  if not tables[policy] then
    local key = prefix .. 'arrivals:' .. policy
    local free_count = MAX_FLOWS - call('HLEN', key)
    local victim = free_count <= 0 and call('HRANDFIELD', key, 1, 'WITHVALUES')
    local record = victim and cmsgpack.unpack(victim[2])
    if record and not is_active(record) then free_count = call('HDEL', key, victim[1]) end
    tables[policy] = { key = key, free_count = free_count, records = {} }
  end
  return tables[policy]
end

local function read_record(flows, field)
  if flows.records[field] == nil then
    local packed = call('HGET', flows.key, field)
    flows.records[field] = packed and cmsgpack.unpack(packed)
  end
  return flows.records[field]
end

local function add_arrival(flows, field, ticket, new_flow_count)
  local record = read_record(flows, field) or { samples = {}, since = second, costs = {}, count = 0 }
  local samples = record.samples
  if #samples >= 3 * MIN_SAMPLES and not is_active(record) then samples, record.since = {}, second end
  if samples[#samples - 2] ~= second then
    samples = { unpack(samples, #samples < 3 * MAX_SAMPLES and 1 or 4) }
    samples[#samples + 1], samples[#samples + 2], samples[#samples + 3] = second, 0, 0
  end
  samples[#samples - 1], samples[#samples] = samples[#samples - 1] + 1, samples[#samples] + new_flow_count
  record.samples, record.count = samples, math.min(MAX_COUNT, record.count + 1)
  for _, entry in ipairs(ticket.entries) do
    for _, charge in ipairs(entry[3]) do
      local name, cost = entry[1] .. ':' .. charge[1], charge[3] or 0
      local mean = record.costs[name] or cost
      record.costs[name] = mean + (cost - mean) / record.count
    end
  end
  record.entry = {
    demand = ticket.demand, lane = ticket.lane, home = ticket.home, group = ticket.group, dest = ticket.dest,
    parked = ticket.parked, weight = ticket.weight,
  }
  flows.records[field] = record
  call('HSET', flows.key, field, cmsgpack.pack(record))
  flows.has_ttl = flows.has_ttl or call('EXPIRE', flows.key, TTL_SECONDS)
end

-- Call it before the entry joins its subqueue.
local function record_arrival(ticket)
  local field = ticket.group .. '#' .. ticket.home
  for _, entry in ipairs(ticket.entries) do
    if not entry[4] then
      local flows = open_table(entry[1])
      local record = read_record(flows, field)
      local is_new = not record and call('EXISTS', prefix .. 'lane:' .. ticket.lane) == 0
      if is_new or (record and record.since == second) then
        add_arrival(flows, '*' .. ticket.group, ticket, is_new and 1 or 0)
      end
      if record or flows.free_count > 0 then
        flows.free_count = flows.free_count - (record and 0 or 1)
        add_arrival(flows, field, ticket, 0)
      end
    end
  end
end

-- Returns the records that are active and have enough samples for a rate.
local function read_active(policy)
  local fields, records = call('HGETALL', prefix .. 'arrivals:' .. policy), {}
  for i = 1, #fields, 2 do
    local record = cmsgpack.unpack(fields[i + 1])
    record.id = fields[i]
    if #record.samples >= 3 * MIN_SAMPLES and is_active(record) then records[#records + 1] = record end
  end
  return records
end

return { record_arrival = record_arrival, read_active = read_active }
