-- Accounts for a worker's advances, and gives it new ones; see `lib/advances.lua`.
-- ARGV: time, holder, JSON list of {id, starts used, demand}, JSON list of {id, demand, lane, starts wanted},
-- JSON list of {id, demand} for starts that were taken and not used.
-- Returns now, and the starts promised for each.
require('draining')
local core = require('core')
local advances = require('advances')

local reply = { core.now }
for _, row in ipairs(cjson.decode(ARGV[5])) do advances.hand_back(row[1], row[2]) end
for _, row in ipairs(cjson.decode(ARGV[3])) do advances.close(row[1], row[2], row[3]) end
for i, row in ipairs(cjson.decode(ARGV[4])) do reply[i + 1] = advances.open(row[1], ARGV[2], row[2], row[3], row[4]) end
return reply
