-- Takes revoked tasks out of the wait queue at once, so that they count as waiting nowhere: in `status`, in `find`,
-- or against max_waiting. The scheduler still checks each entry, for a task that arrives after its revocation.
local index = require('index')
local line = require('line')

local function fail_revoked_entries(task_digest)
  for _, id in ipairs(index.lookup(task_digest)) do
    local ticket = line.read_ticket(id)
    if ticket and ticket.state == 'line' and line.is_revoked(ticket) then line.condemn(ticket, 'revoked') end
  end
end

return { fail_revoked_entries = fail_revoked_entries }
