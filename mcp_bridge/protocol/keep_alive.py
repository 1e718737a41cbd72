"""Pings every long-running response, so that a proxy's idle timeout does not close it."""

import asyncio
from contextvars import Context

from mcp_bridge.protocol.response_writer import ResponseWriter
from mesh_core.runtime.asyncio_tasks import spawn_task

# A response's first ping is sent after one to two intervals, which must stay below 15 s.
SWEEP_INTERVAL_SECONDS = 6.0


class KeepAlive:
    """One timer serves all responses, so a request costs only a dict entry."""

    def __init__(self) -> None:
        # The value is True if the response was pending at the previous sweep.
        self._writers: dict[ResponseWriter, bool] = {}
        self._timer: asyncio.TimerHandle | None = None
        self._ping_tasks: set[asyncio.Task[None]] = set()

    def add_writer(self, writer: ResponseWriter) -> None:
        self._writers[writer] = False
        if self._timer is None:
            self._schedule_sweep()

    def remove_writer(self, writer: ResponseWriter) -> None:
        del self._writers[writer]
        writer.is_closed = True

    def _schedule_sweep(self) -> None:
        call_later = asyncio.get_running_loop().call_later
        # An empty context keeps the timer from retaining the request that started it.
        self._timer = call_later(SWEEP_INTERVAL_SECONDS, self._send_due_pings, context=Context())

    def _send_due_pings(self) -> None:
        for writer, is_due in self._writers.items():
            if is_due and not writer.is_writing:
                spawn_task(writer.send_ping(), self._ping_tasks)
        self._writers = dict.fromkeys(self._writers, True)
        self._timer = None
        if self._writers:
            self._schedule_sweep()
