-- While a namespace is being destroyed, `names` holds only the field `destroying`, which names that
-- destruction.

local SWEEP_STEP = '1000'
local UPGRADE_STEP = '1000'

-- A command that the user may not run would stop a script between two of its writes.
local function check_rights()
  local commands = {
    { 'HSET', NAMES, '', '' }, { 'HDEL', NAMES, '' }, { 'HINCRBY', NAMES, '', '1' }, { 'HGET', NAMES, '' },
    { 'HMGET', NAMES, '' }, { 'HGETALL', NAMES }, { 'HEXISTS', NAMES, '' }, { 'HKEYS', NAMES }, { 'HLEN', NAMES },
    { 'ZADD', INDEX, '0', '' }, { 'ZREM', DUE, '' }, { 'ZRANGEBYLEX', DUE, '-', '+' }, { 'UNLINK', run_key('') },
    { 'TIME' },
  }
  for _, command in ipairs(commands) do
    if not redis.acl_check_cmd(unpack(command)) then refuse('forbidden', command[1]) end
  end
end

local function is_new() return call('EXISTS', NAMES, INDEX, DUE) == 0 end

local function make(new_format)
  call('HSET', NAMES, 'format', tostring(new_format), 'last_number', '0')
  call('ZADD', INDEX, '0', '')
  call('ZADD', DUE, '0', '')
end

-- Makes the namespace if it is new, with `request.partitions`. Returns, as JSON, a `destruction`
-- that must be finished first, or the record of a spread namespace, or nothing.
local function open(request)
  check_rights()
  local destruction = call('HGET', NAMES, 'destroying')
  if destruction then return cjson.encode({ destruction = destruction }) end
  if is_new() and request.partitions == 1 then
    make(INDEXED)
  elseif is_new() then
    make(SPREAD)
    call('HSET', NAMES, 'partitions', tostring(request.partitions), 'generation', tostring(now()), 'state', 'making')
  end
  check_namespace()
  local f = call('HMGET', NAMES, 'partitions', 'generation', 'state')
  if format == SPREAD and not (f[1] and f[2] and f[3]) then refuse('no_namespace', NAMES) end
  return cjson.encode({ partitions = tonumber(f[1]), generation = tonumber(f[2]), state = f[3] or nil })
end

-- Takes a namespace of release 0.1.0 to format 2, which that release refuses. Writes keep the index
-- by status from the first step on, and listings use it after the last. Returns 1 if more is left.
local function upgrade()
  check_namespace()
  if format < INDEXED then call('HSET', NAMES, 'format', tostring(INDEXED), 'indexed_up_to', '0') end
  local done = call('HGET', NAMES, 'indexed_up_to')
  if not done then return 0 end
  local members = call('ZRANGEBYLEX', INDEX, '[all\n' .. padded(done + 1), '(all\n:', 'LIMIT', '0', UPGRADE_STEP)
  if #members == 0 then
    call('HDEL', NAMES, 'indexed_up_to')
    return 0
  end
  local number, uid
  for _, member in ipairs(members) do
    number, uid = number_and_uid(member)
    -- A run whose key is lost has no status by which a listing could find it.
    local whole, indexed = attempt(status_member, uid)
    if whole and indexed then call('ZADD', INDEX, '0', indexed) end
  end
  call('HSET', NAMES, 'indexed_up_to', tostring(number))
  return 1
end

-- This is the commit point of a destruction: every other script refuses from here on.
local function begin_destroy(request)
  -- A client that is late must leave alone a spread namespace that was made since.
  local _, generation = attempt(call, 'HGET', NAMES, 'generation')
  if (tonumber(generation) or 0) > (request.generation or 0) then return end
  call('UNLINK', NAMES, INDEX, DUE)
  call('HSET', NAMES, 'destroying', request.destruction)
end

-- Returns the next cursor, which is '0' at the end.
local function sweep(request)
  -- Another client may have finished the job, and opened the namespace anew.
  if call('HGET', NAMES, 'destroying') ~= request.destruction then return '0' end
  local found = call('SCAN', request.cursor, 'MATCH', PREFIX .. '*', 'COUNT', SWEEP_STEP)
  for _, key in ipairs(found[2]) do
    if key ~= NAMES then call('UNLINK', key) end
  end
  if found[1] == '0' then call('UNLINK', NAMES) end
  return found[1]
end
