-- Reads one key's use of some limits. ARGV: time, policy, JSON list of the limits, the key's digest.
require('draining')
return cjson.encode(require('usage').of(ARGV[2], cjson.decode(ARGV[3]), ARGV[4]))
