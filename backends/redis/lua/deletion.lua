-- Deleting is one commit. Freeing a long chain of ancestors takes several calls, so the runs that
-- wait for it are noted in the index, where the next deletion finds them if this client dies.

local PURGE_STEP = 200
local TO_PURGE = 'purge\n'

-- Returns the run's number, its parent's uid or '', and its id, or nothing if it was purged.
local function registered(uid)
  return (call('HGET', NAMES, 'uid:' .. uid) or ''):match('^(%d+)\n(%x*)\n(.+)$')
end

local function purge_if_unneeded(uid)
  local number, _, id = registered(uid)
  if number and call('HGET', NAMES, 'id:' .. id) ~= uid and call('HEXISTS', NAMES, 'forks:' .. uid) == 0 then
    call('ZADD', INDEX, '0', TO_PURGE .. uid)
  end
end

-- Returns the number of keys that it freed.
local function purge(uid)
  local _, parent = registered(uid)
  -- A key that was overwritten must not hold up every later deletion.
  local readable, names = attempt(call, 'HKEYS', streams_key(uid))
  if not readable then names = {} end
  for _, name in ipairs(names) do call('UNLINK', chunks_key(uid, name)) end
  call('UNLINK', streams_key(uid), run_key(uid))
  call('HDEL', NAMES, 'uid:' .. uid)
  call('ZREM', INDEX, TO_PURGE .. uid)
  if parent ~= '' and call('HINCRBY', NAMES, 'forks:' .. parent, '-1') == 0 then
    call('HDEL', NAMES, 'forks:' .. parent)
    purge_if_unneeded(parent)
  end
  return #names + 2
end

-- A run that is kept for its forks keeps its events, but nobody can read its inbox again.
local function empty_inbox(run)
  for position = 1, run.inbox do
    local message = call('HGET', run.key, 'message:' .. position) or ''
    call('HDEL', run.key, 'key:' .. message:match('^[^\n]*'), 'message:' .. position, 'payload:' .. position)
  end
end

local function tombstone(uid)
  local number, parent, id = registered(uid)
  if not number or call('HGET', NAMES, 'id:' .. id) ~= uid then return end
  -- Deleting is also how an operator gets rid of a run whose key is lost.
  local whole, run = attempt(find, uid)
  unindex(uid, number, parent, whole and call('HGET', run.key, 'labels') or '')
  if whole then
    schedule(run, false, nil)
    call('HSET', run.key, 'deleted', '1')
    if call('HEXISTS', NAMES, 'forks:' .. uid) == 1 then empty_inbox(run) end
  end
  call('HDEL', NAMES, 'id:' .. id)
  purge_if_unneeded(uid)
end

-- Returns 1 if more may be left to purge.
local function delete(request)
  check_namespace()
  tombstone(request.uid)
  local freed = 0
  while freed < PURGE_STEP do
    local member = call('ZRANGEBYLEX', INDEX, '[' .. TO_PURGE, '(' .. TO_PURGE .. 'g', 'LIMIT', '0', '1')[1]
    if not member then return 0 end
    freed = freed + purge(member:sub(-32))
  end
  return 1
end
