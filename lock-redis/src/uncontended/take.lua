-- Gives each name an exclusive holder, if nobody holds, waits for or watches any of them. Returns
-- the sequence that they all get, or 0 if it has taken none. protocol.lua describes the keys.
--
-- KEYS  every lock, then every entries key, then every counter
-- ARGV  the TTL, not_after and the gate; then an id and a record for each name

local ttl, not_after, gate = args[1], args[2], args[3]
local count = (#args - 3) / 2

local time = call('TIME')
local text = time[1] .. string.sub('00000' .. time[2], -6)
local sequence = text + 0
if sequence > not_after + 0 or call('EXISTS', unpack(keys, 1, 2 * count)) > 0 then return 0 end
if gate ~= '' then
  find_marker(gate, keys[1])
  if not is_safe(sequence, ttl, text, tonumber(set_wait)) then return 0 end
end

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

local leases, expiry = {}, format('%.0f', string.sub(text, 1, -4) + ttl)
for n = 1, count do
  local id = args[2 * n + 2]
  call('SET', keys[n], 'lock-any/1 ' .. id .. ' ' .. text .. ' ' .. args[2 * n + 3], 'PX', ttl)
  leases[2 * n - 1], leases[2 * n] = expiry, ttl .. ' ' .. id .. ' ' .. keys[n]
end
if gate ~= '' then call('ZADD', leases_key, unpack(leases)) end
return sequence
