"""Separates the requests that a server sends after its handshake from those that a call raises.

A filesystem server requests roots at its start, and replaces its configured directories with them.
So a call whose caller could answer such a request is sent only after the start-up has ended.
"""

import asyncio
import contextlib
import math
from collections.abc import Awaitable, Callable
from contextvars import Context

from invoker_service.backends.mcp.input_history import InputHistory
from mesh_core.runtime.asyncio_tasks import wait_for_event

ROOTS_METHOD = "roots/list"
# Some servers request roots on a timer: the reference server does after 0.35 s.
_STARTUP_SECONDS = 1.0
# A session of this age that has not requested roots shows that later sessions need no wait.
_OBSERVATION_SECONDS = 3.0
_PING_TIMEOUT_SECONDS = 2.0

type Ping = Callable[[], Awaitable[object]]


class SessionStartup:
    def __init__(self, history: InputHistory) -> None:
        self._history = history
        self._loop = asyncio.get_running_loop()
        self._ends_at = math.inf
        self._roots_event = asyncio.Event()
        self._ping_task: asyncio.Task[None] | None = None

    def record_handshake(self, is_broken: Callable[[], bool]) -> None:
        self._ends_at = self._loop.time() + _STARTUP_SECONDS
        if self._history.requests_roots_at_start is None:
            self._loop.call_later(_OBSERVATION_SECONDS, self._end_observation, is_broken)

    def _end_observation(self, is_broken: Callable[[], bool]) -> None:
        if self._history.requests_roots_at_start is None and not is_broken():
            self._history.requests_roots_at_start = False

    def record_roots_request(self, has_calls: bool) -> bool:
        """Returns whether the server has sent the request on its own."""
        if has_calls and not self._expects_roots_request:
            return False
        self._history.requests_roots_at_start = True
        self._roots_event.set()
        return True

    @property
    def _expects_roots_request(self) -> bool:
        if self._roots_event.is_set() or self._history.requests_roots_at_start is False:
            return False
        is_pinging = self._ping_task is not None and not self._ping_task.done()
        return is_pinging or self._loop.time() < self._ends_at

    def has_ended(self, *, has_roots: bool) -> bool:
        is_pinged = self._ping_task is not None and self._ping_task.done()
        return is_pinged and not (has_roots and self._expects_roots_request)

    async def wait_for_end(self, ping: Ping, *, has_roots: bool) -> None:
        if self._ping_task is None:
            self._ping_task = asyncio.create_task(self._send_ping(ping), context=Context())
        await asyncio.wait([self._ping_task])
        while not self.has_ended(has_roots=has_roots):
            await wait_for_event(self._roots_event, self._ends_at - self._loop.time())

    async def _send_ping(self, ping: Ping) -> None:
        """Its response shows that the server has handled `initialized`, however slow it is."""
        started_at = self._loop.time()
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(_PING_TIMEOUT_SECONDS):
                await ping()
        self._ends_at += self._loop.time() - started_at
