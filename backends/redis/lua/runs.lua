local function create_one(new, first)
  local taken = call('HGET', NAMES, 'id:' .. new.id)
  if taken then return describe(kept(taken).uid) end
  if new.parent ~= '' and format == SPREAD then
    -- The client has pinned the parent. forks.lua says when that pin may be gone.
    if new.number <= tonumber(call('HGET', NAMES, 'fork_floor') or '0') then return 'overtaken' end
  elseif new.parent ~= '' then
    check_parent(new.parent, new.parent_seq)
  end
  local run = { uid = new.uid, key = run_key(new.uid), definition = new.definition, token = new.lease_ms and 1 or 0 }
  local number = new.number or call('HGET', NAMES, 'last_number') + 1

  call(
    'HSET', run.key, 'id', new.id, 'number', tostring(number), 'status', new.status, 'labels', new.labels,
    'parent', new.parent, 'parent_seq', tostring(new.parent_seq), 'created', tostring(new.created_at or now()),
    'updated', tostring(now()), 'seq', '0', 'inbox', '0', 'acknowledged', '0', 'streams', '0', 'deleted', '0'
  )
  -- `names` holds enough of a run to delete it even if its own key is lost.
  call(
    'HSET', NAMES, 'last_number', tostring(number), 'id:' .. new.id, new.uid,
    'uid:' .. new.uid, number .. '\n' .. new.parent .. '\n' .. new.id
  )
  if new.parent ~= '' and format ~= SPREAD then call('HINCRBY', NAMES, 'forks:' .. new.parent, '1') end
  index(new.uid, number, new.parent, new.labels)
  if new.message then store_message(run.key, 1, new.message, ARGV[first]) end
  if new.lease_ms then
    schedule(run, true, now() + new.lease_ms)
  else
    schedule(run, false, new.message and now())
  end
  if format >= INDEXED then call('ZADD', INDEX, '0', status_member(new.uid)) end
  return describe(new.uid)
end

local function create(group)
  check_namespace()
  return each(group, create_one)
end

local function get(request)
  check_namespace()
  local uid = request.uid or call('HGET', NAMES, 'id:' .. request.id)
  return cjson.encode(uid and find(uid) and describe(uid) or false)
end
