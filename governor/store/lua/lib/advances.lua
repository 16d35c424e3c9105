-- Advances. While its limits have plenty of room, a busy worker is promised a number of starts for the next moments,
-- and later says how many it used. They are charged then, which is no earlier than they began. Until then every
-- decision leaves room for all of them, so the limit holds whenever they start.
local core = require('core')
local buckets = require('buckets')
local prefix, call, now = core.prefix, core.call, core.now
local MS, SECOND, UNIT, FOREVER = core.MS, core.SECOND, core.UNIT, core.FOREVER
local floor, max, min = math.floor, math.max, math.min

local OPEN, PROMISED = prefix .. 'advances', prefix .. 'promised'
local PART, FEWEST = 8, 16 -- an advance is at most an eighth of the room left, and a smaller one is not worth a call
local RETURNED = 20 * MS -- how soon to look again for room that is promised
local LAPSE = 6 * SECOND -- one that is not accounted for by then counts as all used
local REMEMBERED = 60 -- seconds in which a start can be handed back

-- Has a bucket leave room for what is promised.
local function apply(b)
  local promised, inner = tonumber(call('HGET', PROMISED, b.id)), b.algorithm
  if not promised then return end
  b.algorithm = setmetatable({
    left = function(r, s, t) return inner.left(r, s, t) - promised end,
    earliest = function(r, s, t, cost)
      local at = inner.earliest(r, s, t, cost)
      return inner.left(r, s, at) >= promised + cost and at or at + RETURNED
    end,
  }, { __index = inner })
end

local function promise(demand, count)
  for _, entry in ipairs(demand) do
    local key = prefix .. 'policy:' .. entry[1]
    for _, wanted in ipairs(entry[3]) do
      local id = entry[1] .. ':' .. wanted[1] .. ':' .. wanted[2]
      if call('HINCRBY', PROMISED, id, count * UNIT) <= 0 then call('HDEL', PROMISED, id) end
    end
    if call('HINCRBY', key, 'advanced', count) <= 0 then call('HDEL', key, 'advanced') end
  end
end

-- `demand_text` is the client's own record of the demand, for an advance that Redis has lost in a rollback.
local function close(id, used, demand_text)
  local packed = call('HGET', OPEN, id)
  if not packed and (not demand_text or call('EXISTS', prefix .. 'receipt:' .. id) == 1) then return end
  local advance = packed and cmsgpack.unpack(packed) or { demand = demand_text, count = used }
  local demand = cjson.decode(advance.demand)
  if call('HDEL', OPEN, id) == 1 then promise(demand, -advance.count) end
  used = max(0, min(used or advance.count, advance.count) - (advance.unused or 0))
  if used == 0 then return end
  require('charges').correct(demand, now, used)
  for _, policy in ipairs(buckets.read_demand(demand, function() end)) do
    require('decision').count_admissions(policy, used)
  end
  core.set_expiring(prefix .. 'receipt:' .. id, core.whole(now), 1000 * REMEMBERED)
end

-- One start that a worker took from an advance was not used after all.
local function hand_back(id, text)
  local packed = call('HGET', OPEN, id)
  if packed then
    local advance = cmsgpack.unpack(packed)
    advance.unused = (advance.unused or 0) + 1
    return call('HSET', OPEN, id, cmsgpack.pack(advance))
  end
  local charged = tonumber(call('GET', prefix .. 'receipt:' .. id))
  if charged then require('charges').refund_admission(cjson.decode(text), charged) end
end

-- How many starts a policy can promise. It promises none while anything is out of the ordinary.
local function spare(policy, demand)
  if policy.undeclared or policy.shadow or policy.plans or policy.heard or policy.held > now then return 0 end
  if require('names').has_old_process(policy.name) then return 0 end
  if policy.reserve then require('levels').keep_reserve(policy, demand, '') end
  local count = FOREVER
  for _, charge in ipairs(policy.charges) do
    local b = charge.bucket
    if not b.algorithm or b.r.costs or charge.cost ~= UNIT or (b.r.kind == 'leaky' and b.r.option > 0) then return 0 end
    count = min(count, floor((buckets.left(b) - (charge.need or 0)) / UNIT / PART))
  end
  return count
end

-- Returns how many starts are promised.
local function open(id, holder, text, lane, wanted)
  local demand = cjson.decode(text)
  local policies = buckets.read_demand(demand, buckets.open_bucket)
  local count = require('decision').contended(policies, lane) and 0 or max(wanted, FEWEST)
  for _, policy in ipairs(policies) do count = min(count, spare(policy, demand)) end
  local advance = { demand = text, count = count, holder = holder, lapses = now + LAPSE }
  if count < FEWEST or call('HSETNX', OPEN, id, cmsgpack.pack(advance)) == 0 then return 0 end
  promise(demand, count)
  return count
end

local function close_lapsed()
  local found = call('HGETALL', OPEN)
  for i = 1, #found, 2 do
    if cmsgpack.unpack(found[i + 1]).lapses < now then close(found[i]) end
  end
end

return { apply = apply, open = open, close = close, hand_back = hand_back, close_lapsed = close_lapsed }
