-- A full Redis refuses only a script's first write, and never a DEL.
-- Scripts that empty the line start with one, so that a line which filled Redis can still drain.
redis.call('DEL', KEYS[1] .. 'nothing')
