-- Keys' names. A demand has only digests, so the names come from the policy's `keynames`: JSON with `of` (each
-- limit's key's name), `fair` (that of fair_by) and `all` (those of live definitions). A named key is NAME=DIGEST.
local core = require('core')
local prefix, call = core.prefix, core.call

local known = {}

local function names_of(policy)
  known[policy] = known[policy] or
    cjson.decode(call('HGET', prefix .. 'policy:' .. policy, 'keynames') or '{"of": {}, "all": {}}')
  return known[policy]
end

-- The set of an entry's keys, bare and named. Where an entry does not tell which key is fair_by's, as some that were
-- parked before an upgrade or a deploy do not, `generous` takes each for it, and otherwise none is.
local function keys_of(entry, generous)
  local names, digests, keys, charged, distinct = names_of(entry[1]), entry[2], {}, {}, 0
  for _, digest in ipairs(digests) do
    if not keys[digest] then keys[digest], distinct = true, distinct + 1 end
  end
  local fair = names.fair
  for _, charge in ipairs(entry[3]) do
    local name = charge[2] ~= '' and names.of[charge[1]]
    charged[charge[2]] = true
    if name then keys[name .. '=' .. charge[2]] = true end
    if name == fair then fair = nil end
  end
  local last = digests[#digests]
  if fair and last then
    local sure = not charged[last] or distinct < #digests or (distinct == 1 and not names.new_fair)
    for _, digest in ipairs(sure and { last } or generous and digests or {}) do keys[fair .. '=' .. digest] = true end
  end
  return keys
end

-- The keys under which a pause or a hold can apply to an entry.
local function hold_keys(entry)
  local list = {}
  for key in pairs(keys_of(entry, true)) do list[#list + 1] = key end
  table.sort(list)
  return list
end

local function matches(entry, key)
  return key == '' or keys_of(entry, false)[key] == true
end

-- Whether a process of 0.1.0, which knows only bare keys, has the policy. It moves the score, and not `ours`.
local function has_old_process(policy)
  local found = call('HMGET', prefix .. 'policy:' .. policy, 'ours', 'theirs')
  local vouched = tonumber(call('ZSCORE', prefix .. 'vouched', policy)) or 0
  local latest = vouched > (tonumber(found[1]) or 0) and vouched or tonumber(found[2]) or 0
  return latest >= core.now - core.VOUCH
end

-- The key under which to hold one limit's key: bare where there is only one name, so that 0.1.0 honours it.
local function to_hold(policy, limit, digest)
  local names = names_of(policy)
  local name, first = names.of[limit], next(names.all)
  if digest == '' or not (name and first and next(names.all, first)) or has_old_process(policy) then return digest end
  return name .. '=' .. digest
end

return {
  names_of = names_of, hold_keys = hold_keys, matches = matches, has_old_process = has_old_process, to_hold = to_hold,
}
