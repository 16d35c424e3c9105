-- Makes a bucket with several rules (see stacks.lua) look like one with a single algorithm.
local core = require('core')
local algorithm_of = require('algorithms')
local overuse = require('overuse')
local rules = require('rules')
local min, max = math.min, math.max

local function combine(b, texts)
  local layers, capacity, max_capacity = {}, math.huge, 0
  b.s.others = b.s.others or {}
  for i, text in ipairs(texts) do
    local r = rules.parse(text)
    if i > 1 then b.s.others[text] = b.s.others[text] or {} end
    layers[i] = { r = r, s = i > 1 and b.s.others[text] or b.s, algorithm = algorithm_of(r.kind) }
    if i <= texts.binding then capacity = min(capacity, r.capacity) end
    max_capacity = max(max_capacity, r.capacity)
  end
  local all = {}

  -- Calls a method of the first `count` layers, and folds their answers.
  local function ask(method, count, fold, t, ...)
    local answer
    for i = 1, count do
      local layer = layers[i]
      local one = layer.algorithm[method](layer.r, layer.s, max(t, layer.s.last or t), ...)
      answer = fold and fold(answer or one, one)
    end
    return answer
  end

  function all.earliest(_, _, t, cost)
    if cost > capacity then return t + core.SECOND end -- it waits for a rule to change; see oversized.lua
    return ask('earliest', texts.binding, max, t, cost)
  end

  function all.take(_, _, t, cost)
    ask('take', texts.binding, nil, t, cost)
    for i = 2, texts.binding do layers[i].s.last = max(t, layers[i].s.last or t) end
    for i = texts.binding + 1, #layers do overuse.count(layers[i].r, layers[i].s, t, cost, true) end
  end

  function all.left(_, _, t) return ask('left', texts.binding, min, t) end
  function all.full(_, _, t) return ask('full', texts.binding, max, t) end
  function all.refund(_, _, t, at, amount) ask('refund', #layers, nil, t, at, amount) end
  function all.idle() return ask('idle', #layers, max, 0) end

  b.algorithm, b.r.capacity, b.max_capacity = all, capacity, max_capacity
end

return { combine = combine }
