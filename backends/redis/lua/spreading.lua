-- A spread namespace has no runs under its own name. That slot, its home, has only its record: the
-- number of `partitions`, a `state`, the `last_number` that a run was given, and a `generation`,
-- which tells the namespace from an earlier one of its name. This file follows namespace.lua.

local function is_generation(request)
  return tonumber(call('HGET', NAMES, 'generation')) == request.generation
end

-- Runs on a partition. Returns, as JSON, a `destruction` that must be finished first, or whether the
-- partition `has_runs`.
local function make_partition(request)
  local destruction = call('HGET', NAMES, 'destroying')
  if destruction then return cjson.encode({ destruction = destruction }) end
  if is_new() then make(SPREAD) end
  check_namespace()
  local has_runs = call('ZCARD', INDEX) > 1
  -- A client that was late may have left an empty partition of an earlier generation.
  if not has_runs and tonumber(call('HGET', NAMES, 'generation') or '0') < request.generation then
    call('HSET', NAMES, 'generation', tostring(request.generation))
  end
  return cjson.encode({ has_runs = has_runs })
end

local function finish_making(request)
  if not is_generation(request) or call('HGET', NAMES, 'state') ~= 'making' then return end
  -- No run is created before this point, so the partitions have outlived their record.
  if request.has_runs then refuse('no_namespace', NAMES) end
  call('HSET', NAMES, 'state', 'ready')
end

-- Returns the first of `request.count` numbers for new runs. They rise with the clock too, so that
-- a replica that takes over without the last writes is unlikely to give one out again.
local function take_numbers(request)
  check_namespace()
  if not is_generation(request) or call('HGET', NAMES, 'state') ~= 'ready' then refuse('no_namespace', NAMES) end
  local first = math.max(call('HGET', NAMES, 'last_number') + 1, now() * 10)
  call('HSET', NAMES, 'last_number', tostring(first + request.count - 1))
  return first
end

-- This is the commit point of a destruction: whoever opens the namespace from here on finishes it.
local function condemn(request)
  if is_generation(request) then call('HSET', NAMES, 'state', 'destroying') end
end

local function remove_record(request)
  if is_generation(request) then call('UNLINK', NAMES, INDEX, DUE) end
end
