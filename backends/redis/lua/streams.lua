-- A run's `streams` hash has each stream's length, followed by a full stop once it is closed. A
-- dropped stream leaves that hash for a field of the run's own, which only a look-up by name reads.

local function is_dropped(run, name)
  return call('HEXISTS', run.key, 'dropped:' .. name) == 1
end

local function stream_of(run, name)
  if is_dropped(run, name) then refuse('stream_dropped', run.uid, name) end
  check_streams(run.uid, run.streams)
  local state = call('HGET', streams_key(run.uid), name)
  local length, mark = (state or '0'):match('^(%d+)(%.?)$')
  local stream = { key = chunks_key(run.uid, name), new = not state, length = tonumber(length), closed = mark == '.' }
  if call('HLEN', stream.key) ~= stream.length then refuse('lost', run.uid, stream.key) end
  return stream
end

local function set_state(run, name, stream, state)
  call('HSET', streams_key(run.uid), name, state)
  if stream.new then call('HINCRBY', run.key, 'streams', '1') end
end

local function write_one(write, first)
  local run = fenced(write)
  local stream = stream_of(run, write.name)
  if stream.closed then refuse('stream_closed', run.uid, write.name) end
  if write.after ~= stream.length then refuse('wrong_position', run.uid, write.name, write.after) end

  call('HSET', stream.key, unpack(add_entries({}, write, first)))
  set_state(run, write.name, stream, tostring(write.after + write.count))
end

local function write(group)
  check_namespace()
  return each(group, write_one)
end

local function read_stream(request)
  check_namespace()
  local run = kept(request.uid)
  local stream = stream_of(run, request.name)
  return { stream.length, stream.closed and 1 or 0, read_entries(stream.key, stream.length, request), run.deleted }
end

local function close_stream(request)
  check_namespace()
  local run = fenced(request)
  local stream = stream_of(run, request.name)
  set_state(run, request.name, stream, stream.length .. '.')
end

local function drop_stream(request)
  check_namespace()
  local run = fenced(request)
  if is_dropped(run, request.name) then return end
  check_streams(run.uid, run.streams)

  call('UNLINK', chunks_key(run.uid, request.name))
  local left = run.streams - call('HDEL', streams_key(run.uid), request.name)
  call('HSET', run.key, 'dropped:' .. request.name, '', 'streams', tostring(left))
end
