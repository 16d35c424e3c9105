-- Counts use against a rule that did not admit it. Use past the rule leaves it spent, and never in debt:
-- else an hour under a high override would cost days once it was removed.
local algorithm_of = require('algorithms')
local amounts = require('amounts')
local min, max = math.min, math.max

-- With `paced`, a leaky bucket spaces from its latest start alone. Without, it queues up to a period of them.
local function count(r, s, t, cost, paced)
  local algorithm = algorithm_of(r.kind)
  t = max(t, s.last or t)
  if r.kind == 'leaky' then
    local debt = algorithm.debt_at(s, t)
    algorithm.take(r, s, t, cost)
    s.debt = max(debt, min(paced and s.debt - debt or s.debt, r.n * algorithm.spacing(r)))
  elseif r.kind == 'log' or r.kind == 'counter' then
    algorithm.take(r, s, t, cost)
  else
    local excess = max(0, amounts.round(r, cost - max(0, algorithm.left(r, s, t))))
    algorithm.take(r, s, t, cost - excess)
    if r.kind == 'fixed' then s.count = amounts.add(r, s.count, excess) elseif excess > 0 then s.emptied = t end
  end
  s.last = t
end

return { count = count }
