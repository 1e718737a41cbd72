"""Buffers notifications and requests from a running tool for a client that may read slowly."""

import asyncio
from collections import deque
from collections.abc import Awaitable, Callable

from mesh_core.encoding import jsonio
from mesh_core.encoding.jsonio import JsonObject

_MAX_PENDING_BYTES = 4 * 1024 * 1024


class NotificationQueue:
    """Runs a writer task only while messages are pending.

    When it is full, it drops the oldest notification. A request is never dropped: the invoker
    bounds a round of requests, and the call waits for their responses.
    """

    __slots__ = ("_is_closed", "_messages", "_pending_bytes", "_task", "_write")

    def __init__(self, write: Callable[[bytes], Awaitable[None]]) -> None:
        self._write = write
        # Each with the size that it counts against the limit, which is 0 for a request.
        self._messages: deque[tuple[bytes, int]] = deque()
        self._pending_bytes = 0
        self._task: asyncio.Task[None] | None = None
        self._is_closed = False

    def notify(self, method: str, params: JsonObject) -> None:
        message = jsonio.encode({"jsonrpc": "2.0", "method": method, "params": params})
        self._put_message(message, len(message))

    def send_request(self, request_id: str, method: str, params: JsonObject) -> None:
        request = {"jsonrpc": "2.0", "id": request_id, "method": method, "params": params}
        self._put_message(jsonio.encode(request), 0)

    def close(self) -> None:
        """Ignores later messages. The pending ones are still written."""
        self._is_closed = True

    async def flush(self) -> None:
        """Closes the queue, and waits until the pending notifications are written."""
        self.close()
        if self._task:
            await self._task

    def discard(self) -> None:
        self.close()
        if self._task:
            self._task.cancel()

    def _put_message(self, message: bytes, size: int) -> None:
        if self._is_closed:
            return
        index = 0
        while self._pending_bytes and size and self._pending_bytes + size > _MAX_PENDING_BYTES:
            if dropped_size := self._messages[index][1]:
                self._pending_bytes -= dropped_size
                del self._messages[index]
            else:
                index += 1
        self._messages.append((message, size))
        self._pending_bytes += size
        self._task = self._task or asyncio.create_task(self._write_pending())

    async def _write_pending(self) -> None:
        while self._messages:
            message, size = self._messages.popleft()
            self._pending_bytes -= size
            await self._write(message)
        # After a failed write the task stays set, so that `flush` raises its exception.
        self._task = None
