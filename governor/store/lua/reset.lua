-- One short step of starting a policy's budgets afresh. ARGV: time, policy, the cursor. Returns the next cursor.
-- Overrides, holds, slots and the line stay as they are.
require('draining')
local core = require('core')
local prefix, call = core.prefix, core.call

local name, cursor = ARGV[2], ARGV[3]
local hash, states = prefix .. 'policy:' .. name, prefix .. 'state:' .. name .. ':'

if cursor == '0' then
  -- Without `changed` no key is taken to have had a start, and without `heard` all that was learned is void.
  call('HDEL', hash, 'lost', 'changed', 'heard', 'binds')
end
local found = call('SCAN', cursor, 'MATCH', states:gsub('%p', '\\%0') .. '*', 'COUNT', 500)
for _, state in ipairs(found[2]) do
  -- The pattern also matches a policy whose name only starts with this one's.
  if state:find('^[^:]*:[^:]*$', #states + 1) then require('pins').delete(state) end
end
if found[1] == '0' then core.stir() end
return found[1]
