local function undeleted(uid)
  local run = kept(uid)
  if run.deleted then refuse('no_run', uid) end
  return run
end

local function message_at(run, position)
  return call('HGET', run.key, 'message:' .. position) or refuse('lost', run.uid, run.key)
end

local function send(request)
  check_namespace()
  local run = undeleted(request.uid)
  local position = tonumber(call('HGET', run.key, 'key:' .. request.key))
  if not position then
    position = run.inbox + 1
    store_message(run.key, position, request, ARGV[FIRST_PAYLOAD])
    if not run.held then schedule(run, false, math.min(run.due or now(), now())) end
  end
  return { position, message_at(run, position) }
end

local function read_inbox(request)
  check_namespace()
  local run = undeleted(request.uid)
  local messages, bytes = {}, 0
  for position = request.after + 1, math.min(request.after + request.limit, run.inbox) do
    local payload = position > run.acknowledged
      and (call('HGET', run.key, 'payload:' .. position) or refuse('lost', run.uid, run.key))
    messages[#messages + 1] = { message_at(run, position), payload }
    bytes = bytes + #(payload or '')
    if bytes >= READ_BYTES then break end
  end
  return { run.inbox, 0, messages, false }
end
