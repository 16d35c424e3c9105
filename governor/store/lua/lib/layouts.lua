-- Keeps a key's order across a deploy that changes its policy. A demand's layout is its policies, and the names of
-- their limits and keys. Entries with different layouts wait in different subqueues, so these are indexed by key:
--   layouts:POLICY                  set     "GROUP LAYOUT" for each layout that has entries
--   layout:GROUP LAYOUT:KEYS        zset    subqueues by their first entry; KEYS is '*', one digest or all of them
--   redefined:POLICY                string  new requests may have another layout than the entries
-- POLICY is the first of a demand's policies, except in `redefined:`. LAYOUT is "POLICIES DIGEST KEY_NAMES".
local core = require('core')
local levels = require('levels')
local prefix, call, first = core.prefix, core.call, core.first

local TTL_SECONDS = 40 * 86400 -- older releases empty subqueues without updating the index
local ALL = '*'
local MAX_SCAN_COUNT = 16 -- subqueues read from one index in one lookup

local cached_members = {}

local function hash_text(text) return redis.sha1hex(text):sub(1, 8) end

local function get_enforced(demand)
  local enforced = {}
  for _, policy_demand in ipairs(demand) do
    if not policy_demand[4] then enforced[#enforced + 1] = policy_demand end
  end
  return enforced
end

local function join_sorted(set)
  local list = {}
  for member in pairs(set) do list[#list + 1] = member end
  table.sort(list)
  return table.concat(list, ',')
end

-- A demand has only the digests of its keys, so their names are those of the latest definition.
local function compute_layout(demand)
  local policy_names, limit_names, key_names = {}, {}, {}
  for index, policy_demand in ipairs(get_enforced(demand)) do
    local names = policy_demand[2][1] and require('names').names_of(policy_demand[1])
    policy_names[index] = policy_demand[1]
    for _, charge in ipairs(policy_demand[3]) do
      limit_names[index .. ':' .. charge[1]] = true
      if charge[2] ~= '' then key_names[hash_text(names.of[charge[1]] or '')] = true end
    end
    if names and names.fair then key_names[hash_text(names.fair)] = true end
  end
  return hash_text(table.concat(policy_names, '\n')) .. ' ' .. hash_text(join_sorted(limit_names)) .. ' ' ..
    join_sorted(key_names)
end

local function get_digests(demand)
  local digests = {}
  for _, policy_demand in ipairs(get_enforced(demand)) do
    for _, digest in ipairs(policy_demand[2]) do digests[digest] = true end
  end
  return digests
end

local function get_registry_key(demand)
  for _, policy_demand in ipairs(demand) do
    if not policy_demand[4] then return prefix .. 'layouts:' .. policy_demand[1] end
  end
  return prefix .. 'layouts:'
end

local function get_index_key(member, keys) return prefix .. 'layout:' .. member .. ':' .. keys end

local function get_members(demand)
  local key = get_registry_key(demand)
  cached_members[key] = cached_members[key] or call('SMEMBERS', key)
  return cached_members[key]
end

local function unregister_if_empty(demand, member)
  if call('EXISTS', get_index_key(member, ALL)) == 1 then return end
  call('SREM', get_registry_key(demand), member)
  cached_members[get_registry_key(demand)] = nil
end

-- The subqueue of `entry` now begins at `order`, or is empty. Sets `subqueue.layout`, which the caller stores.
local function update_index(entry, subqueue, order)
  local is_new = not subqueue.layout
  if is_new and not order then return end
  subqueue.layout = subqueue.layout or compute_layout(entry.entries)
  local member, indexed = entry.group .. ' ' .. subqueue.layout, get_digests(entry.entries)
  if next(indexed) then indexed[join_sorted(indexed)] = true end
  indexed[ALL] = true
  for keys in pairs(indexed) do
    local key = get_index_key(member, keys)
    if order then call('ZADD', key, core.whole(order), entry.lane) else call('ZREM', key, entry.lane) end
    if is_new then call('EXPIRE', key, TTL_SECONDS) end
  end
  if not order then return unregister_if_empty(entry.entries, member) end
  if is_new then
    local key = get_registry_key(entry.entries)
    if call('SADD', key, member) == 1 then cached_members[key] = nil end
    call('EXPIRE', key, TTL_SECONDS)
  end
end

-- Which indexes of `other_layout` may hold entries with the key of `demand`, and whether they surely do. Layouts
-- with no key name in common cannot be compared, so any of their entries may.
local function get_related_keys(demand, layout, other_layout)
  local key_names, other_key_names, digests = layout:match('%S*$'), other_layout:match('%S*$'), get_digests(demand)
  if key_names == other_key_names then return { [next(digests) and join_sorted(digests) or ALL] = true }, true end
  for key_name in key_names:gmatch('%x+') do
    if other_key_names:find(key_name, 1, true) then return digests, true end
  end
  return { [ALL] = true }, false
end

local function find_first_entry(demand, member, keys, ignored_ids)
  local key = get_index_key(member, keys)
  for _, subqueue_id in ipairs(call('ZRANGE', key, 0, MAX_SCAN_COUNT - 1)) do
    local entry_id, order = first(prefix .. 'lane:' .. subqueue_id)
    if not entry_id then
      call('ZREM', key, subqueue_id)
      unregister_if_empty(demand, member)
    elseif not ignored_ids[entry_id] then
      return entry_id, order
    end
  end
end

-- The oldest entry before `max_order` that may have the key of `demand` under another layout, among the scheduling
-- groups that `includes_group` accepts. Returns its id, and whether it surely has that key.
local function find_oldest_related(demand, layout, max_order, includes_group, ignored_ids)
  local oldest_id, is_same_key
  for _, member in ipairs(get_members(demand)) do
    local group, other_layout = member:match('^(%S+) (.*)')
    if other_layout ~= layout and other_layout:match('%S+') == layout:match('%S+') and includes_group(group) then
      local related_keys, is_certain = get_related_keys(demand, layout, other_layout)
      for keys in pairs(related_keys) do
        local entry_id, order = find_first_entry(demand, member, keys, ignored_ids)
        if entry_id and order < max_order then oldest_id, max_order, is_same_key = entry_id, order, is_certain end
      end
    end
  end
  return oldest_id, is_same_key
end

-- The entry of another layout that must start before `entry`, as `find_oldest_related` returns it.
local function find_predecessor(entry, read_subqueue, ignored_ids)
  if #get_members(entry.entries) < 2 then return nil end
  local layout = read_subqueue(entry.lane).layout
  if not layout then return nil end
  local function includes_group(group) return group == entry.group end
  return find_oldest_related(entry.entries, layout, entry.order, includes_group, ignored_ids)
end

-- Whether a task that is not in the wait queue could overtake an entry of another layout.
local function has_predecessor(demand, subqueue_id)
  local layout, level, is_outdated = compute_layout(demand), levels.level_of(subqueue_id), false
  for _, member in ipairs(get_members(demand)) do
    is_outdated = is_outdated or member:match(' (.*)') ~= layout and member:match(' (%S+)') == layout:match('%S+')
  end
  -- With one definition left, and no entry of another layout, later requests can skip this check.
  for _, policy_demand in ipairs(is_outdated and {} or get_enforced(demand)) do
    local key = prefix .. 'redefined:' .. policy_demand[1]
    if call('EXISTS', key) == 1 and call('HEXISTS', prefix .. 'policy:' .. policy_demand[1], 'sole') == 1 then
      call('PEXPIRE', key, math.min(call('PTTL', key), core.VOUCH / core.MS))
    end
  end
  local function includes_group(group) return levels.level_of(group) == level end
  return is_outdated and find_oldest_related(demand, layout, math.huge, includes_group, {}) ~= nil
end

-- Call with the definitions of a policy that are live, or were until now.
local function record_definitions(policy_name, definitions)
  local previous
  for _, definition in ipairs(definitions) do
    local names, parts = definition.names or { of = {} }, {}
    for limit in pairs(definition.rules) do parts[limit .. ':' .. (names.of[limit] or '')] = true end
    local layout = join_sorted(parts) .. ' ' .. tostring(names.fair)
    if previous and layout ~= previous then
      call('SET', prefix .. 'redefined:' .. policy_name, '', 'EX', TTL_SECONDS)
    end
    previous = layout
  end
end

return {
  update_index = update_index, find_predecessor = find_predecessor, has_predecessor = has_predecessor,
  record_definitions = record_definitions,
}
