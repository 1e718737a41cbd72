"""Policy stores that invokers share through Redis or Valkey.

While Redis is unavailable, rate limits and `Retry-After` delays are local, every cache lookup
misses, and idempotency claims are rejected.
"""

import asyncio
import math
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from datetime import timedelta
from functools import partial
from itertools import chain
from time import monotonic
from typing import Any, cast

from throttled.asyncio import Quota, Rate, RedisStore, Throttled
from throttled.store import ConnectionFactory

from invoker_service.state import PolicyStores
from invoker_service.state.local_rate_limit import LocalLimiter, LocalRetryAfterStore
from invoker_service.state.redis_connection import LUA_NOW, RedisConnection
from invoker_service.state.redis_idempotency import RedisIdempotencyStore
from invoker_service.state.redis_tasks import RedisTaskStore
from mesh_core.errors import UnavailableError
from mesh_core.model.policy import RateLimit
from mesh_core.runtime.asyncio_tasks import cancel_tasks, wait_for_event
from mesh_core.telemetry import metrics

# The limiter counts whole tokens, so a call costs many, which allows a fractional capacity.
_TOKENS_PER_CALL = 1000
_POLL_SECONDS = 0.1
MAX_CACHE_BYTES = 128 << 20
_MAX_CACHE_TTL_SECONDS = 7 * 24 * 3600

# Publishes this replica's new `Retry-After` delays and returns all, using only the server's clock.
# The first command is a no-op that fails on a server that is out of memory or read-only.
_SYNC_DELAYS_SCRIPT = f"""{LUA_NOW}
redis.call('ZADD', KEYS[1], 'XX', 0, '')
for i = 1, #ARGV, 2 do redis.call('ZADD', KEYS[1], 'GT', now + ARGV[i + 1], ARGV[i]) end
redis.call('ZREMRANGEBYSCORE', KEYS[1], '-inf', now)
local delays = redis.call('ZRANGE', KEYS[1], 0, -1, 'WITHSCORES')
for i = 2, #delays, 2 do delays[i] = delays[i] - now end
return delays
"""
# Redis must not evict idempotency records, so the cache evicts its own oldest entries.
_CACHE_PUT_SCRIPT = """
local log, used = ARGV[4] .. ':cache-log', ARGV[4] .. ':cache-bytes'
local size = #ARGV[1] + 2 * #KEYS[1] + 200
redis.call('SET', KEYS[1], ARGV[1], 'PX', ARGV[2])
redis.call('RPUSH', log, size .. ' ' .. KEYS[1])
local total = redis.call('INCRBY', used, size)
while total > tonumber(ARGV[3]) do
    local oldest = redis.call('LPOP', log)
    if not oldest then return redis.call('DEL', used) end
    local freed, key = string.match(oldest, '^(%d+) (.*)$')
    redis.call('DEL', key)
    total = redis.call('DECRBY', used, freed)
end
"""


class RedisCache:
    def __init__(self, connection: RedisConnection) -> None:
        self._connection, self._prefix = connection, connection.key_prefix

    async def get(self, key: str) -> bytes | None:
        with suppress(UnavailableError):
            async with self._connection.acquire() as redis:
                return cast(bytes | None, await redis.get(f"{self._prefix}:cache:{key}"))
        return None

    async def put(self, key: str, data: bytes, retention_seconds: float | None) -> None:
        ttl_ms = math.ceil(min(retention_seconds or math.inf, _MAX_CACHE_TTL_SECONDS) * 1000)
        cache_key, values = f"{self._prefix}:cache:{key}", (data, ttl_ms, MAX_CACHE_BYTES)
        with suppress(UnavailableError):
            await self._connection.run_script(_CACHE_PUT_SCRIPT, cache_key, *values, self._prefix)


class SharedClientFactory(ConnectionFactory):
    """Injects the mesh's client into `throttled`, which would never close one that it created."""

    def connect(self, url: str | None = None) -> Any:
        return self.options["GET_CLIENT"]()


class RedisLimiter:
    def __init__(self, connection: RedisConnection, name: str, limit: RateLimit) -> None:
        self._connection = connection
        self._fallback = LocalLimiter(limit)
        rate, capacity = self._fallback.rate, self._fallback.capacity
        daily_rate = Rate(timedelta(days=1), math.ceil(rate * _TOKENS_PER_CALL * 86400))
        store_options = {
            "CONNECTION_FACTORY_CLASS": f"{__name__}.{SharedClientFactory.__name__}",
            # A function, since throttled makes a deep copy of the options.
            "GET_CLIENT": lambda: connection.redis,
        }
        self._shared_limiter = Throttled(
            key=name,
            key_prefix=connection.key_prefix,
            using="gcra",
            quota=Quota(daily_rate, burst=int(capacity * _TOKENS_PER_CALL)),
            store=RedisStore(options=store_options),
        )

    async def _request_permit(self) -> float:
        """Returns 0 if a permit was acquired, else the seconds to wait before retrying."""
        async with self._connection.acquire():
            result = await self._shared_limiter.limit(cost=_TOKENS_PER_CALL)
        return max(result.state.retry_after, 0.001) if result.limited else 0

    async def try_acquire(self) -> bool:
        try:
            return not await self._request_permit()
        except UnavailableError:
            return await self._fallback.try_acquire()

    async def acquire(self) -> None:
        try:
            while delay := await self._request_permit():
                await asyncio.sleep(delay)
        except UnavailableError:
            await self._fallback.acquire()


class RedisRetryAfterStore:
    """Synchronizes in the background, so that a call never waits for Redis."""

    def __init__(self, connection: RedisConnection) -> None:
        self._local = LocalRetryAfterStore(monotonic)
        self.get_remaining_seconds = self._local.get_remaining_seconds
        self.is_empty = self._local.is_empty
        self._connection = connection
        self._key = f"{connection.key_prefix}:pauses"
        self._unpublished_scopes: set[str] = set()
        self._change_event = asyncio.Event()

    def extend(self, scopes: Sequence[str], seconds: float) -> None:
        self._local.extend(scopes, seconds)
        self._unpublished_scopes.update(scopes)
        self._change_event.set()

    async def run_sync_loop(self) -> None:
        """Runs until cancelled. Also serves as the health probe for Redis."""
        while True:
            self._change_event.clear()
            scopes, self._unpublished_scopes = self._unpublished_scopes, set()
            delays_ms = {s: int(self.get_remaining_seconds([s]) * 1000) for s in scopes}
            script_args = chain.from_iterable(delays_ms.items())
            try:
                delays = await self._connection.probe(_SYNC_DELAYS_SCRIPT, self._key, *script_args)
            except UnavailableError:
                self._unpublished_scopes |= scopes
            else:
                for scope, remaining_ms in zip(delays[::2], delays[1::2], strict=True):
                    self._local.extend([scope.decode()], remaining_ms / 1000)
            await wait_for_event(self._change_event, _POLL_SECONDS)


@dataclass
class RedisStores(PolicyStores[RedisCache]):
    retry_after_store: RedisRetryAfterStore
    connection: RedisConnection
    # `idempotency` may be a wrapper around this store.
    idempotency_store: RedisIdempotencyStore
    _tasks: list[asyncio.Task[None]] = field(default_factory=list)

    def open_task_store(self, record_use: Callable[[], None]) -> RedisTaskStore:
        return RedisTaskStore(self.connection)

    def start(self) -> None:
        self._tasks.append(asyncio.create_task(self.retry_after_store.run_sync_loop()))
        metrics.register_dependency("invoker", "redis", self._is_usable)

    def _is_usable(self) -> bool:
        return self.connection.is_up and not self.idempotency_store.is_evicting

    async def close(self) -> None:
        await cancel_tasks(self._tasks)
        await self.idempotency.close()
        await self.connection.close()


def create_redis_stores(url: str) -> RedisStores:
    """Raises `ConfigError` for an invalid `url`. Does not connect to Redis."""
    connection = RedisConnection(url)
    store = RedisIdempotencyStore(connection)
    cache, retry_after_store = RedisCache(connection), RedisRetryAfterStore(connection)
    create_limiter = partial(RedisLimiter, connection)
    return RedisStores(cache, store, retry_after_store, create_limiter, connection, store)
