local function relabel(run, labels)
  local old = call('HMGET', run.key, 'number', 'labels')
  if old[2] == labels then return end
  unindex(run.uid, old[1], '', old[2])
  index(run.uid, old[1], '', labels)
  call('HSET', run.key, 'labels', labels)
end

local function reindex_status(uid, old_member)
  local member = status_member(uid)
  if member == old_member then return end
  call('ZREM', INDEX, old_member)
  call('ZADD', INDEX, '0', member)
end

local function acknowledge(run, last)
  for position = run.acknowledged + 1, last do call('HDEL', run.key, 'payload:' .. position) end
  if last > run.acknowledged then call('HSET', run.key, 'acknowledged', tostring(last)) end
end

local function append_one(batch, first)
  local run = fenced(batch)
  if batch.after ~= run.seq then refuse('wrong_seq', run.uid, batch.after) end
  if (batch.acknowledge or 0) > run.inbox then refuse('past_inbox', run.uid) end

  local old_member = format >= INDEXED and (batch.status or batch.definition) and status_member(run.uid)
  local fields = { 'seq', tostring(run.seq + batch.count), 'updated', tostring(now()) }
  if batch.status then fields[5], fields[6] = 'status', batch.status end
  call('HSET', run.key, unpack(add_entries(fields, batch, first)))
  if batch.acknowledge then acknowledge(run, batch.acknowledge) end
  if batch.labels then relabel(run, batch.labels) end
  if batch.definition then schedule(run, true, run.due, batch.definition) end
  if old_member then reindex_status(run.uid, old_member) end
  if batch.release then end_lease(run, batch.release) end
end

local function append(group)
  check_namespace()
  return each(group, append_one)
end

local function read_events(request)
  check_namespace()
  local run = kept(request.uid)
  return { run.seq, 0, read_entries(run.key, run.seq, request), run.deleted }
end
