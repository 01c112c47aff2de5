-- Stores what the client has made of its last look, and looks again.
--
-- KEYS  the first one is on the shard that is meant
-- ARGV  the gate, a channel, how many overdue expiries to return, and the locks whose expiries to return
--       in any case; the marker that was read and the one to replace it; then pairs of an overdue
--       expiry and what is to replace it, if anything
--
-- Returns the time, the marker, some lines of INFO, and the overdue expiries, each followed by its time.

local FIELDS = {
  'run_id', 'uptime_in_seconds', 'master_replid', 'master_replid2', 'connected_slaves',
  'repl_backlog_active', 'evicted_keys', 'maxmemory', 'maxmemory_policy', 'aof_enabled',
  'cmdstat_flushall', 'cmdstat_flushdb', 'cmdstat_swapdb',
  'cmdstat_replicaof', 'cmdstat_slaveof', 'cmdstat_failover', 'cmdstat_cluster|failover',
}
local MARKER_LIFETIME = 30 * 24 * 3600 * 1000

local channel, limit, locks, expected, replacement = unpack(args, 2, 6)
local time = call('TIME')
local micros = time[1] .. string.sub('00000' .. time[2], -6)
local now = string.sub(micros, 1, -4)

find_marker(args[1], keys[1])
if type(marker) == 'table' then return marker end

-- A full server refuses a script only if its first write can grow memory.
if replacement ~= '' or #args > 6 then call('ZREM', expiries_key, '') end

if replacement ~= '' and (marker or '') == expected then
  call('SET', marker_key, replacement, 'PX', format('%.0f', MARKER_LIFETIME))
  -- The other clients know which TTLs were in use.
  if not marker then redis.pcall('PUBLISH', channel, 'lost') end
  marker = replacement
end

for at = 7, #args, 2 do
  local expiry = tonumber(call('ZSCORE', expiries_key, args[at]))
  if expiry and expiry <= now + 0 then
    if args[at + 1] ~= '' then call('ZADD', expiries_key, format('%.0f', expiry), args[at + 1]) end
    call('ZREM', expiries_key, args[at])
  end
end

local info, lines = redis.pcall('INFO'), {}
if type(info) == 'string' then
  local commands = redis.pcall('INFO', 'commandstats')
  info = type(commands) == 'string' and info .. commands or info
  for _, field in ipairs(FIELDS) do
    local at = string.find(info, '\n' .. field .. ':', 1, true)
    lines[#lines + 1] = at and match(info, '[^\r]*', at + 1)
  end
end

local overdue = call('ZRANGEBYSCORE', expiries_key, '-inf', now, 'WITHSCORES', 'LIMIT', '0', limit)
if #overdue == 2 * limit and locks ~= '' then
  local is_wanted = {}
  for lock in string.gmatch(locks, '%S+') do is_wanted[lock] = true end
  local rest = call('ZRANGEBYSCORE', expiries_key, '-inf', now, 'WITHSCORES', 'LIMIT', limit, '-1')
  for at = 1, #rest, 2 do
    if is_wanted[match(rest[at], '^%S+ %S+ (%S+)') or ''] then
      overdue[#overdue + 1], overdue[#overdue + 2] = rest[at], rest[at + 1]
    end
  end
end
return { micros, marker, table.concat(lines, '\n'), overdue }
