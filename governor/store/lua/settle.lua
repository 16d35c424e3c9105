-- Corrects a charge. ARGV: time, a demand whose costs are differences, the time of the charge, receipt.
-- Returns the time at which anything more was charged.
local core = require('core')
local charges = require('charges')
local call, now = core.call, core.now

local receipt = core.prefix .. 'receipt:' .. ARGV[4]
if not core.set_expiring(receipt, core.whole(now), core.RECEIPT, 'NX') then return tonumber(call('GET', receipt)) end
local differences = cjson.decode(ARGV[2])
charges.correct(differences, tonumber(ARGV[3]), 1)
require('shares').note_settled(differences)
return now
