"""The deprecated HTTP+SSE transport: one GET stream carries the POST URL and every response."""

import asyncio
import contextlib

import aiohttp
from yarl import URL

from invoker_service.backends.base import BackendContext
from invoker_service.backends.http import build_transport_failure
from invoker_service.backends.mcp.duplex_transport import DuplexTransport
from invoker_service.backends.mcp.framing import EVENT_STREAM, EventParser
from invoker_service.backends.mcp.http_target import ErrorTranslator, HttpTarget, read_events
from invoker_service.backends.mcp.input_history import InputHistory
from mesh_core.errors import TooLargeError
from mesh_core.runtime.http_client import TRANSPORT_ERRORS
from mesh_core.runtime.http_response import HttpResponse


class SseTransport(DuplexTransport):
    def __init__(self, backend_context: BackendContext, history: InputHistory) -> None:
        super().__init__(backend_context, history)
        self._target = HttpTarget(self)
        self._parser = EventParser()
        self._stream: HttpResponse | None = None
        self._reader: asyncio.Task[None] | None = None

    async def open(self) -> None:
        await self._target.open()
        with ErrorTranslator(self.upstream):
            stream = self._stream = await self._target.request("GET", {"Accept": EVENT_STREAM})
            if not (endpoint := await read_events(stream, self._parser, b"endpoint", bytes.decode)):
                raise ValueError("its stream has no `endpoint` event")
            url = self._target.url
            post_url = url.join(URL(endpoint))
            if (post_url.scheme, post_url.authority) != (url.scheme, url.authority):
                raise ValueError("its `endpoint` event has a URL on another origin")
        self._target.post_url = post_url
        self._reader = asyncio.create_task(self._read_stream(stream))

    async def _read_stream(self, stream: HttpResponse) -> None:
        cause: Exception = aiohttp.ServerDisconnectedError()
        try:
            await read_events(stream, self._parser, b"message", self._handle_event)
        except TooLargeError as error:
            self._reject_oversized_line(self._parser.lines, error)
        except TRANSPORT_ERRORS as error:
            cause = error
        finally:
            stream.close()
            self._fail_pending_requests(build_transport_failure(self.upstream, cause))

    def _handle_event(self, data: bytes) -> None:
        self._dispatch_message(data)

    async def send(self, body: bytes, request_id: int = 0) -> None:
        headers = {"Content-Type": "application/json"}
        with ErrorTranslator(self.upstream):
            response = await self._target.request("POST", headers, body, request_id)
        # Drains the response, so that its connection returns to the pool.
        with contextlib.closing(response), contextlib.suppress(TooLargeError, *TRANSPORT_ERRORS):
            await response.read_body()

    async def close(self) -> None:
        await super().close()
        if self._stream:
            self._stream.close()
        if self._reader:
            await self._reader
