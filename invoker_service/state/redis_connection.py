"""The connection to Redis. After a failure, commands fail fast until a probe succeeds."""

import asyncio
import logging
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from typing import Any

from redis import exceptions
from redis.asyncio import Redis
from redis.exceptions import RedisClusterException, RedisError, ResponseError
from throttled.exceptions import StoreUnavailableError

from invoker_service.state.redis_clients import MAX_CONNECTIONS, create_client
from mesh_core.errors import ConfigError, UnavailableError
from mesh_core.secrets.redaction import strip_url_credentials

log = logging.getLogger(__name__)

# Sets `now` to the server's time in milliseconds.
LUA_NOW = "local t = redis.call('TIME'); local now = t[1] * 1000 + math.floor(t[2] / 1000)"

_TIMEOUT_SECONDS = 1.0
_ERRORS = (RedisError, RedisClusterException, StoreUnavailableError, OSError)
_WRONG_SERVER_ERRORS = (exceptions.ReadOnlyError, exceptions.MovedError)
_UNAVAILABLE_MESSAGE = "Redis is unreachable or rejects writes."


class RedisConnection:
    def __init__(self, url: str) -> None:
        self._client = create_client(url)
        self._semaphore = asyncio.Semaphore(MAX_CONNECTIONS)
        self.location = strip_url_credentials(url)
        self.key_prefix = self._client.key_prefix
        self.redis = self._client.redis
        self.is_up = True
        self._last_cause = ""

    async def check_topology(self) -> None:
        """Raises `ConfigError` if Redis is up and requires another URL scheme."""
        with suppress(UnavailableError):
            async with self.acquire():
                await self._client.check_topology()

    @asynccontextmanager
    async def acquire(self) -> AsyncIterator[Redis]:
        """Raises `UnavailableError` immediately while `is_up` is false."""
        if not self.is_up:
            raise UnavailableError(_UNAVAILABLE_MESSAGE)
        try:
            async with asyncio.timeout(_TIMEOUT_SECONDS), self._semaphore:
                yield self.redis
        except _ERRORS as error:
            # Other error replies may be specific to one command, so only `probe` updates `is_up`.
            if isinstance(error, ResponseError) and not isinstance(error, _WRONG_SERVER_ERRORS):
                raise UnavailableError(f"Redis rejected a command: {error}") from None
            self._set_down(error)
            raise UnavailableError(_UNAVAILABLE_MESSAGE) from None

    async def run_script(self, source: str, key: str, *values: Any) -> Any:
        async with self.acquire() as redis:
            return await redis.eval(source, 1, key, *values)

    async def probe(self, source: str, key: str, *values: Any) -> Any:
        """Runs a script even while Redis is down, and sets `is_up` from the result.

        The script must begin with a write that needs memory, so that it fails as a claim would.
        """
        await self._client.refresh_primary()
        try:
            async with asyncio.timeout(_TIMEOUT_SECONDS), self._semaphore:
                if not self.is_up:
                    await self._client.disconnect()
                    await self._client.check_topology()
                result = await self.redis.eval(source, 1, key, *values)
        except (*_ERRORS, ConfigError) as error:
            self._set_down(error)
            raise UnavailableError(_UNAVAILABLE_MESSAGE) from None
        if not self.is_up:
            log.warning("Redis is usable again.")
            self.is_up, self._last_cause = True, ""
        return result

    def _set_down(self, error: Exception) -> None:
        cause = str(error) or f"no response in {_TIMEOUT_SECONDS:g} s"
        if self.is_up or (isinstance(error, ConfigError) and cause != self._last_cause):
            log.warning(
                "Redis cannot be used, so rate limits are local, nothing is cached, and calls with "
                "an idempotency key are rejected: %s",
                cause,
            )
        self.is_up, self._last_cause = False, cause

    async def close(self) -> None:
        await self._client.close()
