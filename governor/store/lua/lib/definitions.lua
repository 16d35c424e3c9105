-- A policy's live definitions, all of which are enforced. `definitions` is a JSON list, oldest first, of
-- {id, spec (a digest), rules, keyed, names, at (when last vouched for, in ms, which JSON keeps whole), theirs}.
local core = require('core')
local change = require('change')
local names = require('names')
local prefix, call, whole, now, MS = core.prefix, core.call, core.whole, core.now, core.MS
local precedes = require('stacks').precedes

local function find(list, field, value)
  for _, definition in ipairs(list) do
    if definition[field] == value then return definition end
  end
end

local function add(list, id, spec)
  local definition = { id = id, spec = redis.sha1hex(spec), rules = {}, keyed = {}, at = 0 }
  for _, limit in ipairs(cjson.decode(spec).limits) do
    local name = limit.name:gsub('[^A-Za-z0-9_.~-]', function(byte) return ('%%%02X'):format(byte:byte()) end)
    definition.rules[name], definition.keyed[name] = limit.rule, limit.keyed
  end
  list[#list + 1] = definition
  return definition
end

-- Processes of 0.1.0 are not on the list. They move `vouched` if the spec in force is theirs, and else `contested`.
local function note_old_processes(name, list, ours, vouched, contested)
  local key = prefix .. 'policy:' .. name
  for _, definition in ipairs(contested > ours and list or {}) do
    if definition.theirs then definition.at = math.max(definition.at, math.floor(contested / MS)) end
  end
  if vouched > ours then
    local spec = call('HGET', key, 'spec')
    local definition = find(list, 'spec', redis.sha1hex(spec)) or add(list, '', spec)
    definition.at, definition.theirs = math.floor(vouched / MS), true
  end
  local score = tonumber(call('ZSCORE', prefix .. 'vouched', name)) or 0
  if score > ours then call('HSET', key, 'theirs', whole(score)) end
end

-- `live:NAME` gets every rule of a limit, and `limit:NAME` the slowest, which is all that 0.1.0 reads.
local function enforce(name, limit, list)
  local key, texts, keyed = prefix .. 'policy:' .. name, {}, false
  for i = #list, 1, -1 do
    local text = list[i].rules[limit]
    -- Slots and a rate cannot share a name, so there the later definition stands alone.
    if text and not texts[text] and (text:find('^slots') == (texts[1] or text):find('^slots')) then
      texts[#texts + 1], texts[text], keyed = text, true, keyed or list[i].keyed[limit]
    end
  end
  table.sort(texts, function(a, b) return precedes(a, b) or (not precedes(b, a) and a < b) end)
  local found, live = call('HMGET', key, 'limit:' .. limit, 'live:' .. limit), table.concat(texts, ',')
  local function edit() call('HSET', key, 'limit:' .. limit, texts[1], 'live:' .. limit, live) end
  if found[1] and (found[1] ~= texts[1] or (found[2] or found[1]) ~= live) then
    change.apply(name, limit, '', keyed, edit)
    core.stir()
  elseif not (found[1] and found[2]) then
    edit()
  end
end

-- Names of limits that have gone are kept, for the tasks that were parked under them.
local function name_keys(name, list)
  local key, kept = prefix .. 'policy:' .. name, names.names_of(name)
  local found, merged = call('HMGET', key, 'keynames', 'waiting'), { of = kept.of, all = {} }
  for _, definition in ipairs(list) do
    local own = definition.names or { of = {}, all = {} }
    for limit, key_name in pairs(own.of) do merged.of[limit] = key_name end
    for key_name, is_path in pairs(own.all) do merged.all[key_name] = is_path end
    merged.fair = own.fair or merged.fair
  end
  -- Tasks from before fair_by changed may still wait, or arrive.
  if found[1] and (kept.new_fair or kept.fair ~= merged.fair) and (#list > 1 or (tonumber(found[2]) or 0) > 0) then
    merged.new_fair = true
  end
  call('HSET', key, 'keynames', cjson.encode(merged))
  return merged
end

-- Vouches for one definition, lets the silent ones lapse unless `patient`, and enforces the rest.
local function vouch(policy, patient)
  local key = prefix .. 'policy:' .. policy.name
  local found = call('HMGET', key, 'ours', 'vouched', 'contested', 'sole')
  local ours, vouched, contested = tonumber(found[1]) or 0, tonumber(found[2]) or 0, tonumber(found[3]) or 0
  local others = vouched > ours or contested > ours
  call('HSET', key, 'ours', whole(now))
  -- Between deploys there is nothing more to do, and `ours` stands for the sole definition's time.
  if found[4] == policy.id and not others then return end
  local list, live, done = cjson.decode(call('HGET', key, 'definitions') or '[]'), {}, {}
  if found[4] then list[1].at = math.floor(ours / MS) end
  if others then note_old_processes(policy.name, list, ours, vouched, contested) end
  local own = find(list, 'id', policy.id) or add(list, policy.id, policy.spec)
  own.at, own.names = math.floor(now / MS), policy.names
  require('layouts').record_definitions(policy.name, list)
  for _, definition in ipairs(list) do
    if patient or definition.at * MS >= now - core.VOUCH then live[#live + 1] = definition end
  end
  for _, definition in ipairs(live) do
    for limit in pairs(definition.rules) do
      if not done[limit] then enforce(policy.name, limit, live) end
      done[limit] = true
    end
  end
  local settled = not name_keys(policy.name, live).new_fair and #live == 1
  call('HSET', key, 'definitions', cjson.encode(live))
  if settled then call('HSET', key, 'sole', policy.id) else call('HDEL', key, 'sole') end
end

return { vouch = vouch }
