-- The plan: gives out the turns of the next moments, in order of time. A turn decides order, never permission.
-- Lanes that wait for one key's bucket sleep together in a pen, and a shared bucket blocks a whole group,
-- so the work follows the turns given and not the keys that wait.
local core = require('core')
local buckets = require('buckets')
local decision = require('decision')
local forecast = require('forecast')
local layouts = require('layouts')
local leads = require('leads')
local line = require('line')
local levels = require('levels')
local offers = require('offers')
local oversized = require('oversized')
local shares = require('shares')
local prefix, call, whole, now, version, first = core.prefix, core.call, core.whole, core.now, core.version, core.first
local up_to = core.up_to
local MS = core.MS
local min, max = math.min, math.max

local HORIZON = 220 * MS -- beyond the longest lead that a worker needs
local NEAR = 130 * MS -- the next call to plan comes sooner than this
local STEPS = 50 -- looks in one call, to keep Redis free for others
local FEW_STEPS = 16 -- for a leaky bucket, which loses the starts that a long call holds up at the gate
local FAR = 30 * MS -- a lead from which another call would come too late
-- An entry waits at most this long after its arrival for one of another layout that may have a different key.
-- The limits of a stopped worker's definition are dropped by then.
local UNKNOWN_KEY_TIMEOUT = 2 * core.VOUCH + 4 * core.SECOND
local MAX_PREDECESSOR_LOOKUPS = 8
local LEVEL = 2 ^ 40 -- among rivals, more than any stamp

-- Moves pens whose time has come to `ready`; returns whether there are more.
local function wake_pens(group, t, seen_version)
  local asleep, stirred = prefix .. 'asleep:' .. group, prefix .. 'stirred:' .. group
  local pens = call('ZRANGE', stirred, 0, 3)
  if #pens == 0 and seen_version ~= version then
    call('HSET', prefix .. 'groups', group .. ':version', version)
    if call('EXISTS', asleep) == 1 then call('RENAME', asleep, stirred) end
    pens = call('ZRANGE', stirred, 0, 3)
  end
  if #pens > 0 then call('ZREM', stirred, unpack(pens)) end
  for _, pen in ipairs(up_to(asleep, whole(t), 4)) do pens[#pens + 1] = pen end
  for _, pen in ipairs(pens) do
    call('ZREM', asleep, pen)
    if call('EXISTS', line.pen_key(group, pen)) == 1 then shares.make_ready(group, pen) end
  end
  return #pens > 0
end

-- The keyed (or the shared) thing that blocks a ticket longest at t, and until when.
local function blocker_of(group, policies, keyed, t)
  local at, blocker = t, nil
  for _, policy in ipairs(policies) do
    for _, key in ipairs(policy.held > now and (keyed and policy.keys or { '' }) or {}) do
      local ends = require('holds').held_until(policy, key)
      if ends > at then
        at, blocker = ends, { id = policy.name .. ':@hold:' .. key, policy = policy.name, limit = '@hold' }
      end
    end
    for _, charge in ipairs(policy.charges) do
      if charge.keyed == keyed and charge.cost > 0 then
        local fits = forecast.forecast_earliest(charge.bucket, t, charge.need or charge.cost)
        local rival, wakes, due = forecast.first_rival(charge, group)
        if rival and rival ~= group then
          fits = max(fits, t + 1, wakes + 1, due + 1)
        elseif wakes and keyed then
          fits = max(fits, wakes)
        end
        if fits > at then at, blocker = fits, charge end
      end
    end
  end
  return blocker, at
end

local function wait_for(group, blocker)
  call('ZADD', prefix .. 'rivals:' .. blocker.id, 'NX', whole(levels.level_of(group) * LEVEL + core.stamp()), group)
  -- Slots that only the forecast has filled are not what binds.
  if blocker.policy and not (blocker.bucket and blocker.bucket.has_free_slot) then
    call('HSET', prefix .. 'policy:' .. blocker.policy, 'binds', blocker.limit)
  end
end

local function put_to_sleep(ticket, pen, blocker, at)
  local group, lane = ticket.group, line.read_lane(ticket.lane)
  if pen ~= blocker.id then
    lane.pen = pen
    line.leave_pen(ticket, lane)
    local key = line.pen_key(group, blocker.id)
    call('ZADD', key, blocker.score or shares.place_in_pen(key, ticket, blocker, lane.resume), ticket.lane)
    lane.pen, lane.resume = blocker.id, nil
    line.write_lane(ticket.lane, lane)
  end
  if first(line.pen_key(group, blocker.id)) == ticket.lane then
    -- Only a pen's first lane says when it wakes; the others wait behind it.
    call('ZREM', prefix .. 'ready:' .. group, blocker.id)
    call('ZADD', prefix .. 'asleep:' .. group, whole(at), blocker.id)
    wait_for(group, blocker)
  end
end

-- Spends the turn of `lane` on a ticket, which is its own or a sibling's.
-- A turn that will start late at best is not booked, so that it holds nobody back.
local function give_turn(ticket, policies, pen, lane, lane_tag, t, offer, late)
  local resume = pen:sub(1, 1) ~= '#' and shares.resume_after(ticket, policies, pen, lane_tag) or nil
  if resume then call('ZREM', prefix .. 'rivals:' .. pen, ticket.group) end
  if resume and lane ~= ticket.lane then
    call('ZADD', line.pen_key(ticket.group, pen), resume.tag, lane)
    resume = nil
  end
  line.detach(ticket, resume)
  ticket.bookings = {}
  for _, policy in ipairs(late and {} or policies) do
    for _, charge in ipairs(policy.charges) do
      ticket.bookings[#ticket.bookings + 1] = forecast.book(charge, ticket.id, t)
    end
  end
  offers.give(offer, ticket, t, late)
end

-- Where a group has one queue, a full pool can block it whole. That keeps its keys' order, and moves no lane.
local function blocks_group(ticket)
  local dests = prefix .. 'dests:' .. ticket.group
  if not ticket.parked or call('SADD', dests, ticket.dest) == 1 then return false end
  return call('SCARD', dests) == 1 and offers.is_served(ticket.dest)
end

-- The policies that a ticket waits for: none if its cost can never fit, so that the gate fails it at once.
local function policies_of(ticket)
  local policies = {}
  for _, policy in ipairs(buckets.read_demand(ticket.entries, forecast.open_forecast)) do
    if not policy.shadow and not (policy.orphan and ticket.parked) then
      if policy.reserve then levels.keep_reserve(policy, ticket.entries, ticket.lane) end
      for _, charge in ipairs(policy.charges) do
        if decision.can_never_fit(policy, charge) then return {} end
      end
      policies[#policies + 1] = policy
    end
  end
  return policies
end

-- A late start wastes a rate. A slot is best filled as soon as it can be: if a kept task waited for its keeper's lead,
-- the keeper with the shortest would get every slot.
local function must_be_punctual(ticket, policies)
  local has_rate = false
  for _, policy in ipairs(policies) do
    for _, charge in ipairs(policy.charges) do
      if not (charge.bucket.algorithm or ticket.parked) then return false end
      has_rate = has_rate or charge.bucket.algorithm
    end
  end
  return has_rate
end

-- Whether a ticket that must wait until t is then still its group's next, and may go.
local function goes_at(group, policies, t)
  local wakes = select(2, first(prefix .. 'asleep:' .. group))
  if wakes and wakes <= t then return false end
  return not (blocker_of(group, policies, true, t) or blocker_of(group, policies, false, t))
end

-- An earlier ticket with the same keys that can start at t instead, with its policies and its offer.
local function elder_of(ticket, t)
  local id = line.may_have_siblings(ticket) and require('siblings').elder_of(ticket)
  local elder = id and line.read_ticket(id)
  if not elder or line.is_revoked(elder) then return nil end
  local policies = policies_of(elder)
  if blocker_of(elder.group, policies, true, t) or blocker_of(elder.group, policies, false, t) then return nil end
  local offer, late = offers.find(elder, t, must_be_punctual(elder, policies))
  if offer and not late then return elder, policies, offer end
end

-- What stops `entry` from starting at t, apart from the limits that its whole group shares, and until when.
local function find_own_blocker(entry, policies, t)
  local blocker, at = oversized.find_blocker(policies, t)
  if blocker then return blocker, at end
  return blocker_of(entry.group, policies, true, t)
end

-- The entry to consider at t in place of `entry`: its earliest predecessor under another definition of its policies,
-- if there is one. Returns that entry and its policies; or, if `entry` must sleep, nil, nil and when to wake it.
local function resolve_predecessor(entry, policies, t)
  local timeout_at, ignored_ids = entry.since + UNKNOWN_KEY_TIMEOUT, {}
  for _ = 1, MAX_PREDECESSOR_LOOKUPS do
    local id, is_same_key = layouts.find_predecessor(entry, line.read_lane, ignored_ids)
    local predecessor = id and line.read_ticket(id)
    if not predecessor then break end
    if line.is_revoked(predecessor) then
      line.condemn(predecessor, 'revoked')
      return nil, nil, t
    end
    local its_policies = policies_of(predecessor)
    local blocker, at = find_own_blocker(predecessor, its_policies, t)
    if not (blocker or predecessor.parked or offers.find(predecessor, t)) then blocker, at = {}, t + NEAR end
    -- A limit may yet be dropped with its definition, but a pause outlasts the deploy.
    local is_lasting = blocker and (t >= timeout_at or not blocker.bucket and at > timeout_at)
    if is_lasting and not is_same_key or predecessor.parked and not offers.is_served(predecessor.dest) then
      ignored_ids[id] = true
    elseif blocker then
      return nil, nil, min(at, is_same_key and t + UNKNOWN_KEY_TIMEOUT or timeout_at)
    else
      entry, policies = predecessor, its_policies
    end
  end
  return entry, policies
end

-- Looks at the group's next ticket; no other group is due before `alone`. Returns when to look again; the shared
-- thing that blocks it, if any; and whether that is for a later call.
local function examine(group, t, alone, seen_version)
  local woke = wake_pens(group, t, seen_version)
  local pen, pen_tag = first(prefix .. 'ready:' .. group)
  if not pen then return woke and t or select(2, first(prefix .. 'asleep:' .. group)) end
  local lane, lane_tag = first(line.pen_key(group, pen))
  local id = lane and first(prefix .. 'lane:' .. lane)
  local ticket = id and line.ticket_in(prefix .. 'lane:' .. lane, id)
  if not ticket then -- only after eviction
    if not lane then call('ZREM', prefix .. 'ready:' .. group, pen) end
    if lane and not id then call('ZREM', line.pen_key(group, pen), lane) end
    return t
  end
  if line.is_revoked(ticket) then
    line.condemn(ticket, 'revoked')
    return t
  end
  local policies = policies_of(ticket)
  local blocker, at = oversized.find_blocker(policies, t)
  if blocker and oversized.separate_entry(ticket) then return t end
  if not blocker and oversized.is_oversized_set(pen) then
    line.take_back(ticket) -- it fits again, so its subqueue returns to its flow
    return t
  end
  if not blocker then blocker, at = blocker_of(group, policies, true, t) end
  local head = ticket
  if not blocker then
    ticket, policies, at = resolve_predecessor(head, policies, t)
    if not ticket then blocker = { id = '@order:' .. lane } end
  end
  if not blocker then
    blocker, at = blocker_of(group, policies, false, t)
    if blocker and blocker.bucket and not blocker.bucket.has_free_slot then shares.note_wait(group, blocker, at - t) end
    if blocker and (woke or at >= alone or not goes_at(group, policies, at)) then return at, blocker end
    local offer, late, soonest = offers.find(ticket, at, must_be_punctual(ticket, policies))
    if offer then
      local elder, its_policies, its_offer = elder_of(ticket, at)
      if elder then ticket, policies, offer, late = elder, its_policies, its_offer, false end
      shares.charge_turn(ticket, policies, pen, pen_tag)
      give_turn(ticket, policies, pen, lane, lane_tag, at, offer, late)
      return at
    end
    if blocker then return at, blocker end
    -- A place may yet come free in time, and passing the ticket over would cost it its order.
    if not soonest and t > now + NEAR + leads.longest() then return t, nil, true end
    blocker, at = { id = '@' .. ticket.dest }, soonest or t + 2 * forecast.RECHECK
    if pen ~= blocker.id and blocks_group(ticket) then return at, blocker end
  end
  put_to_sleep(head, pen, blocker, at)
  return t
end

-- The group to look at next, the time to look at, and when the second is due.
local function next_group()
  local found = call('ZRANGE', prefix .. 'due', 0, 15, 'WITHSCORES')
  local group, t = found[1], max(now, tonumber(found[2]) or 0)
  for i = 3, #found, 2 do
    if tonumber(found[i + 1]) <= t and shares.precedes(found[i], group) then group = found[i] end
  end
  return group, t, tonumber(found[4]) or core.FOREVER
end

-- Returns whether there is more to plan right away.
local function plan()
  local lead = leads.longest()
  local horizon = now + HORIZON + lead
  for step = 1, STEPS do
    local group, t, second = next_group()
    if not group or t > horizon then return false end
    if step > FEW_STEPS and lead < FAR and forecast.has_leaky() then break end
    local known = call('HMGET', prefix .. 'groups', group .. ':version', group .. ':blocker')
    local again, blocker, later = examine(group, t, min(second, horizon), known[1])
    if later then return false end
    if known[2] and known[2] ~= (blocker and blocker.id) then
      call('ZREM', prefix .. 'rivals:' .. known[2], group)
      call('HDEL', prefix .. 'groups', group .. ':blocker')
    end
    if blocker then
      wait_for(group, blocker)
      call('HSET', prefix .. 'groups', group .. ':blocker', blocker.id)
    end
    if again then
      call('ZADD', prefix .. 'due', whole(min(again, horizon + HORIZON)), group)
    else
      call('ZREM', prefix .. 'due', group)
      call('HDEL', prefix .. 'groups', group .. ':version')
      call('DEL', prefix .. 'dests:' .. group)
      shares.close(group)
    end
  end
  return true
end

return { plan = plan }
