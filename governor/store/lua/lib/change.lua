-- A change of rule. States are converted and saved at once: left alone, they would expire on the old rule's schedule.
local core = require('core')
local buckets = require('buckets')
local rules = require('rules')
local prefix, call, whole, now = core.prefix, core.call, core.whole, core.now

local SWEEP = prefix .. 'sweep'

local function read(name, limit, key, open)
  local policy = buckets.read_demand({ { name, {}, { { limit, key, 0 } } } }, open)[1]
  return policy.charges[1] and policy.charges[1].bucket, policy
end

-- How far back a bucket's rules remember; nothing for slots, which have no state.
local function reach(name, limit, key)
  local texts, longest = read(name, limit, key, function(_, _, rule) return rule end), 0
  for _, text in ipairs(type(texts) == 'table' and texts or { texts }) do
    if text:find('^slots') then return nil end
    longest = math.max(longest, rules.parse(text).period)
  end
  return longest
end

local function convert(name, limit, key)
  if call('EXISTS', prefix .. 'state:' .. name .. ':' .. limit .. ':' .. key) == 0 then return end
  local b, policy = read(name, limit, key, buckets.open_bucket)
  if b and b.algorithm then buckets.save(policy, b) end
end

-- Runs `edit`, which changes the rules of one key, or with '' of all. Keys that it cannot reach are left to a sweep.
local function apply(name, limit, key, keyed, edit)
  local hash, before = prefix .. 'policy:' .. name, reach(name, limit, key) or 0
  edit()
  call('HSET', hash, 'changed', whole(now))
  require('wake').recall_advances()
  require('oversized').wake_entries(name .. ':' .. limit .. ':' .. key)
  local after = reach(name, limit, key)
  if not after then return end
  convert(name, limit, key)
  if not keyed then return end
  -- `forgot` is the latest time of a start that no state may remember. A key with an override has its own.
  local field = 'forgot:' .. limit .. ':'
  local found = call('HMGET', hash, field .. key, field)
  call('HSET', hash, field .. key, after > before and whole(now - before) or found[1] or found[2] or 0)
  if key == '' then call('HSET', SWEEP, 'cursor', 0, 'stepped', 0, name .. ':' .. limit, 1) end
end

return { SWEEP = SWEEP, convert = convert, apply = apply }
