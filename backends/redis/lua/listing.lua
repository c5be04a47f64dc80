local SCAN_STEP = 250

local function set_of(names)
  if not names then return nil end
  local set = {}
  for _, name in ipairs(names) do set[name] = true end
  return set
end

local function matches(uid, query)
  local f = call('HMGET', run_key(uid), 'definition', 'status', 'labels', 'parent', 'created', 'updated')
  -- `find` refuses a run that is lost. One that was deleted after that leaves its labels in the
  -- index.
  if not f[1] then return find(uid) end
  if query.definitions and not query.definitions[f[1]] then return false end
  if query.statuses and not query.statuses[f[2]] then return false end
  if query.parent ~= '' and query.parent ~= f[4] then return false end
  if query.created_before and tonumber(f[5]) >= query.created_before then return false end
  if query.updated_before and tonumber(f[6]) >= query.updated_before then return false end
  for label in query.labels:gmatch('[^\n]+') do
    if not ('\n' .. f[3] .. '\n'):find('\n' .. label .. '\n', 1, true) then return false end
  end
  return true
end

local function narrowest_prefix(query)
  local best, fewest = nil, math.huge
  for _, prefix in ipairs(index_prefixes(query.parent, query.labels)) do
    -- A colon sorts after every digit.
    local count = call('ZLEXCOUNT', INDEX, '[' .. prefix, '(' .. prefix .. ':')
    if count < fewest then best, fewest = prefix, count end
  end
  return best
end

-- Looks at no more than SCAN_STEP runs past the number `last`. Returns where to go on from, or
-- false, then the matches.
local function list(query)
  check_namespace()
  query.definitions, query.statuses = set_of(query.definitions), set_of(query.statuses)
  local prefix = narrowest_prefix(query)
  local members
  if query.newest_first then
    local top = prefix .. (query.last and padded(query.last) or ':')
    members = call('ZREVRANGEBYLEX', INDEX, '(' .. top, '[' .. prefix, 'LIMIT', '0', tostring(SCAN_STEP))
  else
    local bottom = prefix .. padded((query.last or 0) + 1)
    members = call('ZRANGEBYLEX', INDEX, '[' .. bottom, '(' .. prefix .. ':', 'LIMIT', '0', tostring(SCAN_STEP))
  end
  local reply = { false }
  for i, member in ipairs(members) do
    local number, uid = number_and_uid(member)
    if matches(uid, query) then reply[#reply + 1] = { number, describe(uid) } end
    if #reply > query.wanted then break end
    if i == SCAN_STEP then reply[1] = number end
  end
  return cjson.encode(reply)
end
