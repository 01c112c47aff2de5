-- Removes each name's exclusive holder, if all are who the caller says and nobody waits for or
-- watches any of the names. Returns 0 if it has removed none. protocol.lua describes the keys.
--
-- KEYS  every lock, then every entries key
-- ARGV  how each lock's value starts

local keys, args, call = KEYS, ARGV, redis.call
local count = #args

if call('EXISTS', unpack(keys, count + 1)) > 0 then return 0 end
for n = 1, count do
  local value = redis.pcall('GET', keys[n])
  if type(value) ~= 'string' or string.sub(value, 1, #args[n]) ~= args[n] then return 0 end
end
return call('DEL', unpack(keys, 1, count))
