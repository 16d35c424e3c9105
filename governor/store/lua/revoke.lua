-- Keeps revocations for as long as the line can need them, and returns the revoked stamps.
-- Deployments that share a limiter do not share revocations, so each has a scope. One that was stored without applies
-- to all. ARGV: time, JSON {scopes, ids, stamps}; stamps belong to the first scope.
require('draining')
local core = require('core')
local prefix, call, whole, now, up_to = core.prefix, core.call, core.whole, core.now, core.up_to
local SECOND = core.SECOND

local KEPT = 30 * 86400 * SECOND
local request = cjson.decode(ARGV[2])
local revoked, unscoped_stamps = prefix .. 'revoked', prefix .. 'stamps'
local stamps = prefix .. 'stamps:' .. request.scopes[1]
if call('EXISTS', prefix .. 'tickets') == 0 then
  call('UNLINK', revoked, stamps, unscoped_stamps)
  require('index').clear() -- of what workers of 0.1.0 left in it
  return {}
end
for _, id in ipairs(request.ids) do
  local added_count = 0
  for _, scope in ipairs(request.scopes) do
    added_count = added_count + call('ZADD', revoked, whole(now), id .. scope)
  end
  if added_count > 0 then require('revocations').fail_revoked_entries(id) end
end
for _, stamp in ipairs(request.stamps) do call('SADD', stamps, stamp) end
for _, id in ipairs(up_to(revoked, whole(now - KEPT), 1000)) do call('ZREM', revoked, id) end
return call('SUNION', stamps, unscoped_stamps)
