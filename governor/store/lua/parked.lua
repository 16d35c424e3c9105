-- Looks for a task that is parked for a queue, a step at a time. ARGV: time, the queue's dest, cursor.
-- Returns whether it found one, and the next cursor.
local core = require('core')
local line = require('line')
local prefix, call, first = core.prefix, core.call, core.first

local function belongs(id)
  local ticket = id and line.read_ticket(id)
  return ticket and ticket.dest == ARGV[2] and (ticket.state ~= 'running' or ticket.verdict)
end

if call('EXISTS', prefix .. 'messages') == 0 then return { 0, '0' } end
if ARGV[3] == '0' then
  for _, id in ipairs(call('ZRANGE', prefix .. 'out', 0, 500)) do
    if belongs(id) then return { 1, '0' } end
  end
  if call('EXISTS', prefix .. 'ends:' .. ARGV[2]) == 1 then return { 1, '0' } end
end
local scan = call('HSCAN', prefix .. 'lanes', ARGV[3], 'COUNT', 200)
for i = 1, #scan[2], 2 do
  if belongs((first(prefix .. 'lane:' .. scan[2][i]))) then return { 1, '0' } end
end
return { 0, scan[1] }
