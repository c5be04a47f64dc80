-- Deleting is one commit. Freeing a long chain of ancestors takes several calls, so the runs that
-- wait for it are noted in the index, where the next deletion finds them if this client dies.

local PURGE_STEP = 200
local TO_PURGE = 'purge\n'
-- Only a spread namespace has these. forks.lua explains them.
local KEPT, TO_UNPIN = 'kept\n', 'unpin\n'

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

local function forget_fork(parent)
  if call('HINCRBY', NAMES, 'forks:' .. parent, '-1') == 0 then
    call('HDEL', NAMES, 'forks:' .. parent)
    purge_if_unneeded(parent)
  end
end

-- Returns the number of keys that it freed.
local function purge(uid)
  local number, parent = registered(uid)
  -- A key that was overwritten must not hold up every later deletion.
  local readable, names = attempt(call, 'HKEYS', streams_key(uid))
  if not readable then names = {} end
  for _, name in ipairs(names) do call('UNLINK', chunks_key(uid, name)) end
  call('UNLINK', streams_key(uid), run_key(uid))
  call('HDEL', NAMES, 'uid:' .. uid)
  call('ZREM', INDEX, TO_PURGE .. uid, KEPT .. uid)
  if parent ~= '' and format == SPREAD then
    call('ZADD', INDEX, '0', TO_UNPIN .. parent .. padded(number) .. uid)
  elseif parent ~= '' then
    forget_fork(parent)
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
  if format == SPREAD then call('ZADD', INDEX, '0', KEPT .. uid) end
  if whole then
    local member = format >= INDEXED and status_member(uid)
    if member then call('ZREM', INDEX, member) end
    schedule(run, false, nil)
    call('HSET', run.key, 'deleted', '1')
    if call('HEXISTS', NAMES, 'forks:' .. uid) == 1 then empty_inbox(run) end
  end
  call('HDEL', NAMES, 'id:' .. id)
  purge_if_unneeded(uid)
end

-- Returns 1 if more may be left to purge.
local function purge_waiting()
  check_namespace()
  local freed = 0
  while freed < PURGE_STEP do
    local member = call('ZRANGEBYLEX', INDEX, '[' .. TO_PURGE, '(' .. TO_PURGE .. 'g', 'LIMIT', '0', '1')[1]
    if not member then return 0 end
    freed = freed + purge(member:sub(-32))
  end
  return 1
end

local function delete(request)
  check_namespace()
  tombstone(request.uid)
  return purge_waiting()
end

-- Scrubbing. A run that had lost a key when it was deleted could not name its labels, its status or
-- its chunks, so those are searched for. Each step returns the next cursor, which is '0' at the end.

local SCRUB_STEP = '500'

-- `request.section` is the first word of the members to look at.
local function scrub_index(request)
  check_namespace()
  local after = request.cursor == '0' and request.section .. '\n' or request.cursor
  local members = call('ZRANGEBYLEX', INDEX, '(' .. after, '(' .. request.section .. '\11', 'LIMIT', '0', SCRUB_STEP)
  for _, member in ipairs(members) do
    local uid = member:sub(-32)
    local _, _, id = registered(uid)
    if not id or call('HGET', NAMES, 'id:' .. id) ~= uid then call('ZREM', INDEX, member) end
  end
  return members[#members] or '0'
end

local function scrub_key(key)
  local kind, uid = key:sub(#PREFIX + 1):match('^(%a+):(%x+)')
  if kind == 'chunks' and not registered(uid) then call('UNLINK', key) end
  -- Release 0.1.0 left the inbox in a deleted run that a fork keeps.
  if kind == 'run' and call('HEXISTS', NAMES, 'forks:' .. uid) == 1 then
    local whole, run = attempt(find, uid)
    if whole and run.deleted and call('HEXISTS', key, 'message:1') == 1 then empty_inbox(run) end
  end
end

local function scrub_keys(request)
  check_namespace()
  local found = call('SCAN', request.cursor, 'MATCH', PREFIX .. '*', 'COUNT', SCRUB_STEP)
  for _, key in ipairs(found[2]) do scrub_key(key) end
  return found[1]
end
