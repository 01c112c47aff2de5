-- Stands before each script. It finds the two keys that the names on one server share:
--
--   marker   string when the server last lost data; lock-core's `recovery` has the format
--   expiries zset    "<ttl> <id> <lock>" for each entry, at its expiry. Redis never removes these, so
--                    one that is overdue shows an entry that a step of the clock may have ended early
--
-- `gate` is "<first> <has INFO> <recovery_wait or -> <how the keys start>", or empty to do without.

local keys, args, call, format, match = KEYS, ARGV, redis.call, string.format, string.match
local marker_key, expiries_key, marker, has_info, set_wait

-- The keys are numbered, and a shard uses the first pair that it has. Where a script may use only the
-- slot of its own keys, each lock has a pair.
local function find_marker(gate, lock)
  if marker_key then return end
  local first, start, tag
  first, has_info, set_wait, start = match(gate, '^(%d+) (%d) (%S+) (.*)')
  set_wait = tonumber(set_wait)
  for number = first, first + 255 do
    tag = start .. number
    marker = redis.pcall('GET', tag .. '}:marker')
    if type(marker) ~= 'table' or not string.find(marker.err, 'local') then break end
  end
  if type(marker) == 'table' then
    tag = match(start, '^[^{]*{') .. lock
    marker = redis.pcall('GET', tag .. '}:marker')
  end
  marker_key, expiries_key = tag .. '}:marker', tag .. '}:expiries'
end

-- Whether the marker is up to date, and no expiry is overdue. It changes nothing.
local function has_lost_nothing(now)
  if type(marker) ~= 'string' then return false end
  local overdue = redis.pcall('ZRANGEBYSCORE', expiries_key, '-inf', now, 'LIMIT', '0', '1')
  if overdue.err or overdue[1] then return false end
  if has_info == '0' then return true end
  local replication, stats = redis.pcall('INFO', 'replication'), redis.pcall('INFO', 'stats')
  local id, evictions = match(marker, '^%S+ (%x+):(%d+) ')
  return id ~= nil and type(replication) == 'string' and type(stats) == 'string'
    and string.find(replication, '\nmaster_replid:' .. id, 1, true) ~= nil
    and string.find(stats, '\nevicted_keys:' .. evictions .. '\r', 1, true) ~= nil
end

-- Whether a client with `ttl` may use a grant without asking further. If not, it runs review.lua.
local is_reviewed, since, wait, longest, cause
local function is_safe(sequence, ttl, now, own_wait)
  if not is_reviewed and has_lost_nothing(format('%.0f', now)) then
    since, wait, longest, cause = match(marker, '^%S+ %S+ (%d+) (%d+) (%d+) (%a+) ')
    since, wait, longest = tonumber(since), tonumber(wait), tonumber(longest)
  end
  is_reviewed = true
  if not since or longest < ttl then return false end
  local length = (cause == 'start' or cause == 'failover') and own_wait or math.max(wait, ttl)
  return sequence >= (since + length) * 1000
end

