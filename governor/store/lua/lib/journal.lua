-- Wraps a script's result with records of what it wrote, which the client keeps for recover.lua. Every call runs this.
-- The reply is {result, sequence, epoch, record...}. A record is either:
--   a charge        MessagePack: sequence, time, bucket id, amount, the limit's new total, and the key's own rate
--   a named record  {name, version, MessagePack}, of which the client keeps the latest; see controls.lua and totals.lua
return function(result)
  local core = require('core')
  if not core.seen_controls or type(result) == 'table' and result.err then return result end
  local reply = { result or false, core.sequence, core.epoch, nil } -- sized for one charge
  for bucket_id, bucket in pairs(core.charged) do
    local amount = bucket.charged
    if amount > 0 then -- a refund is not journaled: to lose one errs on the safe side
      if not reply[4] then reply[2] = core.advance_sequence() end
      local field = 'charged:' .. bucket_id:match('^(.*):')
      local total = core.call('HINCRBYFLOAT', core.CLOCK, field, amount == core.UNIT and '1000' or amount)
      reply[#reply + 1] = cmsgpack.pack(reply[2], bucket.s.last, bucket_id, amount, total, bucket.plan)
    end
  end
  if core.named_records then
    for _, record in ipairs(core.named_records) do reply[#reply + 1] = record end
  end
  if core.seen_controls ~= core.controls_version then require('controls').append_changes(reply) end
  return reply
end
