-- Manual expiry. A server with `volatile-*` eviction drops keys that have a TTL, so there they get none, and the
-- sorted set `expiry` has the time at which to delete each.
local core = require('core')
local call, whole, now, up_to = core.call, core.whole, core.now, core.up_to

local INDEX = core.prefix .. 'expiry'

local function expire(count)
  for _, key in ipairs(up_to(INDEX, whole(now), count)) do
    if call('PTTL', key) == -1 then call('DEL', key) end
    call('ZREM', INDEX, key)
  end
end

local function pin(key, ends)
  call('ZADD', INDEX, whole(ends), key)
  expire(2)
end

-- As PEXPIRE, for a key of any type that must not be evicted.
local function expire_after(key, ttl_ms)
  if not core.eviction then return call('PEXPIRE', key, whole(ttl_ms)) end
  call('PERSIST', key)
  pin(key, now + ttl_ms * core.MS)
end

-- Deletes keys before they expire, with their entries in the index.
local function delete(...)
  call('DEL', ...)
  call('ZREM', INDEX, ...)
end

return { INDEX = INDEX, pin = pin, expire = expire, expire_after = expire_after, delete = delete }
