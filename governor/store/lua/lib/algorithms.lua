-- The rate algorithms. Each works on a rule r (n, period, option, costs) and a state s, and writes nothing to Redis.
--   earliest(r, s, t, cost)      the first time from t on at which cost fits
--   take(r, s, t, cost)          charges it, whether or not it fits; s.last is still the previous charge
--   left(r, s, t)                what would fit at t
--   refund(r, s, t, at, amount)  gives back part of the charge made at `at`, as far as that mints nothing
--   idle(r, s)                   when the state is as good as new, and its last charge a period old
--   full(r, s, t)                the first time from t on at which all of it is free again
-- t is never before s.last. A cost may be fractional, so sums and comparisons go through amounts.lua.

-- Returns the algorithm of a kind of rule; none for slots. Redis runs a script from the top at each call, so only
-- that one is defined.
return function(kind)
  if kind == 'leaky' then return require('leaky') end
  if kind == 'smooth' or kind == 'interval' then return require('tokens') end
  if kind == 'fixed' then return require('fixed') end
  if kind == 'log' then return require('log') end
  return kind == 'counter' and require('counter')
end
