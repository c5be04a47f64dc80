-- While a namespace is being destroyed, `names` holds only the field `destroying`, which names that
-- destruction.

local SWEEP_STEP = '1000'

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

-- Returns the name of a destruction that must be finished first, if there is one.
local function open()
  check_rights()
  local destruction = call('HGET', NAMES, 'destroying')
  if destruction then return destruction end
  if call('EXISTS', NAMES, INDEX, DUE) == 0 then
    call('HSET', NAMES, 'format', tostring(FORMAT), 'last_number', '0')
    call('ZADD', INDEX, '0', '')
    call('ZADD', DUE, '0', '')
  end
  check_namespace()
end

-- This is the commit point of a destruction: every other script refuses from here on.
local function begin_destroy(request)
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
