-- The queue protocol. It follows prelude.lua, which has `keys`, `args` and `call` for Redis's own, and
-- `is_safe`, which says whether the server is known to have lost nothing.
--
-- One call runs a batch of operations, each on the five keys of its name:
--
--   lock     string  HOLDER and the record for an exclusive holder, GROUP while shared or permit
--                    holders have it, and anything else for another library
--   queue    zset    every other entry's id: waiters at their sequence, members at its negative
--   entries  hash    id -> ENTRY and the record; also the fields widest, passed and watchers
--   members  zset    the group's ids, at their expiry
--   counter  string  the last sequence
--
-- An entry that holds gets its sequence as the reply, one that waits "<sequence> <wait>", and one
-- that is gone 0. The sequence is negative if the client must run review.lua before it uses the grant.
-- Lua would print only 14 of a sequence's 16 digits, so it is kept as text.

-- ARGV has these, and then verb, id and record for each operation. The verb of a join is its mode.
local ttl_text, channel, not_after, gate = args[1], args[2], args[3], args[4]

-- id, sequence
local HOLDER, HOLDER_PATTERN = 'lock-any/1 %s %s ', '^lock%-any/1 (%x+) (%d+) (.*)'
local OWNER_PATTERN = '^lock%-any/1 (%x+) %d+ '
-- expiry, ttl, sequence, mode, w(aits) or h(olds), channel
local ENTRY, ENTRY_PATTERN = '%.0f %s %s %s %s %s ', '^(%d+) (%d+) (%d+) (%w+) ([wh]) (%S+) (.*)'

-- The time of this call: in microseconds, as text and as a number, and in milliseconds.
local time = call('TIME')
local micros_text = time[1] .. string.sub('00000' .. time[2], -6)
local micros, count, ttl = micros_text + 0, (#args - 4) / 3, tonumber(ttl_text)
local now = math.floor(micros / 1000)
-- The client may have given its session up, and nobody would release what this took or extended.
local is_late = count > 0 and micros > not_after + 0

-- The clock keeps sequences rising when the counter has expired or been lost.
local function next_sequence(counter)
  local sequence = micros_text
  local last = tonumber(call('SET', counter, sequence, 'PX', ttl_text, 'GET'))
  if last and last >= micros and last < 2 ^ 53 then
    sequence = format('%.0f', last + 1)
    call('SET', counter, sequence, 'PXAT', math.ceil(last / 1000) + ttl)
  end
  return sequence
end

-- Tells a waiter of its grant. With the word "safe" it need not look for itself. A user without
-- channels may not publish, and a script cannot be rolled back.
local function announce(to, id, sequence, its_ttl)
  if gate ~= '' then find_marker(gate, keys[1]) end
  local safe = has_info == '1' and is_safe(sequence + 0, its_ttl + 0, now)
  redis.pcall('PUBLISH', to, id .. ' ' .. sequence .. (safe and ' safe' or ''))
end

-- Keeps the expiries in step with what the operations did, and negates the grants that are not safe.
local function finish(replies)
  local renewed, left, expiry = {}, {}, nil
  if gate ~= '' then find_marker(gate, keys[1]) end
  for n = 1, gate == '' and 0 or count do
    local verb, reply = args[n * 3 + 2], replies[n]
    local element = ttl_text .. ' ' .. args[n * 3 + 3] .. ' ' .. keys[n * 5 - 4]
    local holds = type(reply) == 'number' and reply > 0
    if verb == 'leave' or verb == 'detach' then
      -- An entry that has expired stays there, since its holder may still be winding up.
      local its_expiry = reply == 0 and tonumber(redis.pcall('ZSCORE', expiries_key, element))
      if holds or its_expiry and its_expiry * 1000 > micros then left[#left + 1] = element end
    elseif holds or type(reply) == 'string' and string.sub(reply, 1, 1) ~= '!' then
      local may_grant = verb == 'x' or verb == 'renew' or match(verb, '^[sp]%d*$')
      if may_grant or verb == 'touch' or verb == 'update' then
        expiry = expiry or format('%.0f', now + ttl)
        renewed[#renewed + 1], renewed[#renewed + 2] = expiry, element
      end
      if may_grant and holds and not is_safe(reply, ttl, now, set_wait) then replies[n] = -reply end
    end
  end
  if renewed[1] then redis.pcall('ZADD', expiries_key, unpack(renewed)) end
  if left[1] then redis.pcall('ZREM', expiries_key, unpack(left)) end
  -- A lone operation's reply is not wrapped in an array.
  return count == 1 and replies[1] or replies
end

-- Whether nobody waits for or watches any name of this call. One look serves them all.
local all_entries = {}
for n = 1, count do all_entries[n] = keys[n * 5 - 2] end
local are_quiet = count > 0 and call('EXISTS', unpack(all_entries)) == 0

-- What most operations are: an exclusive entry's join, `touch` or leave, among exclusive entries that
-- are alive. It does what the rest of this file would, and returns nothing in any other case. It comes
-- first because Redis builds each function anew on every call, which costs as much as the commands.
local function exclusive(at, verb, id, record)
  local lock, queue, entries = keys[at], keys[at + 1], keys[at + 2]
  if verb == 'leave' then
    if match(call('GET', lock) or '', OWNER_PATTERN) ~= id then return end
    if are_quiet or count > 1 and call('EXISTS', entries) == 0 then return call('DEL', lock) end
    local successor = call('ZRANGE', queue, '0', '0')[1] or ''
    local expiry, its_ttl, sequence, mode, _, wakes, its_record =
      match(call('HGET', entries, successor) or '', ENTRY_PATTERN)
    if mode ~= 'x' or expiry - now <= its_ttl / 2 then return end
    if call('HGET', entries, 'watchers') then return end
    call('ZREM', queue, successor)
    call('HDEL', entries, successor)
    call('SET', lock, format(HOLDER, successor, sequence) .. its_record, 'PXAT', expiry)
    announce(wakes, successor, sequence, its_ttl)
    return 1
  elseif is_late then
    return
  elseif verb == 'touch' then
    local owner, sequence = match(call('GET', lock) or '', HOLDER_PATTERN)
    if owner ~= id then return end
    call('PEXPIRE', lock, ttl_text)
    return sequence + 0
  elseif verb == 'x' then
    local sequence = next_sequence(keys[at + 4])
    if (are_quiet or count > 1 and call('EXISTS', entries) == 0)
      and call('SET', lock, 'lock-any/1 ' .. id .. ' ' .. sequence .. ' ' .. record, 'NX', 'PX', ttl_text) then
      return sequence + 0
    end
    local owner, wait = match(call('GET', lock) or '', OWNER_PATTERN), call('PTTL', lock)
    if not owner or owner == id or wait < 0 then return end
    if call('ZADD', queue, 'NX', sequence, id) == 0 then return end
    are_quiet = false
    if call('PTTL', queue) < ttl then call('PEXPIRE', queue, 2 * ttl) end
    call('HSET', entries, id, format(ENTRY, now + ttl, ttl_text, sequence, 'x', 'w', channel) .. record)
    if call('PTTL', entries) < ttl then call('PEXPIRE', entries, 2 * ttl) end
    return format('%s %.0f', sequence, wait + 1)
  end
end

-- Once an operation is left to the rest of this file, so are the later ones on its lock, to keep their order.
local replies, deferred = {}, {}
for n = 1, count do
  local at = n * 5 - 4
  if not deferred[keys[at]] then
    local ok, reply = pcall(exclusive, at, args[n * 3 + 2], args[n * 3 + 3], args[n * 3 + 4])
    replies[n] = ok and reply
  end
  if not replies[n] then replies[n], deferred[keys[at]] = false, true end
end
if not next(deferred) then return finish(replies) end

local GONE = 0
local GROUP = 'lock-any/1 group'
local FOREIGN_POLL = 200
local lock, queue, entries, members, counter

-- The lock's value, or false. A key of another type blocks like a foreign holder.
local function occupant()
  local value = redis.pcall('GET', lock)
  if type(value) ~= 'table' then return value end
  if not string.find(value.err, 'WRONGTYPE') then error(value) end
  return ''
end

local function outlive(key, lifetime, slack)
  if call('PTTL', key) < lifetime then call('PEXPIRE', key, format('%.0f', lifetime + slack)) end
end

-- An entry that is alive, or nil. A member is alive only while the lock is its group's.
local function load(id, value)
  local owner, sequence, record = match(value or '', HOLDER_PATTERN)
  if owner == id then return { sequence = sequence, record = record, held = true, in_lock = true } end
  local expiry, its_ttl, sequence, mode, state, wakes, record =
    match(call('HGET', entries, id) or '', ENTRY_PATTERN)
  if not expiry or tonumber(expiry) <= now or (state == 'h' and value ~= GROUP) then return nil end
  return { expiry = tonumber(expiry), ttl = its_ttl, sequence = sequence, mode = mode,
           held = state == 'h', channel = wakes, record = record }
end

local function save(id, entry)
  local lifetime = entry.expiry - now
  if entry.in_lock then
    local value = format(HOLDER, id, entry.sequence) .. entry.record
    call('SET', lock, value, 'PX', format('%.0f', lifetime))
    return value
  end
  call('HSET', entries, id, format(ENTRY, entry.expiry, entry.ttl, entry.sequence, entry.mode,
    entry.held and 'h' or 'w', entry.channel) .. entry.record)
  outlive(entries, lifetime, ttl)
  outlive(queue, lifetime, ttl)
  if entry.held then
    call('ZADD', members, entry.expiry, id)
    outlive(members, lifetime, ttl)
    outlive(lock, lifetime, 0)
  end
end

local function remove(id)
  call('ZREM', queue, id)
  call('HDEL', entries, id)
  call('ZREM', members, id)
end

local function limit_of(mode)
  return tonumber(string.sub(mode, 2)) or 2 ^ 32
end

local function publish(to, message)
  redis.pcall('PUBLISH', to, message)
end

-- Each watcher is told once, and signs up again if it still cares.
local function tell_watchers()
  local watchers = call('HGET', entries, 'watchers')
  if not watchers then return end
  call('HDEL', entries, 'watchers')
  for to, id in string.gmatch(watchers, '(%S+) (%x+),') do publish(to, id) end
end

-- Has every waiting client look again, because the entry in their way may expire sooner than
-- they expect.
local function wake_waiters(value)
  local told = {}
  for _, id in ipairs(call('ZRANGEBYSCORE', queue, 0, '+inf')) do
    local entry = load(id, value)
    if entry and entry.channel and not told[entry.channel] then
      told[entry.channel] = true
      publish(entry.channel, id)
    end
  end
end

-- Drops the group's dead members, and the group with its last. Returns how many are left.
local function prune_group()
  for _, id in ipairs(call('ZRANGEBYSCORE', members, '-inf', now)) do remove(id) end
  local left = call('ZCOUNT', queue, '-inf', 0)
  if left > 0 or call('EXISTS', members) == 1 then return left, GROUP end
  call('DEL', lock)
  return 0, false
end

-- A waiter with a higher limit may be granted past those that are blocked, so `advance` must look
-- at them all. To do that only once, it notes in `passed` the sequence up to which it has, the
-- highest limit that it met, and whose that was. Returns how many waiters after `entry`, which is
-- blocked with `ahead` before it, are blocked too by that note.
local function skip(entry, ahead, passed)
  local through, limit, id = match(passed.before, '^(%d+) (%d+) (%x+)$')
  if not through or tonumber(through) <= tonumber(entry.sequence) then return 0 end
  limit = tonumber(limit)
  if ahead + 1 < limit then return 0 end
  if limit >= passed.limit and (tonumber(call('ZSCORE', queue, id)) or 0) > 0 then
    passed.limit, passed.id = limit, id
  elseif limit > passed.limit then
    -- That waiter has gone, so the limit is too high, and a full walk finds the true one.
    return 0
  end
  passed.through = through
  return call('ZCOUNT', queue, '(' .. entry.sequence, through)
end

-- The lock lives only as long as its new holder would have, so clients that die together cost one
-- TTL. Returns the lock's value.
local function grant(id, entry, value)
  if entry.mode == 'x' then
    remove(id)
    entry.in_lock = true
    return save(id, entry)
  end
  if not value then call('SET', lock, GROUP, 'PX', format('%.0f', entry.expiry - now)) end
  entry.held = true
  call('ZADD', queue, '-' .. entry.sequence, id)
  save(id, entry)
  return GROUP
end

-- Grants what the rule allows, and tells each new holder's client. Returns the lock's value,
-- whether `caller` was granted, and the soonest expiry among the blocked waiters that it saw.
local function advance(value, caller)
  if value and value ~= GROUP then return value end
  local rank, blocked = 0, 0
  if value then rank, value = prune_group() end
  local caller_granted, any_granted, overdue, soonest, passed
  while value == GROUP or not value do
    local at = format('%d', rank)
    local id = call('ZRANGE', queue, at, at)[1]
    if not id then break end
    local entry = load(id, value)
    if not entry then
      remove(id)
    else
      local exclusive = entry.mode == 'x'
      local limit = exclusive and 1 or limit_of(entry.mode)
      local ahead = exclusive and rank or blocked + call('ZCOUNT', queue, '-' .. entry.sequence, 0)
      overdue = overdue or entry.expiry - now < entry.ttl / 2
      rank = rank + 1
      if ahead < limit and not (exclusive and value) then
        value = grant(id, entry, value)
        any_granted, caller_granted = true, caller_granted or id == caller
        if id ~= caller then announce(entry.channel, id, entry.sequence, entry.ttl) end
      else
        soonest = math.min(soonest or entry.expiry, entry.expiry)
        if exclusive then break end
        passed = passed or { before = call('HGET', entries, 'passed') or '', limit = 0 }
        passed.through = entry.sequence
        if limit >= passed.limit then passed.limit, passed.id = limit, id end
        local skipped = skip(entry, ahead, passed)
        rank, blocked = rank + skipped, blocked + 1 + skipped
      end
    end
  end
  if passed then
    local note = format('%s %.0f %s', passed.through, passed.limit, passed.id)
    -- A full server may refuse it, which only costs time.
    if note ~= passed.before then redis.pcall('HSET', entries, 'passed', note) end
  end
  if any_granted then tell_watchers() end
  if any_granted and overdue then wake_waiters(value) end
  return value, caller_granted, soonest
end

-- In how many milliseconds to look again: an expiry publishes nothing, nor does another library.
local function look_again(value, soonest)
  local wait = value and call('PTTL', lock) or ttl
  if value == GROUP then
    local first = tonumber(call('ZRANGE', members, 0, 0, 'WITHSCORES')[2])
    wait = math.min(wait, (first or math.huge) - now, (soonest or math.huge) - now)
  elseif value and not match(value, HOLDER_PATTERN) then
    wait = math.min(wait, FOREIGN_POLL)
  end
  return wait < 0 and FOREIGN_POLL or wait + 1
end

-- By lock, the wait that `status` last found. Renewals change nothing that could grant a waiter,
-- so a run of them advances each queue once.
local waits = {}

local function status(id, sequence, value)
  if not waits[lock] then
    local value, granted, soonest = advance(value, id)
    if granted then return tonumber(sequence) end
    waits[lock] = look_again(value, soonest)
  end
  return format('%s %.0f', sequence, waits[lock])
end

-- A keep is a last word on the record's first line: "keep=<until>" while its holder is there, and
-- "kept=<until>" once that has left. "live=<until>" stands before the former, and is when the entry
-- would expire without its keep. Returns the word and the time.
local function keep_of(record)
  local word, time = match(record, '^[^\n]* (ke[ep][pt])=(%d+)')
  return word, tonumber(time) or 0
end

local function with_keep(record, word, time)
  local head, rest = match(record, '^([^\n]*)(.*)')
  return format('%s %s=%.0f', string.gsub(head, ' ke[ep][pt]=%d+', ''), word, time) .. rest
end

local function with_live_keep(record, time)
  local head, rest = match(record, '^([^\n]*)(.*)')
  head = format('%s live=%.0f', string.gsub(head, ' live=%d+', ''), now + ttl)
  return with_keep(head .. rest, 'keep', time)
end

-- A full server refuses a script only if its first write can grow memory. This one changes nothing,
-- and lets those that hold or wait go on.
local function allow_growth()
  call('HDEL', entries, '')
end

-- Extends the entry and gives its status. Given a record, it stores that too.
local function renew(id, record, value)
  local entry = load(id, value)
  if not entry or not (entry.in_lock or call('ZSCORE', queue, id)) then return nil end
  local word, kept_until = keep_of(record or entry.record)
  if not word then
    -- An update knows nothing of the keep.
    word, kept_until = keep_of(entry.record)
    record = word and with_keep(record, word, kept_until) or record
  end
  if word ~= 'kept' then
    allow_growth()
    entry.expiry, entry.record = math.max(now + ttl, kept_until), record or entry.record
    if word then entry.record = with_live_keep(entry.record, kept_until) end
    save(id, entry)
  end
  return entry.held and tonumber(entry.sequence) or status(id, entry.sequence, value)
end

local function join(id, mode, record)
  local value = occupant()
  local known = renew(id, nil, value)
  if known then return known end
  local sequence = next_sequence(counter)
  call('ZADD', queue, sequence, id)
  -- For the script of earlier versions, which stops looking at the widest limit in the queue.
  if mode ~= 'x' and limit_of(mode) > (tonumber(call('HGET', entries, 'widest')) or 0) then
    call('HSET', entries, 'widest', limit_of(mode))
  end
  save(id, { expiry = now + ttl, ttl = ttl_text, sequence = sequence, mode = mode,
             channel = channel, record = record })
  return status(id, sequence, value)
end

local function after_leaving(value)
  advance(value)
  tell_watchers()
  if call('EXISTS', queue) == 0 then call('DEL', entries) end
end

-- Given a record, it removes the entry only if it still has that record.
local function leave(id, record)
  local value = occupant()
  local entry = load(id, value)
  if record and record ~= (entry and entry.record) then return GONE end
  if entry and entry.in_lock then
    call('DEL', lock)
    value = false
  else
    remove(id)
  end
  -- The entry has left, even if the rest of the queue is garbage.
  pcall(after_leaving, value)
  return entry and 1 or GONE
end

-- `request` is the duration, a space and the record. The millisecond that has begun does not count.
local function keep(id, request)
  local duration, record = match(request, '^(%d+) (.*)')
  local value = occupant()
  local entry = load(id, value)
  if not entry or not entry.held then return GONE end
  local kept_until = math.max(select(2, keep_of(entry.record)), now + 1 + duration)
  return renew(id, with_keep(record, 'keep', kept_until), value) and 1 or GONE
end

-- The holder leaves, and its entry stays for the rest of its keep.
local function detach(id)
  local value = occupant()
  local entry = load(id, value)
  local _, kept_until = keep_of(entry and entry.record or '')
  if kept_until <= now then return leave(id) end
  allow_growth()
  entry.expiry, entry.record = kept_until, with_keep(entry.record, 'kept', kept_until)
  save(id, entry)
  wake_waiters(value)
  tell_watchers()
  return 1
end

-- A forced release: a placeholder takes the entry's position, for as long as its holder's guard may be
-- valid. `request` is its id, the holder's TTL and the length of the old record; then both records.
local function revoke(id, request)
  local new_id, its_ttl, length, records = match(request, '^(%x+) (%d+) (%d+) (.*)')
  local value = occupant()
  local entry = load(id, value)
  if not entry or not entry.held or entry.record ~= string.sub(records, 1, length) then return GONE end
  local word, expiry = keep_of(entry.record), entry.expiry or now + 1 + call('PTTL', lock)
  if word then
    expiry = math.min(expiry, tonumber(match(entry.record, '^[^\n]* live=(%d+)')) or now + its_ttl)
  end
  if word == 'kept' or expiry <= now then return leave(id) end
  remove(id)
  if not entry.in_lock then call('ZADD', queue, '-' .. entry.sequence, new_id) end
  entry.expiry, entry.record = expiry, with_keep(string.sub(records, length + 1), 'kept', expiry)
  save(new_id, entry)
  wake_waiters(occupant())
  tell_watchers()
  return 1
end

local function extend(id, duration)
  local entry = load(id, occupant())
  local word, kept_until = keep_of(entry and entry.record or '')
  if kept_until <= now then return GONE end
  kept_until = math.max(kept_until, now + 1 + duration)
  entry.expiry = math.max(entry.expiry or now + call('PTTL', lock), kept_until)
  entry.record = with_keep(entry.record, word, kept_until)
  save(id, entry)
  return 1
end

-- Returns id, sequence, mode, record and the time now, for each entry.
local function read()
  local value, found = advance(occupant()), {}
  local function add(id, sequence, mode, record)
    found[#found + 1] = { id, sequence, mode, record, format('%.0f', now) }
  end
  if value and value ~= GROUP then
    local id, sequence, record = match(value, HOLDER_PATTERN)
    add(id or '', sequence or '0', 'x', record or '')
  end
  for _, id in ipairs(call('ZRANGE', queue, 0, -1)) do
    local entry = load(id, value)
    if entry and not entry.in_lock then add(id, entry.sequence, entry.mode, entry.record) end
  end
  return found
end

-- Signs a watcher up, and returns when it should look for itself.
local function watch(id)
  local watchers, watcher = call('HGET', entries, 'watchers') or '', channel .. ' ' .. id .. ','
  if not string.find(watchers, watcher, 1, true) then
    local signed_up = redis.pcall('HSET', entries, 'watchers', watchers .. watcher)
    if type(signed_up) == 'table' then return FOREIGN_POLL end
  end
  outlive(entries, ttl, 0)
  return math.min(look_again(occupant()), math.floor(ttl / 2))
end

local function run(verb, id, record)
  local renews = verb == 'renew' or verb == 'touch'
  if not renews then waits[lock] = nil end
  if verb == 'leave' then return leave(id) end
  if verb == 'detach' then return detach(id) end
  if verb == 'evict' then return leave(id, record) end
  if verb == 'revoke' then return revoke(id, record) end
  if verb == 'extend' then return extend(id, record) end
  if verb == 'read' then return read() end
  if verb == 'watch' then return watch(id) end
  if is_late then return '!LATE the request reached the server too late' end
  if renews then return renew(id, nil, occupant()) or GONE end
  if verb == 'keep' then return keep(id, record) end
  if verb == 'update' then
    local found = renew(id, record, occupant()) or GONE
    tell_watchers()
    return found
  end
  return join(id, verb, record)
end

-- One name's trouble does not fail the others: its reply is "!" and the error's text.
for n = 1, count do
  if not replies[n] then
    lock, queue, entries, members, counter = unpack(keys, n * 5 - 4, n * 5)
    local ok, reply = pcall(run, unpack(args, n * 3 + 2, n * 3 + 4))
    replies[n] = ok and reply or '!' .. tostring(type(reply) == 'table' and reply.err or reply)
  end
end
return finish(replies)
