-- Locates the boundary of a one-second window, whose reset is always rounded up to 1.
-- A response that reports N calls used bounds the start of its window: at most N of our calls were made since then.
-- For a fixed window these intervals overlap modulo one second. For a bucket they do not.
--
-- The state has the intersection so far (`earliest`, `latest`), the admission times of its first and latest call
-- (`first_at`, `last_at`), and `drift`, a decaying sum of the shifts that were needed to keep it non-empty.
local core = require('core')
local MS, SECOND = core.MS, core.SECOND
local abs, ceil, exp, floor, min, max = math.abs, math.ceil, math.exp, math.floor, math.min, math.max

local MAX_DRIFT = 150 * MS -- covers network jitter, and a window that starts at its first call
local MAX_INTERVAL = 700 * MS -- a wider interval could overlap the intersection at both ends
local MIN_DURATION = 1500 * MS -- of consistent responses, before the boundary is used
local TIMEOUT = 10 * SECOND

-- Returns `state` after a call that was admitted at `at`, in a window that started after `earliest`.
local function update(state, earliest, at)
  if at - earliest > MAX_INTERVAL then return state end
  local initial = { earliest = earliest, latest = at, first_at = at, last_at = at, drift = 0 }
  if not state or at > state.last_at + TIMEOUT then return initial end
  local offset = floor((state.earliest + state.latest - earliest - at) / 2 / SECOND + 0.5) * SECOND
  local lower, upper = earliest + offset, at + offset
  local shift = max(0, lower - state.latest) + min(0, upper - state.earliest)
  state.drift = state.drift * exp(min(0, state.last_at - at) / SECOND) + abs(shift)
  if state.drift > MAX_DRIFT then return initial end
  state.earliest, state.latest = max(state.earliest + shift, lower), min(state.latest + shift, upper)
  state.last_at = max(state.last_at, at)
  return state
end

-- Returns the end of the window of a call that was admitted at `at`, or nil if the boundary is unknown.
local function get_window_end(state, at)
  if not state or state.last_at < state.first_at + MIN_DURATION or at > state.last_at + TIMEOUT then return nil end
  local boundary = floor((state.earliest + state.latest) / 2)
  return boundary + ceil((at + 1 - boundary) / SECOND) * SECOND
end

return { update = update, get_window_end = get_window_end }
