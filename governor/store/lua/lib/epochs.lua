-- Detects that Redis may have lost writes. `journal.py` is the client's side.
--
-- `sequence` is the time of the latest journaled write, so it only grows, and each client sends the highest that it
-- has seen. An epoch is a span in which no write was lost. It ends when a client has seen a higher sequence than Redis
-- has, or when the server is another process than before. The sequences between two epochs are a gap, and a client
-- of an earlier epoch must run recover.lua before anything else.
--
-- core.lua calls this module while it loads, so the functions take `core` as an argument.
local MAX_GAPS = 8
local HOLD = 3e6 -- longer than a heartbeat, so that every live worker reports before the next admission
local SILENCE = 5e6 -- a client that was silent for longer is not waited for
local LOAD_RACE = 1e6 -- clients that start together all send a script's source

-- A gap is {from, to, totals}. For each POLICY:LIMIT, `totals` has {base, known, replayed}: the sum of its charges
-- that Redis kept, the highest sum that a client has seen, and how much of the difference clients have replayed.
local function read_gaps(core)
  local packed = core.call('HGET', core.CLOCK, 'gaps')
  return packed and cmsgpack.unpack(packed) or {}
end

local function write_gaps(core, gaps)
  core.call('HSET', core.CLOCK, 'gaps', cmsgpack.pack(gaps))
end

local function add_gap(core, from, to)
  local gaps, totals, fields = read_gaps(core), {}, core.call('HGETALL', core.CLOCK)
  for i = 1, #fields, 2 do
    local limit_id, total = fields[i]:match('^charged:(.*)'), tonumber(fields[i + 1])
    if limit_id then totals[limit_id] = { base = total, known = total, replayed = 0 } end
  end
  gaps[#gaps + 1] = { from = from, to = to, totals = totals }
  if #gaps > MAX_GAPS then table.remove(gaps, 1) end
  write_gaps(core, gaps)
end

-- Admits nothing until the clients that were alive at `last_call` have reported what they know; see `check_in`.
local function hold_admissions(core, last_call)
  local call, awaited = core.call, core.prefix .. 'awaited'
  local clients = call('ZRANGEBYSCORE', core.prefix .. 'holders', core.whole(last_call - SILENCE), '+inf')
  if #clients == 0 then return end
  core.held_until = core.now + HOLD
  call('HSET', core.CLOCK, 'held_until', core.whole(core.held_until))
  call('DEL', awaited)
  for _, client_id in ipairs(clients) do
    call('SADD', awaited, client_id)
    call('RPUSH', core.prefix .. 'bell:' .. client_id, 1)
    call('EXPIRE', core.prefix .. 'bell:' .. client_id, 5)
  end
  call('EXPIRE', awaited, 60)
end

local function begin_epoch(core, min_sequence)
  core.epoch = math.max(core.now, core.sequence + 1, (min_sequence or 0) + 1)
  core.sequence = core.epoch
  core.call('HSET', core.CLOCK, 'epoch', core.whole(core.epoch), 'sequence', core.whole(core.sequence))
end

-- Whether the server has restarted or failed over. Where scripts may not run INFO, the sign is that a client had to
-- send the source of a script, `loaded_sha`, that Redis has had before.
local function has_server_changed(core, loaded_sha)
  local info = redis.pcall('INFO', 'server')
  local run_id = type(info) == 'string' and info:match('run_id:(%x+)')
  if run_id then
    local previous = core.call('HGET', core.CLOCK, 'run_id')
    if previous ~= run_id then core.call('HSET', core.CLOCK, 'run_id', run_id) end
    return previous and previous ~= run_id
  end
  if loaded_sha == '' then return false end
  local loaded_at = tonumber(core.call('HGET', core.CLOCK, 'loaded:' .. loaded_sha))
  core.call('HSET', core.CLOCK, 'loaded:' .. loaded_sha, core.whole(math.max(core.now, core.epoch)))
  return loaded_at and loaded_at >= core.epoch and loaded_at < core.now - LOAD_RACE
end

-- `last_call` is the time of the latest call that Redis remembers, or 0 if it is empty. declare.lua handles that.
local function verify(core, client, last_call)
  if core.epoch == 0 and last_call == 0 then begin_epoch(core, client.sequence) end
  if has_server_changed(core, client.loaded_sha) or client.sequence > core.sequence then
    local from = core.sequence
    begin_epoch(core, client.sequence)
    add_gap(core, from, core.epoch)
    hold_admissions(core, last_call)
  elseif core.epoch == 0 then
    begin_epoch(core)
  end
  if client.epoch ~= 0 and client.epoch ~= core.epoch then error('EPOCH_ENDED') end
end

-- For a client's `sync` during the hold. `is_known` says that Redis remembers the client's previous call. Returns
-- false to make the client restore its leases. The hold ends early only if no client has lost a call, since after a
-- longer rollback there may be workers that Redis has never heard of.
local function check_in(core, report, is_known)
  local call, awaited = core.call, core.prefix .. 'awaited'
  if call('SISMEMBER', awaited, report.holder) == 0 then return is_known end
  if not is_known then call('SADD', awaited, '') end
  if not report.restore then return false end
  call('SREM', awaited, report.holder)
  if call('EXISTS', awaited) == 0 then
    core.held_until = nil
    call('HDEL', core.CLOCK, 'held_until')
    core.stir()
  end
  return is_known
end

return {
  verify = verify, begin_epoch = begin_epoch, hold_admissions = hold_admissions, check_in = check_in,
  read_gaps = read_gaps, write_gaps = write_gaps,
}
