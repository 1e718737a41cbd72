"""Writes the HTTP response to an MCP request: JSON, or SSE if an event or ping precedes it."""

import asyncio
import contextlib

from msgspec import Raw
from starlette.types import Message, Send

from mcp_bridge.http.asgi import start_json_response
from mcp_bridge.protocol.jsonrpc import Buffers, iter_chunks, replace_line_breaks

_STREAM_HEADERS = [
    (b"content-type", b"text/event-stream"),
    (b"cache-control", b"no-cache, no-transform"),
    (b"x-accel-buffering", b"no"),
]


class ResponseWriter:
    __slots__ = ("_is_reframing", "_lock", "_send", "is_closed", "is_streaming")

    def __init__(self, send: Send) -> None:
        self._send = send
        # Prevents a ping from interleaving with a message that is written in several chunks.
        self._lock = asyncio.Lock()
        self._is_reframing = False
        self.is_streaming = False
        # No more pings may be written.
        self.is_closed = False

    @property
    def is_writing(self) -> bool:
        return self._lock.locked()

    async def send_event(self, *message: bytes | Raw) -> None:
        async with self._lock:
            await self._write_event(message)

    async def send_ping(self) -> None:
        async with self._lock:
            if not self.is_closed:
                # Some ASGI servers raise OSError after a disconnect, which the request handles.
                with contextlib.suppress(OSError):
                    await self._write_chunk(b": ping\r\n\r\n")

    async def end(self, message: Buffers = (), status: int = 200) -> None:
        """An empty `message`, as after a cancellation, only closes the stream."""
        self.is_closed = True
        if message and not self.is_streaming:
            await start_json_response(self._send, status, sum(map(len, message)))
            for chunk, more_body in iter_chunks(message):
                event = {"type": "http.response.body", "body": chunk, "more_body": more_body}
                await self._send(event)
            return
        async with self._lock:
            if message:
                await self._write_event(message)
            await self._write_chunk(b"", more_body=False)

    async def forward(self, event: Message) -> None:
        """The ASGI `send` for fastmcp. A JSON response that follows a ping becomes an event."""
        async with self._lock:
            if event["type"] == "http.response.start":
                self.is_closed = not is_event_stream_start(event)
                if self.is_streaming:
                    self._is_reframing = self.is_closed
                    return
                self.is_streaming = not self.is_closed
            elif not event.get("more_body"):
                self.is_closed = True
                if self._is_reframing and event.get("body"):
                    await self._write_event([event["body"]])
                    event = {"type": "http.response.body"}
            await self._send(event)

    async def _write_event(self, message: Buffers) -> None:
        prefix = b"event: message\r\ndata: "
        for chunk, more_body in iter_chunks(message):
            suffix = b"" if more_body else b"\r\n\r\n"
            await self._write_chunk(b"".join((prefix, replace_line_breaks(chunk), suffix)))
            prefix = b""

    async def _write_chunk(self, data: bytes, *, more_body: bool = True) -> None:
        if not self.is_streaming:
            self.is_streaming = True
            headers = list(_STREAM_HEADERS)
            await self._send({"type": "http.response.start", "status": 200, "headers": headers})
        await self._send({"type": "http.response.body", "body": data, "more_body": more_body})


def is_event_stream_start(start: Message) -> bool:
    content_type: bytes = dict(start.get("headers", ())).get(b"content-type", b"")
    return content_type.startswith(b"text/event-stream")
