"""Idempotency records in Redis, which can lose them by a flush, an eviction or a failover."""

import secrets
from collections import Counter
from typing import Any

from invoker_service.state import (
    KEY_TTL_SECONDS,
    OWNER_TIMEOUT_SECONDS,
    IdempotencyRecord,
    RestoringError,
    StoreIdentity,
)
from invoker_service.state.redis_connection import LUA_NOW, RedisConnection
from mesh_core.errors import UnavailableError

# Regenerates the store's id if it is empty, or its claim count is below the highest known count.
# `checked_at` lags the clock, so after a rollback all records before it are intact.
_CHECK_STORE = f"""{LUA_NOW}
local store, new_id, seen_id, seen_count = ARGV[1], ARGV[2], ARGV[3], tonumber(ARGV[4])
local function read_info(section, pattern)
    local text = redis.pcall('INFO', section)
    return type(text) == 'string' and string.match(text, pattern)
end
if read_info('stats', 'evicted_keys:[1-9]') and not read_info('memory', 'policy:noeviction') then
    redis.call('DEL', store)
    return false
end
local id, count, checked_at, intact_until = unpack(
    redis.call('HMGET', store, 'id', 'claim_count', 'checked_at', 'intact_until'))
if not id or (id == seen_id and tonumber(count) < seen_count) then
    id, count, intact_until, checked_at = new_id, 0, checked_at or 0, 0
    redis.call('HSET', store, 'id', id, 'claim_count', count, 'intact_until', intact_until)
end
if now - checked_at > 10000 then redis.call('HSET', store, 'checked_at', now) end
"""
_IDENTIFY = f"{_CHECK_STORE} return {{id, count, intact_until}}"
_CLAIM = f"""{_CHECK_STORE}
if ARGV[5] ~= '' and ARGV[5] ~= id then return {{id, count}} end
local found = redis.call('HMGET', KEYS[1], 'arguments', 'outcome', 'seen_at')
if found[1] then return {{id, count, found[1], found[2], now - found[3]}} end
redis.call('HSET', KEYS[1], 'arguments', ARGV[6], 'owner', ARGV[7], 'seen_at', now)
redis.call('EXPIRE', KEYS[1], {KEY_TTL_SECONDS})
return {{id, redis.call('HINCRBY', store, 'claim_count', 1)}}
"""
_IF_OWNER = "if redis.call('HGET', KEYS[1], 'owner') ~= ARGV[1] then return end"
_UPDATE = f"""{LUA_NOW}
local owner, outcome, seen_at = unpack(redis.call('HMGET', KEYS[1], 'owner', 'outcome', 'seen_at'))
local is_abandoned = owner and not outcome and now - seen_at >= {OWNER_TIMEOUT_SECONDS * 1000}
if owner ~= ARGV[1] and not is_abandoned then return end
redis.call('HSET', KEYS[1], 'owner', ARGV[1], 'seen_at', now, unpack(ARGV, 2))
redis.call('EXPIRE', KEYS[1], {KEY_TTL_SECONDS})
"""
_RELEASE = f"{_IF_OWNER} redis.call('DEL', KEYS[1])"


class RedisIdempotencyStore:
    def __init__(self, connection: RedisConnection) -> None:
        self._connection = connection
        self._owner = secrets.token_hex(8)
        self._prefix = f"{connection.key_prefix}:key:"
        self._store_key = f"{connection.key_prefix}:store"
        self._last_store_id, self.claim_counts = "", Counter[str]()
        self.is_evicting = False

    async def read_identity(self) -> StoreIdentity:
        if not self._last_store_id:
            # The id selects the count to check.
            await self._run_checked_script(_IDENTIFY, self._store_key)
        store_id, (intact_until_ms,) = await self._run_checked_script(_IDENTIFY, self._store_key)
        intact_until = int(intact_until_ms) / 1000
        return StoreIdentity(store_id, self._connection.location, intact_until=intact_until)

    async def claim(self, key: str, arguments: str, store_id: str = "") -> IdempotencyRecord | None:
        values = (store_id, arguments, self._owner)
        actual_id, record = await self._run_checked_script(_CLAIM, self._prefix + key, *values)
        if store_id not in ("", actual_id):
            raise RestoringError
        if not record:
            return None
        digest, outcome, idle_ms = record
        return IdempotencyRecord(digest.decode(), outcome, idle_ms / 1000)

    async def renew(self, key: str) -> None:
        await self._connection.run_script(_UPDATE, self._prefix + key, self._owner)

    async def finish(self, key: str, outcome: bytes) -> None:
        values = (self._owner, "outcome", outcome)
        await self._connection.run_script(_UPDATE, self._prefix + key, *values)

    async def release(self, key: str) -> None:
        await self._connection.run_script(_RELEASE, self._prefix + key, self._owner)

    async def close(self) -> None: ...

    async def _run_checked_script(self, script: str, key: str, *args: str) -> tuple[str, list[Any]]:
        """Runs a script that begins with `_CHECK_STORE`. Returns the store id and other values."""
        # The store's key is an argument, since a Cluster of one shard rejects two declared slots.
        known_count = self.claim_counts[self._last_store_id]
        check_args = (self._store_key, secrets.token_hex(16), self._last_store_id, known_count)
        reply = await self._connection.run_script(script, key, *check_args, *args)
        self.is_evicting = not reply
        if self.is_evicting:
            raise UnavailableError(
                "Redis has evicted keys, so it may have lost idempotency records. Set its "
                "maxmemory-policy to noeviction."
            )
        store_id, count = reply[0].decode(), int(reply[1])
        # Replies on different connections arrive in any order.
        self.claim_counts[store_id] = max(count, self.claim_counts[store_id])
        self._last_store_id = store_id
        return store_id, reply[2:]
