-- The sum of all charges under each limit, which journal.lua keeps as `charged:POLICY:LIMIT` in `clock`. Clients
-- remember these, which covers the charges of processes that will not outlive Redis.
local core = require('core')
local call = core.call

local function report(limit_id, total)
  total = tonumber(total or call('HGET', core.CLOCK, 'charged:' .. limit_id))
  if not total then return end
  core.named_records = core.named_records or {}
  table.insert(core.named_records, { limit_id, 0, cmsgpack.pack(core.sequence, core.now, limit_id .. ':', 0, total) })
end

local function report_all()
  local fields = call('HGETALL', core.CLOCK)
  for i = 1, #fields, 2 do
    local limit_id = fields[i]:match('^charged:(.*)')
    if limit_id then report(limit_id, fields[i + 1]) end
  end
end

return { report = report, report_all = report_all }
