-- Gives each name an exclusive holder, if nobody holds, waits for or watches any of them. Returns
-- the sequence that they all get, or 0 if it has taken none. protocol.lua describes the keys.
--
-- KEYS  every lock, then every entries key, then every counter
-- ARGV  for each name what stands before and after the sequence; then the TTL and not_after

local keys, args, call = KEYS, ARGV, redis.call
local count = #keys / 3
local ttl, not_after = args[2 * count + 1], args[2 * count + 2]

local time = call('TIME')
local text = time[1] .. string.sub('00000' .. time[2], -6)
local sequence = text + 0
if sequence > not_after + 0 or call('EXISTS', unpack(keys, 1, 2 * count)) > 0 then return 0 end

for n = 1, count do
  local counter = keys[2 * count + n]
  local last_text = call('SET', counter, text, 'PX', ttl, 'GET')
  local last = tonumber(last_text)
  -- The clock has stepped back, or a name comes twice. The counter must not fall.
  if last and last >= sequence and last < 2 ^ 53 then
    call('SET', counter, last_text, 'PXAT', math.ceil(last / 1000) + ttl)
    return 0
  end
end
for n = 1, count do
  call('SET', keys[n], args[2 * n - 1] .. text .. args[2 * n], 'PX', ttl)
end
return sequence
