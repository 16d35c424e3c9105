-- Decides a key's plan where a call's own may not be it, and carries out a change; see plans.lua.
local core = require('core')
local buckets = require('buckets')
local plans = require('plans')
local call, now = core.call, core.now

local function recorded(policy, id)
  local time, plan = (call('HGET', plans.place(policy, id)) or ''):match('^(%d+) (.*)')
  return plan, tonumber(time)
end

local function record(policy, id, plan, time)
  local key, field = plans.place(policy, id)
  call('HSET', key, field, core.whole(time) .. ' ' .. plan)
end

-- The rate in a rule, unless that is left to a plan.
local function rate_of(text)
  local fractional = text:match('^%a+ [1-9]%d* %d+ %d+ %d (%d+ %d+ %d+ =%S+)')
  if fractional then return fractional end
  local kind, rate, option = text:match('^(%a+) ([1-9]%d* %d+) (%d+)')
  local months = kind == 'fixed' and option % 100 or 0
  return months > 0 and rate .. ' ' .. months or rate
end

-- A plan may make two live definitions the same.
local function fill_stack(stack, plan)
  local texts, seen = { binding = 0 }, {}
  for i, text in ipairs(stack) do
    text = plans.fill(text, plan)
    if not seen[text] then texts[#texts + 1], seen[text] = text, true end
    if i <= stack.binding then texts.binding = #texts end
  end
  return texts
end

-- For a call from before the limit had plans, on a key that has none yet: the rate that the key had, or else one
-- such call a second.
local function guess(policy, text, s, slots)
  local cost = core.UNIT
  for _, wanted in ipairs(slots and {} or policy.asked) do cost = math.max(cost, wanted[3] or 0) end
  return rate_of(text) or s and rate_of(s.rule) or core.whole(math.ceil(cost)) .. ' ' .. (slots and 0 or core.SECOND)
end

-- Has a change of plan reach those who wait.
local function announce(policy, id)
  local news = policy.news[id]
  if not news then return end
  policy.news[id] = nil
  if recorded(policy.name, id) then record(policy.name, id, news.plan, now) end
  plans.record_call(id, news.plan, news.time, true)
  require('wake').poke(id)
end

-- Returns the present plan of bucket `id` with state `s`, and the send time of the latest call that brought it.
local function find_plan(policy, id, s)
  local plan, time
  if s and s.chosen then
    plan, time = s.plan or rate_of(s.rule), s.chosen
  else
    plan, time = recorded(policy.name, id)
  end
  local latest_plan, latest_time = plans.read_latest_call(id)
  if not plan or plan == latest_plan then return latest_plan, latest_time end
  return plan, time
end

-- `own` is the call's plan. `send_time` is nil for a call that cannot change the plan, and 0 if it is unknown.
local function open(policy, id, rule, s, own, send_time, arrived)
  local stack = type(rule) == 'table' and rule
  local text = stack and stack[1] or rule
  local slots = text:sub(1, 5) == 'slots'
  local plan, chosen = find_plan(policy, id, s)
  plan = plans.suited(plan, slots)
  local changes = send_time and plan and own ~= plan and send_time > 0 and send_time >= chosen
  if changes and s then -- or a moment on a plan of seconds would wipe out a day's count
    s.keep = math.max(s.keep or 0, s.ends or 0, s.last + plan:match(' (%d+)'))
  end
  if changes or not plan then plan, chosen = own, changes and send_time or 0 end
  if send_time and plan == own and not changes then plans.record_call(id, own, send_time) end

  local rate = plan or guess(policy, text, s, slots)
  rule = stack and fill_stack(stack, rate) or plans.fill(rule, rate)
  local b = buckets.open_bucket(policy, id, rule, s, changes and now)
  b.plan = plan or false
  if b.s then b.s.chosen, b.s.plan = plan and chosen or nil, stack and plan or nil end
  if changes then
    policy.news = policy.news or {}
    policy.news[id] = { plan = plan, time = chosen }
    -- A task without a send time may be older than it seems, so its change counts only once it is admitted.
    if arrived or policy.requester == 'caller' or plans.get_send_time(policy.asked) then
      if b.s then buckets.save(policy, b) else announce(policy, id) end
    end
  end
  return b, changes
end

return { open = open, announce = announce, recorded = recorded, record = record }
