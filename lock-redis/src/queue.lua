-- The queue protocol. One call runs a batch of operations, each on the five keys of its name:
--
--   lock     string  "lock-any/1 <id> <sequence> <record>" for an exclusive holder, GROUP while
--                    shared or permit holders have it, and anything else for another library
--   queue    zset    every other entry's id: waiters at their sequence, members at its negative
--   entries  hash    id -> "<expiry> <ttl> <sequence> <mode> <w|h> <channel> <record>"
--   members  zset    the group's ids, at their expiry
--   counter  string  the last sequence
--
-- ARGV is ttl and channel, and then verb, id and record for each operation; the verb of a join is
-- its mode. An entry that holds gets its sequence as the reply, one that waits "<sequence> <wait>",
-- and one that is gone 0. Lua would print only 14 of a sequence's 16 digits, so it is kept as text.

local call, clock = redis.call, nil

-- The time of this call, in microseconds.
local function micros()
  if not clock then
    local time = call('TIME')
    clock = time[1] .. string.sub('00000' .. time[2], -6)
  end
  return clock
end

-- The clock keeps sequences rising when the counter has expired or been lost.
local function next_sequence(counter, ttl)
  local sequence = micros()
  local last = tonumber(call('SET', counter, sequence, 'PX', ttl, 'GET'))
  if last and last >= sequence + 0 and last < 2 ^ 53 then
    sequence = string.format('%.0f', last + 1)
    call('SET', counter, sequence, 'PXAT', math.ceil(last / 1000) + ttl)
  end
  return sequence
end

-- What most operations are: an exclusive join or release, among exclusive entries that are alive.
-- It does what the rest of this file would, and returns nothing in any other case. It comes first
-- because Redis builds each function anew on every call, which costs as much as the commands do.
local function shortcut(keys, at, ttl, channel, verb, id, record)
  local lock, queue, entries, own = keys[at], keys[at + 1], keys[at + 2], 'lock-any/1 ' .. id .. ' '
  if verb == 'x' then
    local sequence = next_sequence(keys[at + 4], ttl)
    local left = call('PTTL', queue)
    if left == -2 and call('SET', lock, own .. sequence .. ' ' .. record, 'NX', 'PX', ttl) then
      return sequence + 0
    end
    local owner = string.match(call('GET', lock) or '', '^lock%-any/1 (%x+) %d+ ')
    local wait, lifetime = call('PTTL', lock), ttl + 0
    if not owner or owner == id or wait < 0 then return end
    local expiry = string.format('%.0f', string.sub(micros(), 1, -4) + lifetime)
    local entry = expiry .. ' ' .. ttl .. ' ' .. sequence .. ' x w ' .. channel .. ' ' .. record
    if call('ZADD', queue, 'NX', sequence, id) == 0 then return end
    if left < lifetime then call('PEXPIRE', queue, 2 * lifetime) end
    call('HSET', entries, id, entry)
    if call('PTTL', entries) < lifetime then call('PEXPIRE', entries, 2 * lifetime) end
    return string.format('%s %d', sequence, wait + 1)
  elseif verb == 'leave' and string.sub(call('GET', lock) or '', 1, #own) == own then
    if call('EXISTS', queue) == 0 then return call('DEL', lock) end
    local heir = call('ZRANGE', queue, '0', '0')[1]
    local expiry, its_ttl, sequence, wakes, its_record =
      string.match(call('HGET', entries, heir) or '', '^(%d+) (%d+) (%d+) x w (%S+) (.*)')
    if not expiry or expiry - micros() / 1000 <= its_ttl / 2 then return end
    call('ZREM', queue, heir)
    call('HDEL', entries, heir)
    local grant = heir .. ' ' .. sequence
    call('SET', lock, 'lock-any/1 ' .. grant .. ' ' .. its_record, 'PXAT', expiry)
    redis.pcall('PUBLISH', wakes, grant)
    return 1
  end
end

-- A lone operation's reply is not wrapped in an array.
local keys, args = KEYS, ARGV
local count, replies, finished = (#args - 2) / 3, {}, true
for n = 1, count do
  local ok, reply = pcall(shortcut, keys, n * 5 - 4, args[1], args[2], unpack(args, n * 3, n * 3 + 2))
  replies[n] = ok and reply or false
  finished = finished and replies[n]
end
if finished then return count == 1 and replies[1] or replies end

local GONE = 0
local GROUP = 'lock-any/1 group'
local FOREIGN_POLL = 200
local format, ttl, channel = string.format, tonumber(args[1]), args[2]
local lock, queue, entries, members, counter
local now = tonumber(string.sub(micros(), 1, -4))

local function take(id, sequence, record, lifetime)
  local value = 'lock-any/1 ' .. id .. ' ' .. sequence .. ' ' .. record
  return call('SET', lock, value, 'NX', 'PX', lifetime) and value
end

-- The lock's value, or false. A key of another type blocks like a foreign holder.
local function occupant()
  local value = redis.pcall('GET', lock)
  if type(value) ~= 'table' then return value end
  if not string.find(value.err, 'WRONGTYPE') then error(value) end
  return ''
end

-- The id, sequence and record of an exclusive holder of ours.
local function holder(value)
  return string.match(value or '', '^lock%-any/1 (%x+) (%d+) (.*)')
end

local function outlive(key, lifetime, slack)
  if call('PTTL', key) < lifetime then call('PEXPIRE', key, lifetime + slack) end
end

-- An entry of the queue that is alive. A member is alive only while the lock is its group's.
local function load(id, value)
  local expiry, own_ttl, sequence, mode, state, wakes, record =
    string.match(call('HGET', entries, id) or '', '^(%d+) (%d+) (%d+) (%w+) ([wh]) (%S+) (.*)')
  if not expiry or tonumber(expiry) <= now or (state == 'h' and value ~= GROUP) then return nil end
  return { expiry = tonumber(expiry), ttl = own_ttl, sequence = sequence, mode = mode,
           held = state == 'h', channel = wakes, record = record }
end

local function save(id, entry)
  local lifetime = entry.expiry - now
  call('HSET', entries, id, format('%.0f %s %s %s %s %s ', entry.expiry, entry.ttl,
    entry.sequence, entry.mode, entry.held and 'h' or 'w', entry.channel) .. entry.record)
  outlive(entries, lifetime, ttl)
  outlive(queue, lifetime, ttl)
  if entry.held then
    call('ZADD', members, entry.expiry, id)
    outlive(members, lifetime, ttl)
    outlive(lock, lifetime, 0)
  end
end

local function remove(id, may_be_member)
  call('ZREM', queue, id)
  call('HDEL', entries, id)
  if may_be_member then call('ZREM', members, id) end
end

local function limit_of(mode)
  return tonumber(string.sub(mode, 2)) or 2 ^ 32
end

-- Drops the group's dead members, and the group with its last. Returns how many are left.
local function prune_group()
  for _, id in ipairs(call('ZRANGEBYSCORE', members, '-inf', now)) do remove(id, true) end
  local left = call('ZCOUNT', queue, '-inf', 0)
  if left > 0 or call('EXISTS', members) == 1 then return left, GROUP end
  call('DEL', lock)
  return 0, false
end

-- Has every waiting client look again, because the entry in their way may expire sooner than
-- they expect.
local function nudge(value)
  local told = {}
  for _, id in ipairs(call('ZRANGEBYSCORE', queue, 0, '+inf')) do
    local entry = load(id, value)
    if entry and not told[entry.channel] then
      told[entry.channel] = true
      redis.pcall('PUBLISH', entry.channel, id)
    end
  end
end

-- Grants what the rule allows, and tells each new holder's client. The lock lives only as long as
-- its new holder would have, so clients that die together cost one TTL. Returns the lock's value,
-- whether `caller` was granted, and the soonest expiry among the waiters that were passed over.
local function advance(value, caller)
  if value and value ~= GROUP then return value end
  local rank, passed = 0, 0
  if value then rank, value = prune_group() end
  local granted, any_granted, overdue, soonest
  while true do
    local at = format('%d', rank)
    local id = call('ZRANGE', queue, at, at)[1]
    if not id then break end
    local entry = load(id, value)
    if not entry then
      remove(id, true)
    else
      local lifetime, exclusive = entry.expiry - now, entry.mode == 'x'
      local ahead = exclusive and rank or passed + call('ZCOUNT', queue, '-' .. entry.sequence, 0)
      overdue = overdue or lifetime < entry.ttl / 2
      if exclusive and not value and ahead == 0 then
        value = take(id, entry.sequence, entry.record, format('%d', lifetime))
        remove(id)
      elseif not exclusive and ahead < limit_of(entry.mode) then
        if not value then call('SET', lock, GROUP, 'NX', 'PX', lifetime) end
        value, entry.held = GROUP, true
        call('ZADD', queue, '-' .. entry.sequence, id)
        save(id, entry)
      else
        soonest = math.min(soonest or entry.expiry, entry.expiry)
        if exclusive or ahead >= (tonumber(call('HGET', entries, 'widest')) or 2 ^ 32) then break end
        passed, entry = passed + 1, nil
      end
      if entry then
        any_granted, granted = true, granted or id == caller
        -- A user without channels may not publish, and a script cannot be rolled back.
        if id ~= caller then redis.pcall('PUBLISH', entry.channel, id .. ' ' .. entry.sequence) end
        if exclusive then break end
      end
      rank = rank + 1
    end
  end
  if any_granted and overdue then nudge(value) end
  return value, granted, soonest
end

-- A waiter also learns in how many milliseconds to look again: an expiry publishes nothing.
local function standing(id, sequence, value)
  local value, granted, soonest = advance(value, id)
  if granted then return tonumber(sequence) end
  local wait = value and call('PTTL', lock) or ttl
  if value == GROUP then
    local first = tonumber(call('ZRANGE', members, 0, 0, 'WITHSCORES')[2])
    wait = math.min(wait, (first or math.huge) - now, (soonest or math.huge) - now)
  elseif not holder(value) and (wait < 0 or wait > FOREIGN_POLL) then
    wait = FOREIGN_POLL
  end
  return format('%s %.0f', sequence, wait < 0 and FOREIGN_POLL or wait + 1)
end

-- Extends the entry and says where it stands. Given a record, it stores that too.
local function renew(id, record, value)
  local owner, sequence = holder(value)
  if owner == id then
    if record then
      call('SET', lock, 'lock-any/1 ' .. id .. ' ' .. sequence .. ' ' .. record, 'PX', ttl)
    else
      call('PEXPIRE', lock, ttl)
    end
    return tonumber(sequence)
  end
  local entry = call('ZSCORE', queue, id) and load(id, value)
  if not entry then return nil end
  -- A full server refuses a script only if its first write can grow memory, which this cannot.
  call('PEXPIRE', entries, math.max(call('PTTL', entries), ttl))
  entry.expiry, entry.record = now + ttl, record or entry.record
  save(id, entry)
  return entry.held and tonumber(entry.sequence) or standing(id, entry.sequence, value)
end

local function join(id, mode, record)
  local value = occupant()
  local known = renew(id, nil, value)
  if known then return known end
  local sequence = next_sequence(counter, args[1])
  call('ZADD', queue, sequence, id)
  -- The widest limit in the queue tells `advance` when it can stop looking.
  if mode ~= 'x' and limit_of(mode) > (tonumber(call('HGET', entries, 'widest')) or 0) then
    call('HSET', entries, 'widest', limit_of(mode))
  end
  save(id, { expiry = now + ttl, ttl = args[1], sequence = sequence, mode = mode, channel = channel, record = record })
  return standing(id, sequence, value)
end

-- Given a record, it removes the entry only if it still has that record.
local function leave(id, record)
  local value = occupant()
  local owner, _, stored = holder(value)
  local entry = owner ~= id and load(id, value)
  local found = owner == id or entry
  if record and record ~= (entry and entry.record or found and stored) then return GONE end
  if owner == id then
    call('DEL', lock)
    value = false
  else
    remove(id, true)
  end
  -- The entry has left, even if the rest of the queue is garbage.
  pcall(advance, value)
  return found and 1 or GONE
end

local function read()
  local value, found = advance(occupant()), {}
  if value and value ~= GROUP then
    local id, sequence, record = holder(value)
    found[1] = { id or '', sequence or '0', 'x', record or '' }
  end
  for _, id in ipairs(call('ZRANGE', queue, 0, -1)) do
    local entry = load(id, value)
    if entry then found[#found + 1] = { id, entry.sequence, entry.mode, entry.record } end
  end
  return found
end

local function run(verb, id, record)
  if verb == 'leave' then return leave(id) end
  if verb == 'renew' then return renew(id, nil, occupant()) or GONE end
  if verb == 'amend' then return renew(id, record, occupant()) or GONE end
  if verb == 'evict' then return leave(id, record) end
  if verb == 'read' then return read() end
  return join(id, verb, record)
end

-- One name's trouble does not fail the others: its reply is "!" and the error's text.
for n = 1, count do
  if not replies[n] then
    lock, queue, entries, members, counter = unpack(keys, n * 5 - 4, n * 5)
    local ok, reply = pcall(run, unpack(args, n * 3, n * 3 + 2))
    replies[n] = ok and reply or '!' .. tostring(type(reply) == 'table' and reply.err or reply)
  end
end
return count == 1 and replies[1] or replies
