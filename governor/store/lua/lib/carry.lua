-- Carries a bucket's state over to other rules, without granting a burst.
local core = require('core')
local algorithm_of = require('algorithms')
local history = require('history')
local overuse = require('overuse')
local rules = require('rules')
local now = core.now
local min, max = math.min, math.max

-- These belong to the bucket, and are kept in the state of its first rule.
local SHARED = { 'marks', 'total', 'before', 'lately', 'rule', 'others', 'seen', 'plan', 'chosen', 'keep' }

local function copy(s)
  return cmsgpack.unpack(cmsgpack.pack(s))
end

-- The state that r would have after the bucket's past use.
local function replay(r, past, state)
  local times, totals = history.read(past)
  for i, time in ipairs(times) do
    local forgotten = r.capacity == r.n and time < times[#times] - 2 * r.period
    if not forgotten then overuse.count(r, state, time, totals[i] - (totals[i - 1] or 0)) end
  end
  if not state.last then overuse.count(r, state, past.last, 0) end
  return state
end

-- The next start is spaced from the last one, at the new rate.
local function respace(old, from, r, past)
  local leaky, s = require('leaky'), copy(from)
  local gap = s.debt / (old.option > 0 and s.stretch or 1)
  gap = max(min(gap, core.UNIT * leaky.spacing(old)), gap - leaky.tolerance(old)) -- less what an early start added
  s.debt, s.stretch, s.credit = gap * leaky.spacing(r) / leaky.spacing(old), nil, nil
  if not (r.costs and old.costs and r.period <= old.period) then
    local log = r.costs and replay({ kind = 'log', period = r.period, n = r.n, capacity = r.n }, past, {}) or {}
    s.log, s.sum = log.log, log.sum
  end
  return s
end

-- A bucket in use keeps its level, unless past use leaves less than that at the new rate.
local function refill(old, from, r, past, t)
  local bucket = algorithm_of(r.kind)
  local s, level = replay(r, past, { anchor = from.anchor }), bucket.left(old, from, t)
  s.level, s.last = min(bucket.left(r, s, t), level < old.capacity and level or r.capacity), t
  return s
end

local function derive(r, states, past, t)
  local old, from = rules.parse(past.rule), states[past.rule]
  if r.kind == 'leaky' or r.kind == 'smooth' or r.kind == 'interval' then
    if old.kind == r.kind then return (r.kind == 'leaky' and respace or refill)(old, from, r, past, t) end
  else
    for text, state in pairs(states) do -- the same window has the exact count
      local other = rules.parse(text)
      if other.kind == r.kind and other.option == r.option and other.period == r.period then return copy(state) end
    end
  end
  return replay(r, past, {})
end

local function fits(s, texts)
  local count = 1
  for _ in pairs(s.others or {}) do count = count + 1 end
  for i = 2, #texts do
    if not (s.others and s.others[texts[i]]) then return false end
  end
  return s.rule == texts[1] and count == #texts
end

-- Returns the state for texts[1], with that of each other rule in its `others`. The rules changed at `changed`.
local function carry(s, texts, changed)
  if not s.marks then history.infer(rules.parse(s.rule), s) end
  local states = s.others or {}
  if s.seen and s.total > s.seen then -- a worker of 0.1.0 has charged the first rule alone
    for text, state in pairs(states) do overuse.count(rules.parse(text), state, s.last, s.total - s.seen, true) end
    s.seen = s.total
  end
  if fits(s, texts) then return s end

  history.mark(s)
  local past, carried = { last = s.last }, {}
  for _, field in ipairs(SHARED) do past[field], s[field] = s[field], nil end
  states[past.rule] = s
  for _, text in ipairs(texts) do
    carried[text] = states[text] or derive(rules.parse(text), states, past, max(s.last, min(changed, now)))
  end
  s, carried[texts[1]] = carried[texts[1]], nil
  s.marks, s.total, s.before, s.lately, s.keep = past.marks, past.total, past.before, past.lately, past.keep
  if #texts > 1 then s.others, s.seen = carried, s.total end
  return s
end

-- The state of a key that has none, under a leaky bucket whose period has grown: its last start may have been
-- forgotten, so the latest such start is assumed. Nobody waits over `longest` for a start that may never have been.
local function assume_start(policy, id, r, longest)
  local limit, key = id:match('([^:]*):([^:]*)$')
  local found = core.call('HMGET', policy.key, 'forgot:' .. limit .. ':' .. key, 'forgot:' .. limit .. ':')
  local cost = min(core.UNIT, r.n)
  local at, gap = tonumber(found[1] or found[2]), cost * require('leaky').spacing(r)
  if not at or at + gap <= now or cost * r.period / r.n > longest then return {} end
  return { last = at, debt = gap, marks = '', total = 0, before = 0, lately = 0 }
end

return { carry = carry, assume_start = assume_start }
