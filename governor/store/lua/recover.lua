-- Takes back what a client remembers of an epoch that has ended; see lib/epochs.lua. Repeating it is harmless.
-- ARGV: time, the client's epoch, the number of controls, those controls' records, then records of charges in order.
-- Returns JSON: the epoch; the sequence after which the client's charges are lost; and the sets of policies with
-- `restored` charges or controls, and with a `deficit`.
require('draining')
local core = require('core')
local buckets = require('buckets')
local epochs = require('epochs')
local losses = require('losses')
local prefix, call, whole = core.prefix, core.call, core.whole

local REPLAYED = prefix .. 'replayed'
local ROUNDING = 2 ^ -44 -- of a total; a smaller deficit is the error of floating-point sums

local client_epoch, control_count = tonumber(ARGV[2]), tonumber(ARGV[3])
local gaps, restored, changed_totals = epochs.read_gaps(core), {}, {}

local function find_gap(sequence)
  for _, gap in ipairs(gaps) do
    if gap.from < sequence and sequence < gap.to then return gap end
  end
end

-- Opens a bucket without its deficits, which must not be saved while clients are still reducing them.
local function open_without_deficits(policy, id, rule)
  policy.skips_deficits = true
  return buckets.open_bucket(policy, id, rule)
end

-- `is_counted` says that the gap's deficit already included this charge.
local function replay_charge(gap, name, limit, key, time, amount, key_rate, is_counted)
  local policy = buckets.read_demand({ { name, {}, { { limit, key, 0, key_rate } } } }, open_without_deficits)[1]
  local bucket = policy.charges[1] and policy.charges[1].bucket
  if not (bucket and bucket.algorithm and losses.is_in_effect(bucket.r, time)) then return end
  local rule, last_charge = bucket.r, bucket.s.last or 0
  local deficit = is_counted and losses.read(policy.key).deficits[whole(gap.to)]
  if deficit and deficit.amounts[limit] and last_charge >= tonumber(deficit.at) then return end
  if last_charge > time then -- another client's later charge is in, so this one must not add up to an overrun
    if last_charge >= time + rule.period * math.max(1, rule.capacity / rule.n) then return end
    if not (rule.kind == 'leaky' and rule.costs) then
      amount = math.min(amount, bucket.algorithm.left(rule, bucket.s, last_charge))
    end
  end
  buckets.take(bucket, time, amount)
  bucket.saved_total = bucket.s.total -- the journal has it already
  buckets.save(policy, bucket)
end

local function restore_charge(sequence, time, bucket_id, amount, total, key_rate)
  local gap, name, limit, key = find_gap(sequence), bucket_id:match('^(.*):([^:]*):([^:]*)$')
  local born = gap and tonumber(call('HGET', prefix .. 'policy:' .. name, 'born'))
  if not born or born > time then return end -- Redis lost the whole policy, which declare.lua handles
  local limit_id = name .. ':' .. limit
  total = tonumber(total)
  local totals = gap.totals[limit_id] or { base = 0, known = 0, replayed = 0 }
  gap.totals[limit_id] = totals
  changed_totals[totals] = changed_totals[totals] or { gap = gap, name = name, limit = limit, known = totals.known }
  if amount > 0 and call('SADD', REPLAYED, whole(sequence) .. bucket_id) == 1 then
    replay_charge(gap, name, limit, key, time, amount, key_rate, total <= changed_totals[totals].known)
    totals.replayed, restored[name] = totals.replayed + amount, true
  end
  if total > totals.known then
    call('HINCRBYFLOAT', core.CLOCK, 'charged:' .. limit_id, total - totals.known)
    totals.known = total
  end
end

-- Returns the set of policies that have a deficit.
local function update_deficits()
  local names = {}
  for totals, change in pairs(changed_totals) do
    local policy_key, amount = prefix .. 'policy:' .. change.name, totals.known - totals.base - totals.replayed
    if amount <= totals.known * ROUNDING or call('HGET', policy_key, 'fails_open') == '1' then amount = 0 end
    losses.set_deficit(policy_key, whole(change.gap.to), change.limit, amount, totals.known > change.known)
    names[change.name] = names[change.name] or amount > 0 or nil
  end
  return names
end

for i = 4, 3 + control_count do
  local name = require('controls').restore(ARGV[i])
  if name then restored[name] = true end
end
for i = 4 + control_count, #ARGV do restore_charge(cmsgpack.unpack(ARGV[i])) end
local deficits = update_deficits()
if next(changed_totals) then
  epochs.write_gaps(core, gaps)
  require('pins').expire_after(REPLAYED, 86400 * 1000)
  core.stir()
end

local lost_after = core.FOREVER
for _, gap in ipairs(gaps) do
  if gap.to > client_epoch then lost_after = math.min(lost_after, gap.from) end
end
return cjson.encode({
  epoch = whole(core.epoch), lost_after = whole(lost_after), restored = restored, deficit = deficits,
})
