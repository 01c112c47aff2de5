-- Removes each name's exclusive holder, if all are who the caller says and nobody waits for or
-- watches any of the names. Returns 0 if it has removed none. protocol.lua describes the keys.
--
-- KEYS  every lock, then every entries key, then the marker and the leases if the client uses them
-- ARGV  the TTL, and then each holder's id

local keys, args, call = KEYS, ARGV, redis.call
local count, leases = #args - 1, {}

if call('EXISTS', unpack(keys, count + 1, 2 * count)) > 0 then return 0 end
for n = 1, count do
  local value, start = redis.pcall('GET', keys[n]), 'lock-any/1 ' .. args[n + 1] .. ' '
  if type(value) ~= 'string' or string.sub(value, 1, #start) ~= start then return 0 end
  leases[n] = args[1] .. ' ' .. args[n + 1] .. ' ' .. keys[n]
end
if #keys > 2 * count then redis.pcall('ZREM', keys[#keys], unpack(leases)) end
return call('DEL', unpack(keys, 1, count))
