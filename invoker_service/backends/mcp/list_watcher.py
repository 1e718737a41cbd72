"""Maintains a stream of list change notifications from an HTTP upstream.

The stream also detects a restart: it disconnects, and the tools may differ after it reconnects.
"""

import asyncio
import math
from collections.abc import Callable

from invoker_service.backends.mcp.messages import McpRequestError
from invoker_service.backends.mcp.session_pool import ANONYMOUS_TENANT, SessionPool
from mesh_core.model.outcome import Fault
from mesh_core.runtime.asyncio_tasks import cancel_tasks, wait_for_event
from mesh_core.runtime.backoff import compute_backoff

_INITIAL_DELAY_SECONDS = 0.25
_MAX_DELAY_SECONDS = 8.0
# Bounds the wait before listing, since some servers send no headers before their first event.
_OPEN_TIMEOUT_SECONDS = 0.5
# Exceeds the longest interval between health probes.
_PAUSE_SECONDS = 8.0


class ListChangeWatcher:
    def __init__(self, sessions: SessionPool, on_change: Callable[[], None]) -> None:
        self._sessions = sessions
        self._on_change = on_change
        self._task: asyncio.Task[None] | None = None
        # Set when the first listing may start. Changes between two streams are not notified.
        self._start_event = asyncio.Event()
        self._has_opened = False
        self._paused_until = -math.inf

    async def start(self) -> None:
        """Must be called before listing, so that no change is missed between the two."""
        if self._task and not self._task.done():
            return
        self._start_event.clear()
        self._task = asyncio.create_task(self._watch_changes())
        await wait_for_event(self._start_event, _OPEN_TIMEOUT_SECONDS)
        self._start_event.set()

    async def stop(self) -> None:
        if self._task:
            await cancel_tasks([self._task])

    def record_probe(self, *, is_down: bool) -> None:
        """While health probes fail, attempts to reconnect would only add to their load."""
        now = asyncio.get_running_loop().time()
        self._paused_until = now + _PAUSE_SECONDS if is_down else -math.inf

    def _on_stream_open(self) -> None:
        self._has_opened = True
        if self._start_event.is_set():
            self._on_change()
        self._start_event.set()

    async def _watch_changes(self) -> None:
        now, retry_index = asyncio.get_running_loop().time, 0
        while True:
            start_time, session = now(), self._sessions.watched_session
            was_open = session and not session.is_broken
            is_supported = await self._read_stream()
            self._start_event.set()
            if not is_supported:
                self._sessions.watched_session = None
                return
            if now() - start_time > _MAX_DELAY_SECONDS:
                retry_index = 0
            delay = compute_backoff(retry_index, _INITIAL_DELAY_SECONDS, _MAX_DELAY_SECONDS)
            # A server that reports the previous session as expired is available again.
            has_expired = was_open and session and session.is_broken
            await asyncio.sleep(_INITIAL_DELAY_SECONDS if has_expired else delay)
            retry_index += 1
            while now() < self._paused_until:
                await asyncio.sleep(_INITIAL_DELAY_SECONDS)
                retry_index = 0

    async def _read_stream(self) -> bool:
        """Blocks until the stream ends. Returns False if the upstream has no such stream."""
        session = None
        try:
            previous_session = self._sessions.watched_session
            session = await self._sessions.open(ANONYMOUS_TENANT, listing=True)
            self._sessions.watched_session = session
            if not session.supports_list_changed:
                if previous_session:
                    self._on_change()
                return False
            session.transport.on_listening = self._on_stream_open
            await session.listen()
        except McpRequestError as error:
            # Servers with no such stream also return 400 or 404, so a first rejection is final.
            if session and self._has_opened:
                failure = await self._sessions.classify_failure(session, error.failure)
                return session.is_broken or failure.fault is not Fault.ANSWERED
            return error.failure.fault is not Fault.ANSWERED
        return True
