-- Tells Redis a process's policies. Old and new workers share one budget, under the rules of every live definition.
-- The rest (`spec`, and the bounds on waiting) is that of the latest process to start, while any vouches for it.
-- ARGV: time, JSON {role, first, settled, patient, eviction, calendars, policies}.
-- Returns now, {born, lost, waiting} for each policy, 1 if a sweep has nobody to drive it, and when an evicted key
-- was last noticed.
require('draining')
local core = require('core')
local change = require('change')
local definitions = require('definitions')
local prefix, call, whole, now, up_to, stir = core.prefix, core.call, core.whole, core.now, core.up_to, core.stir
local VOUCH = core.VOUCH

local request, answers = cjson.decode(ARGV[2]), {}

local function drop_other_limits(key, limits)
  for _, name in ipairs(cjson.decode(call('HGET', key, 'names'))) do
    if not limits[name] then call('HDEL', key, 'limit:' .. name, 'live:' .. name, 'forgot:' .. name .. ':') end
  end
  call('HDEL', key, 'contested')
  stir()
end

-- `names` lists the limits that have rules: those in force, and those that only older workers still ask for.
local function add_limits(key, limits)
  local names = {}
  for name, rule in pairs(limits) do
    call('HSETNX', key, 'limit:' .. name, rule)
    names[#names + 1] = name
  end
  for _, name in ipairs(cjson.decode(call('HGET', key, 'names') or '[]')) do
    if not limits[name] and call('HEXISTS', key, 'limit:' .. name) == 1 then names[#names + 1] = name end
  end
  call('HSET', key, 'names', cjson.encode(names), 'contested', whole(now))
end

local function declare(policy)
  local key = prefix .. 'policy:' .. policy.name
  local found = call('HMGET', key, 'born', 'spec', 'vouched', 'worker', 'contested', 'orphan', 'waiting')
  local born, spec = tonumber(found[1]) or now, found[2]
  local function stale(field) return (tonumber(found[field]) or 0) < now - VOUCH end
  if not found[1] then
    call('HSET', key, 'born', whole(born))
    local held = call('ZRANGE', prefix .. 'holds:' .. policy.name, -1, -1, 'WITHSCORES')[2]
    if held then call('HSET', key, 'held', held) end -- the hash was evicted, and its holds were not
    call('SADD', prefix .. 'policies', policy.name)
  end
  -- A process that knew the policy under another birth is the witness that Redis lost its state.
  local lost = policy.born and policy.born ~= born
  if lost and call('HSETNX', key, 'reset', whole(born)) == 1 then
    if policy.cautious then require('losses').record_empty(key, born) end
    -- If the policy's hash was evicted, its pauses and overrides went with it.
    if request.eviction == 'all' and core.controls_version ~= '0' then require('eviction').request_restore() end
  end
  if request.role ~= 'reader' then
    definitions.vouch(policy, request.patient)
    if require('names').has_old_process(policy.name) then require('leads').outrun_old() end
  elseif call('HEXISTS', key, 'definitions') == 0 then
    call('HSET', key, 'keynames', cjson.encode(policy.names))
  end
  local newer = request.first and (request.role == 'worker' or stale(4))
  if not spec or (spec ~= policy.spec and request.role ~= 'reader' and (newer or stale(3))) then
    spec = policy.spec
    add_limits(key, policy.limits)
    call('HSET', key, 'spec', spec, 'max_waiting', policy.max_waiting, 'max_wait', policy.max_wait,
      'reserve', policy.reserve, 'adaptive', policy.adaptive)
    stir()
  elseif request.role ~= 'reader' and spec ~= policy.spec then
    add_limits(key, policy.limits)
  elseif request.role ~= 'reader' and found[5] and stale(5) then
    drop_other_limits(key, policy.limits)
  end
  if request.role ~= 'reader' then
    call('HSET', key, 'pinned', request.eviction and 1 or 0, 'fails_open', policy.cautious and 0 or 1)
    if request.eviction then require('eviction').verify_index(key) end
    for limit in pairs(request.role == 'caller' and policy.limits or {}) do
      require('totals').report(policy.name .. ':' .. limit)
    end
    if spec == policy.spec then call('HSET', key, 'vouched', whole(now), request.role, whole(now)) end
    call('ZADD', prefix .. 'vouched', whole(now), policy.name)
    if found[6] then call('HDEL', key, 'orphan') end
  end
  local waiting = tonumber(found[7]) or 0
  if call('EXISTS', prefix .. 'plans:' .. policy.name) == 1 then require('latest').forget(policy.name, waiting) end
  return { born, lost and 1 or 0, waiting }
end

if request.role ~= 'reader' and request.eviction ~= core.eviction then
  if request.eviction then
    call('HSET', prefix .. 'clock', 'eviction', request.eviction)
  else
    call('HDEL', prefix .. 'clock', 'eviction')
  end
end
for number, calendar in pairs(request.calendars or {}) do
  call(request.role == 'reader' and 'HSETNX' or 'HSET', prefix .. 'calendars', number, calendar)
end
for i, policy in ipairs(request.policies) do answers[i] = declare(policy) end

-- A policy that only short-lived callers use has no other process to remember it.
if request.role == 'worker' then require('totals').report_all() end

if request.settled then
  for _, name in ipairs(up_to(prefix .. 'vouched', whole(now - VOUCH), 100)) do
    call('ZREM', prefix .. 'vouched', name)
    call('HSET', prefix .. 'policy:' .. name, 'orphan', 1)
    if call('EXISTS', prefix .. 'heads:' .. name) == 1 then stir() end
  end
end
require('pins').expire(500)
local stepped = tonumber(call('HGET', change.SWEEP, 'stepped'))
local evicted_at = tonumber(call('HGET', core.CLOCK, 'evicted_at')) or 0
return { now, answers, stepped and stepped < now - core.SECOND and 1 or 0, evicted_at }
