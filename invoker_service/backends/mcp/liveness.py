"""Detects a frozen subprocess or a stalled HTTP+SSE stream, which stays open but never responds.

A synchronous server cannot respond to a ping while it runs a call, so silence alone is no evidence.
New calls are not sent to a silent server. It is frozen if it stays silent once the callers of
all earlier calls have left.
"""

import asyncio
import math
from collections.abc import Awaitable, Callable
from contextvars import Context

from invoker_service.backends.mcp.duplex_transport import DuplexTransport
from mesh_core.runtime.asyncio_tasks import cancel_tasks

# A server that owes a response for this long must respond to a probe before it gets another call.
_MAX_SILENCE_SECONDS = 0.5
_CHECK_INTERVAL_SECONDS = 0.5
# For a server that ignores `ping`.
_FALLBACK_METHOD = "tools/list"


class LivenessMonitor:
    """`send_probe` takes a method, which is empty for a ping."""

    def __init__(
        self, transport: DuplexTransport, send_probe: Callable[[str], Awaitable[object]]
    ) -> None:
        self._transport, self._send_probe = transport, send_probe
        self._loop = asyncio.get_running_loop()
        self._now = self._loop.time
        self._task: asyncio.Task[None] | None = None
        self._timer: asyncio.TimerHandle | None = None
        self._cancelled_at = -math.inf

    @property
    def is_silent(self) -> bool:
        silent_seconds = self._now() - self._transport.active_at
        return silent_seconds > _MAX_SILENCE_SECONDS and self._is_response_due

    @property
    def _is_response_due(self) -> bool:
        transport = self._transport
        return bool(transport.calls or self._task) or transport.active_at <= self._cancelled_at

    def record_send(self) -> None:
        """Must be called before a call is sent. Silence counts only while a response is due."""
        if not self._is_response_due:
            self._transport.active_at = self._now()

    def record_cancellation(self) -> None:
        """Schedules a check, which any response makes unnecessary."""
        self._cancelled_at = self._now()
        self._timer = self._timer or self._loop.call_later(_MAX_SILENCE_SECONDS, self._on_timer)

    def _on_timer(self) -> None:
        self._timer = None
        if self._transport.active_at <= self._cancelled_at and not self._transport.is_broken:
            self.start_check()

    def start_check(self) -> asyncio.Task[None]:
        """Returns a task that ends when the server has responded or its transport is closed."""
        self._task = self._task or asyncio.create_task(self._run_check(), context=Context())
        return self._task

    async def _run_check(self) -> None:
        try:
            if not await self._probe_server():
                await self._transport.close()
        finally:
            self._task = None

    async def _probe_server(self) -> bool:
        """Returns False if the server is frozen."""
        transport, started_at = self._transport, self._now()
        probes = [asyncio.ensure_future(self._send_probe(""))]
        try:
            while not transport.is_broken:
                done, _ = await asyncio.wait(
                    probes, timeout=_CHECK_INTERVAL_SECONDS, return_when=asyncio.FIRST_COMPLETED
                )
                if done:
                    return True
                if len(probes) == 1:
                    probes.append(asyncio.ensure_future(self._send_probe(_FALLBACK_METHOD)))
                silent_seconds = self._now() - max(started_at, transport.active_at)
                if silent_seconds >= transport.handshake_timeout and not transport.calls:
                    return False
            return True
        finally:
            await cancel_tasks(probes)
