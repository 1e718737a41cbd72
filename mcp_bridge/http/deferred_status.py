"""Keep-alives for JSON routes, for a client that sends `Prefer: keep-alive`.

No byte can precede an HTTP status, and common clients fail on 1xx responses. So a slow response
starts as 200 with `Preference-Applied: keep-alive`, is padded with whitespace, and ends as
`{"status": ..., "headers": {...}, "body": ...}`. A fast response is unchanged.
"""

import asyncio

from starlette.types import ASGIApp, Message, Receive, Scope, Send

from mesh_core.encoding import jsonio
from mesh_core.runtime.asyncio_tasks import wait_for_event

PADDING_INTERVAL_SECONDS = 10.0

_PREFERENCE = b"keep-alive"
_HEADERS = [
    (b"content-type", b"application/json"),
    (b"cache-control", b"no-store, no-transform"),
    (b"x-content-type-options", b"nosniff"),
    (b"x-accel-buffering", b"no"),
    (b"preference-applied", _PREFERENCE),
]


async def serve_with_keep_alive(app: ASGIApp, scope: Scope, receive: Receive, send: Send) -> None:
    preferences = dict(scope["headers"]).get(b"prefer", b"").lower().split(b",")
    if scope["type"] != "http" or _PREFERENCE not in map(bytes.strip, preferences):
        await app(scope, receive, send)
        return
    response = _PaddedResponse(receive, send)
    try:
        await app(scope, response.receive, response.send)
    finally:
        if response.padding_task:
            response.padding_task.cancel()


class _PaddedResponse:
    def __init__(self, receive: Receive, send: Send) -> None:
        self._receive = receive
        self._send = send
        self._start_event = asyncio.Event()
        self._is_padded = False
        self.padding_task: asyncio.Task[None] | None = None

    async def receive(self) -> Message:
        """Padding starts after the request body, so that a rejection keeps its real status."""
        message = await self._receive()
        if self.padding_task is None and not message.get("more_body"):
            self.padding_task = asyncio.create_task(self._write_padding())
        return message

    async def send(self, message: Message) -> None:
        is_start = message["type"] == "http.response.start"
        if is_start:
            self._start_event.set()
            if self.padding_task:
                await self.padding_task
        if not self._is_padded:
            await self._send(message)
        elif is_start:
            headers = {name.decode(): value.decode("latin-1") for name, value in message["headers"]}
            head = message["status"], jsonio.encode(headers)
            await self._write_body(b'{"status":%d,"headers":%b,"body":' % head)
        else:
            await self._write_body(message.get("body", b""))
            if not message.get("more_body"):
                await self._send({"type": "http.response.body", "body": b"}"})

    async def _write_padding(self) -> None:
        while True:
            await wait_for_event(self._start_event, PADDING_INTERVAL_SECONDS)
            if self._start_event.is_set():
                return
            if not self._is_padded:
                self._is_padded = True
                start = {"type": "http.response.start", "status": 200, "headers": list(_HEADERS)}
                await self._send(start)
            await self._write_body(b" ")

    async def _write_body(self, data: bytes) -> None:
        await self._send({"type": "http.response.body", "body": data, "more_body": True})
