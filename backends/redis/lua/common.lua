-- This file is the start of every script. docs/redis.md describes the keys.
--
-- A script has no rollback, so an operation reads each key that it will write, and refuses, before
-- its first write. Names hold no control character, so tabs and newlines can separate them. Numbers
-- stay below 10^14, up to which Lua and cjson print them exactly.
--
-- KEYS[1] is the `names` of the namespace, or of one partition of a spread namespace. ARGV is the
-- request as JSON, the hint to publish, and then the payloads.

local call = redis.call
local NAMES = KEYS[1]
local PREFIX = NAMES:sub(1, -#'names' - 1)
local INDEX, DUE = PREFIX .. 'index', PREFIX .. 'due'
local FIRST_PAYLOAD = 3
local READ_BYTES = 4 * 2 ^ 20

-- Format 1 is that of release 0.1.0. Format 2 adds the index by status, which that release would not
-- keep up. Format 3 is format 2 in each partition of a spread namespace.
local INDEXED, SPREAD = 2, 3
local format -- check_namespace sets this.

-- Refusals

-- Ends the operation. scripts.py makes an error of the reason and its details.
local function refuse(...)
  error('!' .. table.concat({ ... }, '\n'), 0)
end

-- Returns whether the operation succeeded, and its result or refusal.
local function attempt(operation, ...)
  local ok, result = pcall(operation, ...)
  if ok then return true, result end
  local text = type(result) == 'table' and result.err or tostring(result)
  if text:sub(1, 1) == '!' then return false, text end
  if text:find('WRONGTYPE', 1, true) then return false, '!overwritten' end
  error({ err = text })
end

local function main(operation)
  local ok, result = attempt(operation, cjson.decode(ARGV[1]))
  -- A user may lack the right to publish, and that must not fail a write that has happened.
  -- A cluster copies what PUBLISH sends to every node, and what SPUBLISH sends only within a shard.
  if ok and ARGV[2] ~= '' then
    redis.pcall(format == SPREAD and 'SPUBLISH' or 'PUBLISH', PREFIX .. 'hints', ARGV[2])
  end
  return result
end

-- Returns an outcome for each member of a group, as JSON. A member's `count` is how many of the
-- payloads are its own.
local function each(group, operation)
  local outcomes, first = {}, FIRST_PAYLOAD
  for i, member in ipairs(group) do
    local _, outcome = attempt(operation, member, first)
    outcomes[i] = outcome or false
    first = first + member.count
  end
  return cjson.encode(outcomes)
end

-- Each sorted set has an empty member, so one that is missing was lost and not just emptied.
local function check_namespace()
  format = tonumber(call('HGET', NAMES, 'format'))
  if not format then refuse('no_namespace', NAMES) end
  if format > NEWEST_FORMAT then refuse('newer_format', format) end
  if not call('ZSCORE', INDEX, '') then refuse('no_namespace', INDEX) end
  if not call('ZSCORE', DUE, '') then refuse('no_namespace', DUE) end
end

local instant
local function now()
  if not instant then
    local time = call('TIME')
    instant = time[1] * 1000 + math.floor(time[2] / 1000)
  end
  return instant
end

-- Runs

local function run_key(uid) return PREFIX .. 'run:' .. uid end
local function streams_key(uid) return PREFIX .. 'streams:' .. uid end
local function chunks_key(uid, name) return PREFIX .. 'chunks:' .. uid .. ':' .. name end

-- Returns the fields of a run that a write must check, or nil if there is no such run.
local function find(uid)
  local key = run_key(uid)
  local f = call(
    'HMGET', key, 'token', 'held', 'seq', 'inbox', 'acknowledged', 'due', 'definition', 'deleted', 'streams'
  )
  if not f[1] then
    if call('HEXISTS', NAMES, 'uid:' .. uid) == 1 then refuse('lost', uid, key) end
    return nil
  end
  return {
    uid = uid, key = key, token = tonumber(f[1]), held = f[2] == '1', seq = tonumber(f[3]), inbox = tonumber(f[4]),
    acknowledged = tonumber(f[5]), due = tonumber(f[6]), definition = f[7], deleted = f[8] == '1',
    streams = tonumber(f[9]),
  }
end

local function kept(uid)
  return find(uid) or refuse('no_run', uid)
end

local function fenced(lease)
  local run = find(lease.uid)
  if not (run and run.held and run.token == tonumber(lease.token)) then refuse('lease_lost', lease.uid, lease.token) end
  return run
end

local function check_parent(uid, seq)
  local parent = find(uid)
  if not parent or parent.deleted then refuse('no_parent', uid, seq) end
  if seq > parent.seq then refuse('past_parent', uid, seq) end
end

local function check_streams(uid, count)
  if call('HLEN', streams_key(uid)) ~= count then refuse('lost', uid, streams_key(uid)) end
end

-- Returns a run's fields in the order in which scripts.run_from reads them.
local function describe(uid)
  local f = call(
    'HMGET', run_key(uid), 'streams', 'id', 'definition', 'status', 'labels', 'parent', 'parent_seq', 'created',
    'updated', 'seq', 'inbox', 'acknowledged', 'token', 'held', 'due', 'deleted'
  )
  local count = tonumber(f[1])
  f[1] = false
  if count > 0 then
    check_streams(uid, count)
    f[1] = call('HGETALL', streams_key(uid))
  end
  f[#f + 1] = uid
  return f
end

-- In the sorted sets, all scores are 0, and a member is a prefix, a padded number and a uid, so
-- each prefix is a range.

local function padded(number) return string.format('%014d', number) end
local function number_and_uid(member) return tonumber(member:sub(-46, -33)), member:sub(-32) end
local function due_member(run) return run.definition .. '\n' .. padded(run.due) .. run.uid end

-- Returns the prefixes under which the index holds a run that has this parent and these labels.
-- Either may be ''.
local function index_prefixes(parent, labels)
  local prefixes = { 'all\n' }
  if parent ~= '' then prefixes[2] = 'parent\n' .. parent .. '\n' end
  for label in labels:gmatch('[^\n]+') do prefixes[#prefixes + 1] = 'label\n' .. label .. '\n' end
  return prefixes
end

local function index(uid, number, parent, labels)
  for _, prefix in ipairs(index_prefixes(parent, labels)) do
    call('ZADD', INDEX, '0', prefix .. padded(number) .. uid)
  end
end

local function unindex(uid, number, parent, labels)
  for _, prefix in ipairs(index_prefixes(parent, labels)) do
    call('ZREM', INDEX, prefix .. padded(number) .. uid)
  end
end

local STATUSES = 'status\n'

-- Returns a run's member of the index by status and definition, or nil if its key is lost.
local function status_member(uid)
  local f = call('HMGET', run_key(uid), 'status', 'definition', 'number')
  if not (f[1] and f[2] and f[3]) then return nil end
  return STATUSES .. f[1] .. '\t' .. f[2] .. '\n' .. padded(f[3]) .. uid
end

-- This is the one place that changes what the queue knows of a run. `due` is nil for no wake-up.
local function schedule(run, held, due, definition)
  if run.due then call('ZREM', DUE, due_member(run)) end
  run.held, run.due, run.definition = held, due, definition or run.definition
  if due then call('ZADD', DUE, '0', due_member(run)) end
  call(
    'HSET', run.key, 'token', tostring(run.token), 'held', held and '1' or '0', 'due', tostring(due or ''),
    'definition', run.definition
  )
end

local function end_lease(run, release)
  local delay = run.inbox > release.seen and 0 or release.delay
  schedule(run, false, delay and now() + delay)
end

local function store_message(key, position, message, payload)
  call(
    'HSET', key, 'inbox', tostring(position), 'updated', tostring(now()), 'key:' .. message.key, tostring(position),
    'message:' .. position, message.key .. '\n' .. message.digest, 'payload:' .. position, payload
  )
end

-- Events and chunks are fields of a hash, named by their numbers.

local function add_entries(fields, write, first)
  for i = 1, write.count do
    fields[#fields + 1] = tostring(write.after + i)
    fields[#fields + 1] = ARGV[first + i - 1]
  end
  return fields
end

-- Stops early once it holds READ_BYTES, so that large payloads do not keep the server. The client
-- asks again.
local function read_entries(key, length, request)
  local entries, bytes = {}, 0
  for number = request.after + 1, math.min(request.after + request.limit, length) do
    local entry = call('HGET', key, tostring(number)) or refuse('lost', request.uid, key)
    entries[#entries + 1] = entry
    bytes = bytes + #entry
    if bytes >= READ_BYTES then break end
  end
  return entries
end
