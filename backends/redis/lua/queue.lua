local function lease(run, lease_ms)
  check_streams(run.uid, run.streams)
  run.token = run.token + 1
  schedule(run, true, now() + lease_ms)
  return describe(run.uid)
end

local function longest_due(definitions, limit)
  local found = {}
  for _, definition in ipairs(definitions) do
    local prefix = definition .. '\n'
    local later = prefix .. padded(now() + 1)
    local range = call('ZRANGEBYLEX', DUE, '[' .. prefix, '(' .. later, 'LIMIT', '0', tostring(limit))
    for _, member in ipairs(range) do
      local due, uid = number_and_uid(member)
      found[#found + 1] = { member = member, due = due, uid = uid }
    end
  end
  table.sort(found, function(a, b) return a.due < b.due end)
  return found
end

-- Returns the due times of the runs that a claim would take.
local function peek(request)
  check_namespace()
  local due, times = longest_due(request.definitions, request.limit), {}
  for i = 1, math.min(request.limit, #due) do times[i] = due[i].due end
  return times
end

local function claim_one(entry, lease_ms)
  local run = find(entry.uid)
  return run and run.due == entry.due and lease(run, lease_ms)
end

-- Returns false and then, for each run, its record or the refusal that says how it is damaged.
local function claim(request)
  check_namespace()
  local reply, wanted = { false }, request.limit
  repeat
    local due, skipped = longest_due(request.definitions, wanted), false
    for i = 1, math.min(wanted, #due) do
      local ok, outcome = attempt(claim_one, due[i], request.lease_ms)
      if outcome then reply[#reply + 1] = outcome end
      if ok and outcome then
        wanted = wanted - 1
      else
        -- At the head of the queue, a damaged run would take a place in every claim.
        call('ZREM', DUE, due[i].member)
        skipped = true
      end
    end
  until not skipped
  return cjson.encode(reply)
end

local function claim_run(request)
  check_namespace()
  local run = kept(call('HGET', NAMES, 'id:' .. request.id) or refuse('no_run', request.id))
  if run.held and run.due > now() then return cjson.encode(false) end
  return cjson.encode(lease(run, request.lease_ms))
end

local function renew_one(held, lease_ms)
  local run = fenced(held)
  schedule(run, true, now() + lease_ms)
  return run.inbox
end

-- A damaged run's lease counts as lost, so that the worker keeps its others.
local function renew(request)
  check_namespace()
  local lengths = {}
  for i, held in ipairs(request.leases) do
    local ok, length = attempt(renew_one, held, request.lease_ms)
    lengths[i] = ok and length
  end
  return cjson.encode(lengths)
end

local function release(request)
  check_namespace()
  end_lease(fenced(request), request.release)
end
