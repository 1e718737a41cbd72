"""A connection pool that reuses no connection that the server may be about to close."""

import asyncio
import math
from dataclasses import dataclass, field
from functools import partial
from time import monotonic

import aiohttp
from aiohttp.client_proto import ResponseHandler
from aiohttp.connector import Connection
from aiohttp.tracing import Trace
from cachetools import LRUCache

from mesh_core.runtime.http_response import HttpResponse
from mesh_core.runtime.idle_timeout import (
    MIN_REUSE_SECONDS,
    OBSERVATION_SECONDS,
    IdleTimeoutEstimate,
    parse_max_idle_seconds,
)

_MAX_ORIGINS = 4096
# A connection that closes this soon after its reuse, without a response, raced with the request.
_MAX_RACE_SECONDS = 1.0


@dataclass(slots=True)
class _Origin:
    estimate: IdleTimeoutEstimate = field(default_factory=lambda: IdleTimeoutEstimate(monotonic))
    # A connection that is too old to reuse, and stays open to verify the estimate.
    observed_connection: Connection | None = None


@dataclass(slots=True)
class _ConnectionState:
    origin: _Origin
    protocol: ResponseHandler
    # None while it is in use.
    idle_since: float | None = None
    # When it was last reused and how long it had been idle, until the response starts.
    reuse: tuple[float, float] | None = None
    # From the `Keep-Alive` header.
    max_idle_seconds: float = math.inf

    def record_release(self) -> None:
        self.idle_since = None if self.protocol.should_close else monotonic()

    def record_close(self) -> None:
        now, estimate = monotonic(), self.origin.estimate
        if self.reuse is None:
            if self.idle_since is not None and now - self.idle_since > MIN_REUSE_SECONDS:
                estimate.record_close(now - self.idle_since)
        # A release before the response means that the request was cancelled.
        elif self.idle_since is None:
            reused_at, idle_seconds = self.reuse
            if idle_seconds > MIN_REUSE_SECONDS and now - reused_at < _MAX_RACE_SECONDS:
                estimate.record_lost_request(idle_seconds)


class IdleAwareConnector(aiohttp.TCPConnector):
    def __init__(self) -> None:
        # Endpoints have their own concurrency limits; a shared one would couple upstreams.
        super().__init__(limit=0, keepalive_timeout=OBSERVATION_SECONDS)
        self._origins = LRUCache[object, _Origin](_MAX_ORIGINS)
        self._states: dict[ResponseHandler | None, _ConnectionState] = {}

    async def connect(
        self, req: aiohttp.ClientRequest, traces: list[Trace], timeout: aiohttp.ClientTimeout
    ) -> Connection:
        while True:
            connection = await super().connect(req, traces, timeout)
            state = self._states.get(connection.protocol) or self._track(connection, req)
            now = monotonic()
            idle_seconds = 0 if state.idle_since is None else now - state.idle_since
            if idle_seconds <= min(state.max_idle_seconds, state.origin.estimate.max_idle_seconds):
                state.idle_since, state.reuse = None, (now, idle_seconds)
                connection.add_callback(state.record_release)
                return connection
            self._retire(connection, state, idle_seconds)

    def record_response(self, response: HttpResponse) -> None:
        if state := self._states.get(response.protocol):
            state.reuse = None
            if header := response.headers.get("Keep-Alive"):
                state.max_idle_seconds = parse_max_idle_seconds(header)

    def _track(self, connection: Connection, request: aiohttp.ClientRequest) -> _ConnectionState:
        assert connection.protocol is not None
        origin = self._origins.setdefault(request.connection_key, _Origin())
        state = _ConnectionState(origin, connection.protocol)
        if closed := connection.protocol.closed:
            self._states[connection.protocol] = state
            closed.add_done_callback(partial(self._on_close, state))
        return state

    def _retire(self, connection: Connection, state: _ConnectionState, idle_seconds: float) -> None:
        if state.origin.observed_connection is None:
            state.origin.observed_connection = connection
            delay = OBSERVATION_SECONDS - idle_seconds + MIN_REUSE_SECONDS
            asyncio.get_running_loop().call_later(delay, connection.close)
        else:
            state.idle_since = None
            connection.close()

    def _on_close(self, state: _ConnectionState, closed: asyncio.Future[None]) -> None:
        if not closed.cancelled():
            # Retrieves the error of a reset, which asyncio would otherwise log.
            closed.exception()
        del self._states[state.protocol]
        state.record_close()
        origin = state.origin
        connection = origin.observed_connection
        if connection and connection.protocol in (state.protocol, None):
            origin.observed_connection = None
            connection.close()
