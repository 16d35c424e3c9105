-- Whether a refusal is the task's own fault. It is while other calls get through, or if there are no others.
-- Nobody reports a success, so those are the calls that were admitted and have not been refused. A round is the time
-- between two holds, and is judged a round late, when its replies are in.
local core = require('core')
local buckets = require('buckets')
local prefix, call, whole, now = core.prefix, core.call, core.whole, core.now
local MS, SECOND = core.MS, core.SECOND
local max = math.max

local FORGET = 300 * SECOND -- after a hold
local PATIENCE = 86400 * SECOND -- past this, tasks end even though all are refused
local ASIDE = 500 * MS

-- What has been admitted under a hold, this call's part in that, and how many wait.
local function traffic(policy, entry, charge)
  local found = call('HMGET', policy.key, 'admitted', 'waiting')
  found[1] = (found[1] or 0) - (policy.refunded or 0)
  if not charge then return tonumber(found[1]) or 0, 1, tonumber(found[2]) or 0 end
  local waiting = tonumber(call('ZSCORE', prefix .. 'waiting:' .. policy.name, table.concat(entry[2], ','))) or 0
  if charge.bucket.algorithm then return charge.bucket.s.total or 0, charge.cost, waiting end
  return tonumber(found[1]) or 0, 1, waiting
end

local function begin_round(run, admitted, cost)
  run.unrefused = run.unrefused + run.open
  run.passing = run.rounds < 2 or run.unrefused > run.most + cost / 2
  if run.passing then run.since = now end
  run.most, run.rounds = max(run.most, run.unrefused), run.rounds + 1
  run.crowded = admitted - run.admitted > 1.5 * cost
  run.open, run.admitted, run.began = max(0, admitted - run.admitted), admitted, now
end

-- `charge` is that of the key that is held until `ends`, if not the whole policy is. Returns 0 if the refusal counts.
-- Else it returns how long the task should keep away, so that another can show whether the vendor refuses all.
local function judge(policy, entry, charge, at, ends)
  local key = prefix .. 'refusals:' .. (charge and charge.id or policy.name)
  local admitted, cost, waiting = traffic(policy, entry, charge)
  local packed = call('GET', key)
  local run = packed and cmsgpack.unpack(packed)
  if not run or run.ends < now then
    run = { began = 0, rounds = 0, admitted = admitted - cost, open = 0, unrefused = 0, most = 0, aside = 0 }
  end
  if at > run.began then begin_round(run, admitted, cost) end
  run.open = run.open - cost
  local alone = waiting == 0 and not run.crowded and run.aside <= at
  local counts = run.passing or alone or now > run.since + PATIENCE
  if not counts then
    local turn = ends
    for _, one in ipairs(policy.charges) do
      if one.bucket.algorithm and one.cost <= one.bucket.r.capacity then
        turn = max(turn, buckets.earliest(one.bucket, now, one.cost))
      end
    end
    run.aside = turn + ASIDE
  end
  run.ends = max(run.ends or 0, ends + FORGET, run.aside + FORGET)
  call('SET', key, cmsgpack.pack(run), 'PX', whole((run.ends - now) / MS))
  return counts and 0 or run.aside - now
end

return { judge = judge }
