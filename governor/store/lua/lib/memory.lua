-- Whether Redis has room to spare. A broker that is full ends its workers, so the line stops well short of that.
local SHARE = 0.85

local function info(section)
  local text = redis.pcall('INFO', section) -- an ACL user may lack it
  return type(text) == 'string' and text or ''
end

-- A cache is always full, and makes room by itself for as long as it has keys to evict.
local function makes_room(policy)
  if not policy or policy == 'noeviction' then return false end
  if policy:find('^allkeys') then return true end
  local evictable = 0
  for count in info('keyspace'):gmatch('expires=(%d+)') do evictable = evictable + count end
  return evictable > 1000 and info('stats'):match('evicted_keys:(%d+)') ~= '0'
end

local function is_tight(wanted)
  local memory = info('memory')
  local most = tonumber(memory:match('\nmaxmemory:(%d+)')) or 0
  if most == 0 or (memory:match('used_memory:(%d+)') or 0) + wanted < SHARE * most then return false end
  return not makes_room(memory:match('maxmemory_policy:(%S+)'))
end

return { is_tight = is_tight }
