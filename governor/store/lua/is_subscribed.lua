-- Returns 1 if scripts can see a subscriber of a channel. Some hosted servers hide subscriptions from scripts.
-- ARGV: time, channel.
local channel = ARGV[2]
return require('liveness').has_subscriber(channel) and 1 or 0
