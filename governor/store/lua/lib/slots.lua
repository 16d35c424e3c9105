-- Concurrency slots, which are leased.
local core = require('core')
local prefix, call, whole, now, MS, LEASE = core.prefix, core.call, core.whole, core.now, core.MS, core.LEASE

-- The set must outlast its leases, since that of a blocked client stays valid after its expiry time.
local KEY_TTL = 86400 * core.SECOND

-- Calls `visit(lease_id)` for each lease in `key` that has expired, unless its client is only blocked.
local function each_dead_lease(key, visit)
  for _, lease_id in ipairs(call('ZRANGEBYSCORE', key, '-inf', whole(now))) do
    if not require('liveness').is_blocked(lease_id) then visit(lease_id) end
  end
end

local function count_leases(id)
  local key = prefix .. 'slots:' .. id
  local count = call('ZCARD', key)
  if count > 0 then each_dead_lease(key, function() count = count - 1 end) end
  return count
end

local function lease(policy, id, holder)
  local key = prefix .. 'slots:' .. id
  if policy.news then require('replan').announce(policy, id) end
  call('ZADD', key, whole(now + LEASE), holder)
  each_dead_lease(key, function(lease_id) call('ZREM', key, lease_id) end)
  if policy.pinned then require('pins').pin(key, now + KEY_TTL) else call('PEXPIRE', key, KEY_TTL / MS) end
end

local function free(demand, holder)
  for _, entry in ipairs(demand) do
    for _, wanted in ipairs(entry[3]) do
      local id = entry[1] .. ':' .. wanted[1] .. ':' .. wanted[2]
      local key = prefix .. 'slots:' .. id
      if not wanted[3] and call('ZREM', key, holder) == 1 then
        if call('EXISTS', key) == 0 then call('ZREM', prefix .. 'expiry', key) end
        require('wake').poke(id)
      end
    end
  end
end

return { count_leases = count_leases, lease = lease, free = free }
