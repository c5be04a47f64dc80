-- Forks in a spread namespace, where the parent may be in another partition. forks.py gives the
-- rules. This file follows deletion.lua.
--
-- A pin is the parent's uid, the fork's padded number and the fork's uid. The index has each pin in
-- the parent's partition, each deleted run that is not purged yet under KEPT, and under TO_UNPIN the
-- pin of each purged fork, until the parent's partition has removed it.

local PINS = 'pin\n'

local function parent_of(pin) return pin:sub(1, 32) end

-- Returns up to `limit` members that start with the section and `start`, and follow `after`. They
-- come without the section.
local function members_of(section, start, after, limit)
  local members = call(
    'ZRANGEBYLEX', INDEX, '(' .. section .. (after or start), '(' .. section .. start .. 'g', 'LIMIT', '0', limit
  )
  for i, member in ipairs(members) do members[i] = member:sub(#section + 1) end
  return members
end

local function state_of(uid)
  local _, _, id = registered(uid)
  if not id then return 'absent' end
  return call('HGET', NAMES, 'id:' .. id) == uid and 'live' or 'deleted'
end

local function pin(request)
  check_namespace()
  local parent = parent_of(request.pin)
  check_parent(parent, request.seq)
  if call('ZADD', INDEX, '0', PINS .. request.pin) == 1 then call('HINCRBY', NAMES, 'forks:' .. parent, '1') end
end

local function pins(request)
  check_namespace()
  return members_of(PINS, request.uid, request.after, tostring(request.limit))
end

local function kept_runs(request)
  check_namespace()
  return members_of(KEPT, '', request.after, tostring(request.limit))
end

local function fork_state(request)
  check_namespace()
  return state_of(request.pin:sub(-32))
end

-- Returns the fork's state. If that is 'absent', it stays so: a creation that is still on its way
-- finds its number under the floor.
local function rule_out(request)
  local state = fork_state(request)
  local number = number_and_uid(request.pin)
  if state == 'absent' and number > tonumber(call('HGET', NAMES, 'fork_floor') or '0') then
    call('HSET', NAMES, 'fork_floor', tostring(number))
  end
  return state
end

-- Deletes the run `delete`, removes the pin `unpin`, or forgets the note `unpinned`, and purges what
-- waits. Returns whether more waits, the uid of the run if it is deleted and kept, and some notes.
local function tidy(request)
  check_namespace()
  local uid = request.delete
  if uid then tombstone(uid) end
  if request.unpin then
    uid = parent_of(request.unpin)
    if call('ZREM', INDEX, PINS .. request.unpin) == 1 then forget_fork(uid) end
  end
  if request.unpinned then call('ZREM', INDEX, TO_UNPIN .. request.unpinned) end
  local has_more = purge_waiting()
  return { has_more, uid and state_of(uid) == 'deleted' and uid or false, members_of(TO_UNPIN, '', nil, '100') }
end
