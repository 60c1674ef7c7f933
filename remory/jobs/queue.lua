-- The queue's operations, each atomic. ARGV[1] is the lane's namespace, ARGV[2] names one, and the rest are its arguments.
-- A tenant or a session is named by its prefix in S3, and a job by its pending record's id.
--
--   remory:tenants             tenants with work, by when each was last served
--   remory:sessions:<tenant>   sessions with work, by when each may next be served
--   remory:jobs:<session>      its jobs, by submission
--   remory:waiting:<tenant>    all its jobs that have not ended, by arrival
--   remory:reserved:<either>   places held for submissions under way, by expiry
--   remory:records             each job's pending record
--   remory:lease:<session>     the token of the worker that has the session
--   remory:turn:<chore>        a lock, while some process does that chore
--   remory:ended               exists for a moment after a job has ended
--   remory:directory:<tenant>  each job's folder in S3, for an hour after a search (see directory.py)
--   remory:recent:<tenant>     that directory's jobs, by their last change
--   remory:service             what workers tell clients: the queue limit, the model and its actor
--
-- These are the compactions' keys. Another lane has its own, such as remory:research:tenants, but shares the last three.

local clock = redis.call('TIME')
local now = clock[1] + clock[2] / 1e6
local LANE = ARGV[1]
local TENANTS, RECORDS, ENDED, SERVICE = LANE .. 'tenants', LANE .. 'records', LANE .. 'ended', 'remory:service'
local RESERVATION_S, MOST_WAKE_UPS, SMALL_LIMIT = 120, 64, 8
local operations = {}

local function key(kind, name)
  return LANE .. kind .. ':' .. name
end

local function oldest_age(tenant)
  local oldest = redis.call('ZRANGE', key('waiting', tenant), 0, 0, 'WITHSCORES')
  return oldest[2] and now - oldest[2] or 0
end

local function drop_if_empty(tenant, session)
  if redis.call('EXISTS', key('jobs', session)) == 0 then
    redis.call('ZREM', key('sessions', tenant), session)
    if redis.call('EXISTS', key('sessions', tenant)) == 0 then
      redis.call('ZREM', TENANTS, tenant)
    end
  end
end

-- Compactions and research share the directory. Indexing has no id of its own, and is left out.
local function note_in_directory(tenant, session, id)
  local directory, recent = 'remory:directory:' .. tenant, 'remory:recent:' .. tenant
  local life_ms = redis.call('PTTL', directory)
  local generation, job = string.match(id, '^(%w+)-(%x+)-')
  if life_ms > 0 and job then
    redis.call('HSET', directory, job, session .. generation .. '/')
    redis.call('ZADD', recent, now, job)
    redis.call('PEXPIRE', recent, life_ms)
  end
end

-- The token is gone if Redis has lost its data since the listing began.
function operations.seal_directory(tenant, token)
  if redis.call('HEXISTS', key('directory', tenant), token) == 1 then
    redis.call('HSET', key('directory', tenant), 'whole', 'yes')
  end
end

local function reservations(name)
  redis.call('ZREMRANGEBYSCORE', key('reserved', name), '-inf', now)
  return redis.call('ZCARD', key('reserved', name))
end

function operations.give_up(tenant, session, token)
  redis.call('ZREM', key('reserved', tenant), token)
  redis.call('ZREM', key('reserved', session), token)
end

-- It must come before any other write, after which Redis would refuse nothing.
function operations.has_room()
  local reply = redis.pcall('SET', 'remory:room', '', 'PX', 1)
  if reply.err and not string.find(reply.err, 'OOM') then
    error(reply)
  end
  return reply.err and 0 or 1
end

function operations.reserve(tenant, session, token, own_limit, default_limit)
  local has_room = operations.has_room() == 1
  local service = redis.call('HMGET', SERVICE, 'queue_limit', 'model')
  local theirs, ours = tonumber(service[1] or ''), tonumber(own_limit)
  local limit = math.min(theirs or ours or tonumber(default_limit), ours or math.huge)
  local session_limit = math.max(math.floor(limit / 2), math.min(limit, SMALL_LIMIT))
  local full = ''
  if not has_room then
    full = 'redis'
  elseif redis.call('ZCARD', key('waiting', tenant)) + reservations(tenant) >= limit then
    full = 'tenant'
  elseif redis.call('ZCARD', key('jobs', session)) + reservations(session) >= session_limit then
    full, limit = 'session', session_limit
  else
    for _, name in ipairs({tenant, session}) do
      redis.call('ZADD', key('reserved', name), now + RESERVATION_S, token)
      redis.call('EXPIRE', key('reserved', name), RESERVATION_S)
    end
  end
  return {full, limit, tostring(oldest_age(tenant)), service[2] or ''}
end

function operations.enqueue(tenant, session, id, submission, record, reservation)
  local leased_s = math.max(0, redis.call('PTTL', key('lease', session))) / 1000
  operations.give_up(tenant, session, reservation)
  redis.call('HSET', RECORDS, id, record)
  note_in_directory(tenant, session, id)
  redis.call('ZADD', key('jobs', session), submission, id)
  redis.call('ZADD', key('sessions', tenant), 'NX', now + leased_s, session)
  redis.call('ZADD', TENANTS, 'NX', now, tenant)
  return redis.call('ZADD', key('waiting', tenant), 'NX', now, id)
end

-- Takes the session's lease, or renews it. When it lapses, the session's turn comes again by itself.
function operations.hold(tenant, session, token, lease_s)
  if (redis.call('GET', key('lease', session)) or token) ~= token then
    return 0
  end
  redis.call('SET', key('lease', session), token, 'PX', math.ceil(lease_s * 1000))
  redis.call('ZADD', key('sessions', tenant), 'XX', now + lease_s, session)
  return 1
end

-- A session's newest job goes first, since its memory makes the older ones needless.
function operations.claim(token, lease_s)
  for _, tenant in ipairs(redis.call('ZRANGE', TENANTS, 0, -1)) do
    for _, session in ipairs(redis.call('ZRANGEBYSCORE', key('sessions', tenant), '-inf', now, 'LIMIT', 0, 8)) do
      local id = redis.call('ZRANGE', key('jobs', session), -1, -1)[1]
      if id and operations.hold(tenant, session, token, lease_s) == 1 then
        redis.call('ZADD', TENANTS, now, tenant)
        note_in_directory(tenant, session, id)
        return redis.call('HGET', RECORDS, id)
      end
      drop_if_empty(tenant, session)
    end
  end
end

function operations.older_than(session, submission)
  local records = {}
  for _, id in ipairs(redis.call('ZRANGEBYSCORE', key('jobs', session), '-inf', '(' .. submission)) do
    table.insert(records, redis.call('HGET', RECORDS, id))
  end
  return records
end

function operations.release(tenant, session, token, delay_s)
  if (redis.call('GET', key('lease', session)) or token) == token then
    redis.call('DEL', key('lease', session))
    redis.call('ZADD', key('sessions', tenant), 'XX', now + delay_s, session)
  end
end

function operations.remove(tenant, session, id, news)
  redis.call('ZREM', key('jobs', session), id)
  redis.call('ZREM', key('waiting', tenant), id)
  redis.call('HDEL', RECORDS, id)
  note_in_directory(tenant, session, id)
  drop_if_empty(tenant, session)
  redis.call('SET', ENDED, '', 'PX', 1000)
  redis.call('PUBLISH', key('events', session), news)
end

-- How many more sessions could be served now than Celery holds messages.
function operations.shortfall(celery_queue)
  local ready = 0
  for _, tenant in ipairs(redis.call('ZRANGE', TENANTS, 0, -1)) do
    ready = ready + redis.call('ZCOUNT', key('sessions', tenant), '-inf', now)
    if ready >= MOST_WAKE_UPS then
      break
    end
  end
  return math.min(ready, MOST_WAKE_UPS) - redis.call('LLEN', celery_queue)
end

-- The gap between one job and an agent's next does not count as a rest.
function operations.is_busy()
  return redis.call('EXISTS', TENANTS, ENDED)
end

function operations.depths()
  local rows = {}
  for _, tenant in ipairs(redis.call('ZRANGE', TENANTS, 0, -1)) do
    table.insert(rows, {tenant, redis.call('ZCARD', key('waiting', tenant)), tostring(oldest_age(tenant))})
  end
  return rows
end

function operations.try_lock(name, duration_ms, is_ours)
  if is_ours == '' and redis.call('EXISTS', key('turn', name)) == 1 then
    return 0
  end
  redis.call('SET', key('turn', name), '', 'PX', duration_ms)
  return 1
end

function operations.announce(...)
  redis.call('HSET', SERVICE, ...)
end

-- At maxmemory, Redis refuses a script only if its first write could add memory. Work that was accepted must go on,
-- since that is what frees memory, so these begin by deleting nothing.
local GO_ON_WHEN_FULL = {enqueue = true, hold = true, claim = true, try_lock = true, announce = true}
if GO_ON_WHEN_FULL[ARGV[2]] then
  redis.call('DEL', 'remory:nothing')
end
return operations[ARGV[2]](unpack(ARGV, 3))
