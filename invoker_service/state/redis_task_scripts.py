"""The Lua scripts of the task store. Under the prefix `tasks:`, the keys are:

store                The epoch, and the sequence number of the last write.
task:ID              The record, its principal, its runner, and its size with the payload.
payload:{ID}         The payload's chunks, by index. The hash tag lets a Cluster of one shard
                     rename an upload to it.
principal:ID         The set of a principal's tasks.
usage, usage:ID      The fields of `TaskUsage` by index, in total and for a principal.
runner:ID            The set of a runner's unfinished tasks.
leases               Runners by the expiry of their lease.
changes, expiries    Tasks by the sequence number of their last write, and by expiry.
"""

from invoker_service.state.redis_connection import LUA_NOW
from invoker_service.state.tasks import COLLECTION_BATCH_SIZE, NO_RUNNER

# A command blocks Redis, and must end within the connection's timeout.
CHUNK_BYTES = 1 << 20
_UPLOAD_TTL_SECONDS = 600

# The only declared key is `store`. The others are on the same shard.
_PREFIX = "local prefix = string.sub(KEYS[1], 1, -#'store' - 1)"
# An ACL may forbid INFO. Tasks leave part of `maxmemory` free: a full Redis rejects all writes.
_READ_INFO = """
local function read_info(section, pattern)
    local text = redis.pcall('INFO', section)
    return type(text) == 'string' and string.match(text, pattern) or ''
end
local function exceeds_memory(size, fraction)
    local limit = tonumber(read_info('memory', '%smaxmemory:(%d+)')) or 0
    return limit > 0 and read_info('memory', 'used_memory:(%d+)') + size > fraction * limit
end
"""
# A restart or a failover may lose writes that no running invoker has seen, so it starts an epoch.
_CHECK_EPOCH = f"""{_PREFIX} {_READ_INFO}
local server = read_info('server', 'run_id:(%x+)')
    .. read_info('replication', 'master_replid:(%x+)')
local epoch, sequence, last_server = unpack(
    redis.call('HMGET', KEYS[1], 'epoch', 'sequence', 'server'))
sequence = tonumber(sequence) or 0
if server ~= last_server or (epoch == ARGV[2] and sequence < tonumber(ARGV[3])) then
    epoch = ARGV[1]
    redis.call('HSET', KEYS[1], 'epoch', epoch, 'sequence', sequence, 'server', server)
end
"""
READ_CHANGES = f"""{_CHECK_EPOCH}
return {{epoch, sequence, redis.call('ZRANGEBYSCORE', prefix .. 'changes', '(' .. ARGV[4], '+inf')}}
"""
WRITE = f"""{_CHECK_EPOCH}
local expected_epoch, id, principal, expected, record, runner, expires_at, payload_size, chunk,
    upload = unpack(ARGV, 4, 13)
local function reply(...)
    if upload ~= '' then redis.call('UNLINK', upload) end
    return {{epoch, sequence, ...}}
end
if expected_epoch ~= '' and expected_epoch ~= epoch then return reply('epoch') end
local key, payload_key = prefix .. 'task:' .. id, prefix .. 'payload:{{' .. id .. '}}'
local old_record, old_size, old_runner = unpack(
    redis.call('HMGET', key, 'record', 'size', 'runner'))
if (old_record or '') ~= expected then return reply('conflict', old_record or '') end
if upload ~= '' and redis.call('HLEN', upload) ~= math.ceil(payload_size / {CHUNK_BYTES}) - 1 then
    return reply('epoch')
end
old_size = tonumber(old_size) or 0
local size = #record + (tonumber(payload_size) or old_size - #expected)
local is_unfinished = tonumber(expires_at) == 0
local deltas = {{
    (is_unfinished and 1 or 0) - (old_runner and 1 or 0), old_record and 0 or 1, size - old_size}}
local usage_keys = {{prefix .. 'usage:' .. principal, prefix .. 'usage'}}
for index = 0, #ARGV - 14 do
    local field = index % 3 + 1
    local used = tonumber(redis.call('HGET', usage_keys[index < 3 and 1 or 2], field)) or 0
    if deltas[field] > 0 and used + deltas[field] > tonumber(ARGV[14 + index]) then
        return reply('limit', index)
    end
end
if #ARGV > 13 and deltas[3] > 0 and exceeds_memory(0, old_record and 0.9 or 0.75) then
    return reply('memory')
end
redis.call('HSET', key, 'record', record, 'size', size, 'principal', principal)
for _, usage_key in ipairs(usage_keys) do
    for field, delta in ipairs(deltas) do redis.call('HINCRBY', usage_key, field, delta) end
end
if payload_size ~= '' then
    redis.call('UNLINK', payload_key)
    if upload ~= '' then
        redis.call('RENAME', upload, payload_key)
        redis.call('PERSIST', payload_key)
    end
    redis.call('HSET', payload_key, 0, chunk)
end
if old_runner then redis.call('SREM', prefix .. 'runner:' .. old_runner, id) end
if is_unfinished then
    redis.call('HSET', key, 'runner', runner)
    redis.call('SADD', prefix .. 'runner:' .. runner, id)
    redis.call('ZADD', prefix .. 'leases', 'NX', 0, runner)
else
    redis.call('HDEL', key, 'runner')
    redis.call('ZADD', prefix .. 'expiries', expires_at, id)
end
redis.call('SADD', prefix .. 'principal:' .. principal, id)
sequence = redis.call('HINCRBY', KEYS[1], 'sequence', 1)
redis.call('ZADD', prefix .. 'changes', sequence, id)
return reply('written')
"""
UPLOAD_CHUNK = f"""{_READ_INFO}
if ARGV[1] == '1' then redis.call('DEL', KEYS[1]) end
if exceeds_memory(ARGV[3], 0.9) then
    redis.call('UNLINK', KEYS[1])
    return 0
end
redis.call('HSET', KEYS[1], ARGV[1], ARGV[2])
redis.call('EXPIRE', KEYS[1], {_UPLOAD_TTL_SECONDS})
return 1
"""
RENEW_LEASE = f"{LUA_NOW} {_PREFIX} redis.call('ZADD', prefix .. 'leases', now + ARGV[2], ARGV[1])"
COLLECT_ORPHANS = f"""{LUA_NOW} {_PREFIX}
local limit, expiries = {COLLECTION_BATCH_SIZE}, prefix .. 'expiries'
for _, id in ipairs(redis.call('ZRANGEBYSCORE', expiries, 0, now / 1000, 'LIMIT', 0, limit)) do
    redis.call('ZREM', expiries, id)
    redis.call('ZREM', prefix .. 'changes', id)
    local principal, size = unpack(
        redis.call('HMGET', prefix .. 'task:' .. id, 'principal', 'size'))
    redis.call('UNLINK', prefix .. 'task:' .. id)
    redis.call('UNLINK', prefix .. 'payload:{{' .. id .. '}}')
    if principal then
        redis.call('SREM', prefix .. 'principal:' .. principal, id)
        for _, usage_key in ipairs({{prefix .. 'usage:' .. principal, prefix .. 'usage'}}) do
            redis.call('HINCRBY', usage_key, 3, -size)
            if redis.call('HINCRBY', usage_key, 2, -1) <= 0 then redis.call('DEL', usage_key) end
        end
    end
end
local orphans = {{}}
for _, runner in ipairs(redis.call('ZRANGEBYSCORE', prefix .. 'leases', 0, now)) do
    local key = prefix .. 'runner:' .. runner
    if redis.call('EXISTS', key) == 0 then
        redis.call('ZREM', prefix .. 'leases', runner)
    elseif runner == '{NO_RUNNER}' or (ARGV[2] == '1' and runner ~= ARGV[1]) then
        for _, id in ipairs(redis.call('SRANDMEMBER', key, limit - #orphans)) do
            table.insert(orphans, {{id, runner}})
        end
    end
end
return orphans
"""
READ_RECORDS = f"""{_PREFIX}
local records = {{}}
for index, id in ipairs(ARGV) do
    records[index] = redis.call('HGET', prefix .. 'task:' .. id, 'record') or ''
end
return records
"""
READ_CHUNK = "return {redis.call('HLEN', KEYS[1]), redis.call('HGET', KEYS[1], ARGV[1]) or ''}"
