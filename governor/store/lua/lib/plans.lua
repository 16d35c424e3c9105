-- Customers' plans: rates that come with the calls. The rule of such a limit has a count and a period of 0, and a
-- key fills those in from the call that was sent last. Its state is then that of a fixed rate, but for:
--   chosen   the send time of the call that changed the plan, or 0 for a first plan
--   plan     the plan, where the state has several rules
--   keep     until when an earlier plan would have kept the state
-- A key that waits may have no state, so the hash `plans:POLICY` has its latest arrival as well: "time plan".
-- The string `sent:BUCKET` has the latest send time of any call, with its plan. It outlives both, so that a retry or
-- a countdown task cannot bring back an earlier plan.
-- Most calls bring the plan that their key has. Only the others load replan.lua.
local core = require('core')
local prefix, call = core.prefix, core.call

local DAY = 86400 * core.SECOND
local TTL_AFTER_CHANGE = 32 * DAY -- only a key whose plan has changed is known to have calls with another one

local function place(policy, id)
  return prefix .. 'plans:' .. policy, id:sub(#policy + 2)
end

local function fill(text, plan)
  local head, option, costs = text:match('^(%a+ )0 0( %d+)( %d)$')
  if not head then return text end
  local rate, months = plan:match('^(%d+ %d+) (%d+)')
  if months and head == 'fixed ' then option = ' ' .. core.whole(option + months) end
  return head .. (rate or plan) .. option .. costs .. (plan:find('=') and ' ' .. plan or '')
end

-- A deploy can turn slots into a rate under one name, and only slots have no period.
local function suited(plan, slots)
  return plan and (plan:sub(-2) == ' 0') == slots and plan
end

-- Returns the plan of the latest call to bucket `id`, and its send time.
local function read_latest_call(id)
  local time, plan = (call('GET', prefix .. 'sent:' .. id) or ''):match('^(%d+) (.*)')
  return plan, tonumber(time)
end

-- Records a call with the key's present `plan`, unless one with a later send time is on record.
local function record_call(id, plan, send_time, is_change)
  local key, latest_plan, latest_time = prefix .. 'sent:' .. id, read_latest_call(id)
  if latest_plan == plan and latest_time >= send_time then return end
  local ttl = is_change and TTL_AFTER_CHANGE or math.max(DAY, tonumber(plan:match(' (%d+)')))
  call('SET', key, core.whole(send_time) .. ' ' .. plan, 'PX', core.whole(math.max(ttl / core.MS, call('PTTL', key))))
end

-- Returns the send time in a demand's list of `charges`, if they have one.
local function get_send_time(charges)
  for _, charge in ipairs(charges) do
    if charge[5] then return math.min(tonumber(charge[5]:sub(2)), core.now) end
  end
end

-- `arrived` is when the call joined the line, if it is doing that now. Only such a call, or one whose policy has a
-- `requester`, can change the plan. The bucket's `plan` is false for a guess.
local function open(policy, id, rule, arrived)
  local stack = type(rule) == 'table'
  local slots = (stack and rule[1] or rule):sub(1, 5) == 'slots'
  local own = suited(policy.plans and policy.plans[id], slots)
  local send_time = own and (arrived or policy.requester) and (get_send_time(policy.asked) or arrived or core.now)
  local s = not slots and call('GET', prefix .. 'state:' .. id)
  s = s and cmsgpack.unpack(s)
  local text = own and not stack and fill(rule, own)
  local same = s and s.rule == text and s.chosen and not s.plan
  if text and not s then same = (read_latest_call(id) or own) == own and not call('HGET', place(policy.name, id)) end
  if not same then return require('replan').open(policy, id, rule, s, own, send_time, arrived) end
  local b = require('buckets').open_bucket(policy, id, text, s)
  b.plan = own
  if b.s then b.s.chosen = s and s.chosen or 0 end
  if send_time then record_call(id, own, send_time) end
  return b
end

return {
  place = place, fill = fill, suited = suited, open = open, read_latest_call = read_latest_call,
  record_call = record_call, get_send_time = get_send_time,
}
