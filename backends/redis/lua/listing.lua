local SCAN_STEP = 250
local MOST_PAIRS = 1000

local function set_of(names)
  if not names then return nil end
  local set = {}
  for _, name in ipairs(names) do set[name] = true end
  return set
end

local function matches(uid, query)
  local f = call('HMGET', run_key(uid), 'definition', 'status', 'labels', 'parent', 'created', 'updated')
  -- `find` refuses a run that is lost. One that was deleted after that leaves its labels and
  -- its status in the index.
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

local function described_if_matching(uid, query)
  return matches(uid, query) and describe(uid)
end

-- A colon sorts after every digit.
local function count_under(prefix)
  return call('ZLEXCOUNT', INDEX, '[' .. prefix, '(' .. prefix .. ':')
end

-- Returns the prefix of each pair of a status and a definition that some run has and that the query
-- allows. It hops from pair to pair, so the number of runs does not count. Returns nil if there are
-- too many pairs for one script.
local function status_prefixes(query)
  local sections = {}
  if not query.statuses then sections[1] = { STATUSES, 'status\11' } end
  for status in pairs(query.statuses or {}) do
    sections[#sections + 1] = { STATUSES .. status .. '\t', STATUSES .. status .. '\n' }
  end
  local prefixes, hops = {}, 0
  for _, section in ipairs(sections) do
    local from, to = section[1], section[2]
    while true do
      local member = call('ZRANGEBYLEX', INDEX, '[' .. from, '(' .. to, 'LIMIT', '0', '1')[1]
      if not member then break end
      hops = hops + 1
      if hops > MOST_PAIRS then return nil end
      local prefix = member:sub(1, -47)
      local definition = prefix:match('\t(.*)\n')
      if not query.definitions or query.definitions[definition] then prefixes[#prefixes + 1] = prefix end
      from = prefix .. ':'
    end
  end
  return prefixes
end

local function has_status_index()
  return format >= INDEXED and call('HEXISTS', NAMES, 'indexed_up_to') == 0
end

-- Returns the prefixes of the ranges that hold every match, and the fewest other runs.
local function narrowest_prefixes(query)
  local best, fewest = nil, math.huge
  for _, prefix in ipairs(index_prefixes(query.parent, query.labels)) do
    local count = count_under(prefix)
    if count < fewest then best, fewest = { prefix }, count end
  end
  if not ((query.statuses or query.definitions) and has_status_index()) then return best end
  local prefixes = status_prefixes(query)
  if not prefixes then return best end
  local count = 0
  for _, prefix in ipairs(prefixes) do count = count + count_under(prefix) end
  if count < fewest then return prefixes end
  return best
end

-- Moves a range on to its next run, and sets its `number` and `uid`, which are nil at the end.
local function advance(range, newest_first)
  range.place = range.place + 1
  if range.place > #range.members then
    local prefix, last, size = range.prefix, range.number, tostring(range.size)
    if newest_first then
      local top = prefix .. (last and padded(last) or ':')
      range.members = call('ZREVRANGEBYLEX', INDEX, '(' .. top, '[' .. prefix, 'LIMIT', '0', size)
    else
      local bottom = prefix .. padded((last or 0) + 1)
      range.members = call('ZRANGEBYLEX', INDEX, '[' .. bottom, '(' .. prefix .. ':', 'LIMIT', '0', size)
    end
    range.place, range.size = 1, math.min(range.size * 2, SCAN_STEP)
  end
  range.number, range.uid = nil, nil
  if range.members[range.place] then range.number, range.uid = number_and_uid(range.members[range.place]) end
end

-- Returns the range whose run comes next, or nil if all have ended.
local function foremost(ranges, newest_first)
  local sign, best = newest_first and -1 or 1, nil
  for _, range in ipairs(ranges) do
    if range.number and (not best or sign * range.number < sign * best.number) then best = range end
  end
  return best
end

-- Looks at no more than SCAN_STEP runs past the number `last`, until it has `wanted` matches.
-- Returns the number of the last run that it looked at, or false if none is left, then the matches.
-- A damaged run counts as a match, and has its uid and a refusal in place of its fields.
local function list(query)
  check_namespace()
  query.definitions, query.statuses = set_of(query.definitions), set_of(query.statuses)
  local prefixes, ranges = narrowest_prefixes(query), {}
  for i, prefix in ipairs(prefixes) do
    local size = math.ceil(math.min(query.wanted, SCAN_STEP) / #prefixes)
    ranges[i] = { prefix = prefix, number = query.last, members = {}, place = 0, size = size }
    advance(ranges[i], query.newest_first)
  end
  local reply = { false }
  for looked_at = 1, SCAN_STEP do
    local range = foremost(ranges, query.newest_first)
    if not range then break end
    local whole, found = attempt(described_if_matching, range.uid, query)
    if not whole then found = { uid = range.uid, refusal = found } end
    if found then reply[#reply + 1] = { range.number, found } end
    if #reply > query.wanted or looked_at == SCAN_STEP then
      reply[1] = range.number
      break
    end
    advance(range, query.newest_first)
  end
  return cjson.encode(reply)
end
