"""The GET stream of a Streamable HTTP session. A server allows only one, so its users share it.

It carries list changes, and the input requests of servers that do not use a call's own stream. The
TypeScript SDK drops such a request if the stream is not open, and its tool then waits in vain.
"""

import asyncio
import math
from collections.abc import Awaitable, Callable
from contextvars import Context

from invoker_service.backends.mcp.messages import McpRequestError
from mesh_core.model.outcome import ENDPOINT_FAULTS, Failure, Fault
from mesh_core.runtime.asyncio_tasks import cancel_tasks, wait_for_event

# Some servers send no headers before their first event.
_OPEN_TIMEOUT_SECONDS = 0.25
_REOPEN_INTERVAL_SECONDS = 1.0
# The server has not yet detected that the previous stream is closed.
_CONFLICT_STATUS = 409
# The first attempt precedes `initialized`, for which a server may reject it.
_MAX_REJECTIONS = 2

# Reads the stream until it ends. Calls its argument once the stream is open.
type ReadStream = Callable[[Callable[[], None]], Awaitable[None]]


class EventStream:
    def __init__(self, read_stream: ReadStream, has_calls: Callable[[], bool]) -> None:
        self._read_stream, self._has_calls = read_stream, has_calls
        self._loop = asyncio.get_running_loop()
        self._task: asyncio.Task[Failure | None] | None = None
        # Set once the latest attempt has opened the stream or has failed.
        self._attempt_event = asyncio.Event()
        self._on_open: Callable[[], None] = lambda: None
        self._next_attempt_at = -math.inf
        self._rejection_count = 0
        # Attempts during an outage would add to its load, so calls make none until a response.
        self._is_endpoint_down = False
        # Whether calls need the stream.
        self.is_required = False

    @property
    def should_open(self) -> bool:
        is_closed = self.is_required and not (self._task or self._is_endpoint_down)
        return is_closed and self._loop.time() >= self._next_attempt_at

    def record_response(self) -> None:
        if self._is_endpoint_down:
            self._is_endpoint_down = False
            self._loop.call_at(
                max(self._next_attempt_at, self._loop.time()), self._reopen_for_calls
            )

    async def open(self) -> None:
        """Never raises `McpRequestError`: calls can succeed without the stream."""
        self._start_task()
        await wait_for_event(self._attempt_event, _OPEN_TIMEOUT_SECONDS)

    async def listen(self, on_open: Callable[[], None]) -> None:
        """Blocks until the stream ends. Raises `McpRequestError`."""
        if self._task and self._attempt_event.is_set():
            on_open()
        self._on_open = on_open
        await asyncio.wait([task := self._start_task()])
        if not task.cancelled() and (failure := task.result()):
            raise McpRequestError(failure)

    async def close(self) -> None:
        self.is_required = False
        if self._task:
            await cancel_tasks([self._task])

    def _start_task(self) -> asyncio.Task[Failure | None]:
        if self._task is None:
            self._attempt_event.clear()
            self._next_attempt_at = self._loop.time() + _REOPEN_INTERVAL_SECONDS
            self._task = asyncio.create_task(self._run_stream(), context=Context())
        return self._task

    async def _run_stream(self) -> Failure | None:
        try:
            await self._read_stream(self._record_open)
        except McpRequestError as error:
            self._record_failure(error.failure)
            return error.failure
        finally:
            self._task = None
            self._attempt_event.set()
            self._loop.call_at(self._next_attempt_at, self._reopen_for_calls)
        return None

    def _record_open(self) -> None:
        self._rejection_count = 0
        self._attempt_event.set()
        self._on_open()

    def _record_failure(self, failure: Failure) -> None:
        self._is_endpoint_down = failure.fault in ENDPOINT_FAULTS
        status = (failure.details or {}).get("status_code")
        if failure.fault in (Fault.ANSWERED, Fault.TOOL_FAILED) and status != _CONFLICT_STATUS:
            self._rejection_count += 1
            self._next_attempt_at = -math.inf
            self.is_required &= self._rejection_count < _MAX_REJECTIONS

    def _reopen_for_calls(self) -> None:
        if self.is_required and not self._is_endpoint_down and self._has_calls():
            self._start_task()
