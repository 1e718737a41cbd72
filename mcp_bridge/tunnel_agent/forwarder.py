"""Forwards the requests of a tunnel's streams to the shared MCP endpoint."""

import asyncio
import contextlib
from urllib.parse import urlsplit

import msgspec
from yarl import URL

from mesh_core.encoding.jsonio import encode
from mesh_core.limits import MAX_MESSAGE_BYTES
from mesh_core.runtime.asyncio_tasks import spawn_task
from mesh_core.runtime.http_client import TRANSPORT_ERRORS, ConnectError, HttpPool
from mesh_core.runtime.http_response import HttpResponse
from mesh_core.sharing.tunnel.headers import RequestHead, ResponseHead, decode_head, filter_headers
from mesh_core.sharing.tunnel.multiplexer import Stream, StreamClosedError


class _Message(msgspec.Struct):
    method: str = ""


def _is_tool_call(body: bytearray) -> bool:
    try:
        return msgspec.json.decode(body, type=_Message).method == "tools/call"
    except msgspec.DecodeError, RecursionError:
        return False


class Forwarder:
    """`max_concurrency` limits only tool calls, so that pings and cancellations never wait."""

    def __init__(self, pool: HttpPool, url: str, token: str, max_concurrency: int | None) -> None:
        self._semaphore = asyncio.Semaphore(max_concurrency) if max_concurrency else None
        self._pool = pool
        self._url = URL(url)
        self._credentials = {"authorization": f"Bearer {token}"} if token else {}
        self._tasks: set[asyncio.Task[None]] = set()

    def accept(self, stream: Stream) -> None:
        """Handles `stream` in a new task. Raises `ProtocolError` if its head is invalid."""
        request = decode_head(stream.head, RequestHead)
        task = spawn_task(self._handle_stream(stream, request), self._tasks)
        # MCP cancels a call by closing its HTTP request.
        stream.on_reset = task.cancel

    async def _handle_stream(self, stream: Stream, request: RequestHead) -> None:
        with contextlib.closing(stream), contextlib.suppress(StreamClosedError):
            try:
                await self._forward_request(stream, request)
            except TRANSPORT_ERRORS as error:
                stream.close(rejected=isinstance(error, ConnectError))

    async def _forward_request(self, stream: Stream, request: RequestHead) -> None:
        # Buffer the whole body before sending, so that a truncated request never runs.
        body = bytearray()
        while chunk := await stream.read():
            body += chunk
            if len(body) > MAX_MESSAGE_BYTES:
                stream.write_head(encode(ResponseHead(413, {})))
                return stream.end()
        semaphore = self._semaphore if self._semaphore and _is_tool_call(body) else None
        async with (
            semaphore or contextlib.nullcontext(),
            await self._send_request(request, body) as response,
        ):
            head = ResponseHead(response.status, filter_headers(response.headers.items()))
            stream.write_head(encode(head))
            while chunk := await response.read_chunk():
                await stream.write(chunk)
            return stream.end()

    async def _send_request(self, request: RequestHead, body: bytearray) -> HttpResponse:
        """Follows only the redirect from `/mcp` to `/mcp/`, which a mounted ASGI app sends."""
        headers, data = request.headers | self._credentials, memoryview(body) if body else None
        response = await self._pool.request(request.method, url := self._url, headers, data)
        path, location = f"{url.raw_path}/", response.headers.get("Location")
        if response.status in (307, 308) and location and urlsplit(location).path == path:
            response.close()
            self._url = url.with_path(path, encoded=True, keep_query=True)
            return await self._pool.request(request.method, self._url, headers, data)
        return response
