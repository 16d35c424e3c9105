-- Changes to a charge after it was made.
local core = require('core')
local buckets = require('buckets')
local wake = require('wake')
local now, max = core.now, math.max

-- Gives back part of the charge made at `at`.
local function refund(b, at, amount)
  b.algorithm.refund(b.r, b.s, max(now, b.s.last), at, amount)
  require('history').refund(b.s, at, amount)
end

-- Changes the charges made at `at` by the demand's costs, times `sign`.
local function correct(demand, at, sign)
  for _, entry in ipairs(demand) do -- read one at a time, since two entries may name the same bucket
    local policy = buckets.read_demand({ entry }, buckets.open_bucket)[1]
    for _, charge in ipairs(policy.charges) do
      local b, difference = charge.bucket, sign * charge.cost
      if b.algorithm and difference > 0 then
        buckets.take(b, now, difference)
      elseif b.algorithm and b.s.last then
        refund(b, at, -difference)
        wake.poke(b.id)
      end
      if b.algorithm then buckets.save(policy, b) end
    end
  end
end

-- Refunds the admission that was charged at `at`, since its task did not start. `admitted` feeds a Prometheus counter,
-- which must not decrease, so `refunded` is subtracted from its later increments; see `count_admissions`.
local function refund_admission(demand, at)
  correct(demand, at, -1)
  for _, entry in ipairs(demand) do
    local key = core.prefix .. 'policy:' .. entry[1]
    if core.call('HEXISTS', key, 'admitted') == 1 then core.call('HINCRBY', key, 'refunded', 1) end
  end
end

-- Takes back a call to the gate, even one that has yet to arrive. `made` is the time of its charge, or 0 if unknown.
local function cancel(demand, id, made)
  local decision = require('decision')
  local answer = decision.earlier_answer(id)
  local charged = answer and answer:match('^ok (%d+)') or (not answer and made > 0 and made)
  core.set_expiring(core.prefix .. 'receipt:' .. id, decision.answer_of('gone'), max(600000, core.RECEIPT))
  if charged then refund_admission(demand, tonumber(charged)) end
end

return { correct = correct, refund_admission = refund_admission, cancel = cancel }
