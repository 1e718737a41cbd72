"""The Streamable HTTP transport: one POST per request, with a JSON or event stream response."""

import asyncio
import contextlib
from collections.abc import Awaitable, Callable
from functools import partial

from invoker_service.backends.base import BackendContext
from invoker_service.backends.credentials import Headers
from invoker_service.backends.mcp import messages
from invoker_service.backends.mcp.event_stream import EventStream
from invoker_service.backends.mcp.framing import EVENT_STREAM, EventParser
from invoker_service.backends.mcp.http_target import ErrorTranslator, HttpTarget, read_events
from invoker_service.backends.mcp.input_history import InputHistory
from invoker_service.backends.mcp.messages import McpRequestError, Message, TruncatedMessageError
from invoker_service.backends.mcp.transport import Transport
from mesh_core.runtime.backoff import compute_backoff
from mesh_core.runtime.http_client import TRANSPORT_ERRORS
from mesh_core.runtime.http_response import HttpResponse, IncompleteBodyError

_MEDIA_TYPES = {"Content-Type": "application/json", "Accept": f"application/json, {EVENT_STREAM}"}
# How long to wait for a stream's EOF after its response message.
_DRAIN_TIMEOUT_SECONDS = 0.25
# After a drain times out, this many calls skip draining.
_DRAIN_SKIP_COUNT = 100
# Consecutive failures to resume a stream, after which its response counts as lost.
_MAX_RESUME_FAILURES = 3
_MIN_RESUME_SECONDS = 0.05
_MAX_RESUME_SECONDS = 1.0


class StreamableTransport(Transport):
    per_request = True

    def __init__(self, backend_context: BackendContext, history: InputHistory) -> None:
        super().__init__(backend_context, history)
        self._target = HttpTarget(self)
        self._session_id = ""
        self._drain_skip_count = 0
        self._event_stream = EventStream(self._read_event_stream, lambda: bool(self.calls))

    @property
    def has_cookies(self) -> bool:
        return bool(self._target.cookies)

    async def open(self) -> None:
        await self._target.open()

    async def request(self, request_id: int, body: bytes, headers: Headers) -> Message:
        if self._event_stream.should_open and request_id in self.calls:
            await self._event_stream.open()
        with ErrorTranslator(self.upstream):
            response = await self._send_request("POST", headers, body, request_id)
            try:
                self._event_stream.record_response()
                if not self.version:
                    self._session_id = response.headers.get("Mcp-Session-Id", "")
                    self.has_session = bool(self._session_id)
                if response.headers.get("Content-Type", "").lower().startswith(EVENT_STREAM):
                    return await self._read_streamed_response(response, request_id)
                if not (data := await response.read_body()) and response.status == 200:
                    raise TruncatedMessageError
                return _check_response_id(messages.parse_message(data), request_id)
            finally:
                # A fully read response has already returned its connection to the pool.
                response.close()

    def cancel(self, request_id: int) -> None:
        # In the stateless protocol, closing the response already cancelled the request.
        if self.version != messages.STATELESS_VERSION:
            super().cancel(request_id)

    async def send(self, body: bytes, request_id: int = 0) -> None:
        with ErrorTranslator(self.upstream):
            (await self._send_request("POST", {}, body)).release()

    async def open_event_stream(self) -> None:
        if self._session_id:
            self._event_stream.is_required = True
            await self._event_stream.open()

    async def listen(self) -> None:
        await self._event_stream.listen(self.on_listening)

    async def _read_event_stream(self, on_open: Callable[[], None]) -> None:
        with ErrorTranslator(self.upstream):
            async with await self._send_request("GET", {}) as response:
                if response.content_type != EVENT_STREAM:
                    raise ValueError("it is not an event stream")
                on_open()
                await self._read_messages(response, EventParser(), None)

    async def close(self) -> None:
        has_open_session = self._session_id and not self.is_broken
        await super().close()
        await self._event_stream.close()
        if has_open_session:
            with contextlib.suppress(McpRequestError, *TRANSPORT_ERRORS):
                async with asyncio.timeout(1):
                    (await self._send_request("DELETE", {})).release()

    def _send_request(
        self, method: str, headers: Headers, body: bytes | None = None, request_id: int = 0
    ) -> Awaitable[HttpResponse]:
        headers = {**_MEDIA_TYPES, **headers}
        if self.version:
            headers["MCP-Protocol-Version"] = self.version
        if self._session_id:
            headers["Mcp-Session-Id"] = self._session_id
        return self._target.request(method, headers, body, request_id)

    async def _read_streamed_response(self, response: HttpResponse, request_id: int) -> Message:
        parser = EventParser()
        try:
            if message := await self._read_messages(response, parser, request_id):
                if not response.content.is_eof():
                    await self._drain_response(response)
                return message
        except TRANSPORT_ERRORS:
            if not self._can_resume(parser):
                raise
        response.close()
        return await self._resume_stream(parser, request_id)

    def _can_resume(self, parser: EventParser) -> bool:
        return bool(parser.last_id) and self.version != messages.STATELESS_VERSION

    async def _resume_stream(self, parser: EventParser, request_id: int) -> Message:
        """Resumes from the last complete event. A server may deliberately close streams early."""
        failure_count = resume_count = 0
        while self._can_resume(parser) and failure_count < _MAX_RESUME_FAILURES:
            # A server's `retry` delay replaces the back-off, except after a failure.
            retry_index = failure_count if parser.retry_delay else resume_count
            backoff = compute_backoff(retry_index, _MIN_RESUME_SECONDS, _MAX_RESUME_SECONDS)
            await asyncio.sleep(max(parser.retry_delay, backoff))
            resume_count += 1
            parser.resume()
            event_id, is_clean_eof = parser.last_id, False
            # No error here may be reported as the call's own: the request was delivered.
            try:
                async with await self._send_request("GET", {"Last-Event-ID": event_id}) as stream:
                    if stream.status != 200 or stream.content_type != EVENT_STREAM:
                        break
                    if message := await self._read_messages(stream, parser, request_id):
                        return message
                    is_clean_eof = not parser.is_inside_event
            except McpRequestError as error:
                # 409: the server has not yet detected that the previous stream is closed.
                status = (error.failure.details or {}).get("status_code", 503)
                if status < 500 and status not in (409, 429):
                    break
            except TRANSPORT_ERRORS:
                pass
            failure_count = 0 if is_clean_eof or parser.last_id != event_id else failure_count + 1
        raise IncompleteBodyError("its event stream ended early")

    def _read_messages(
        self, response: HttpResponse, parser: EventParser, request_id: int | None
    ) -> Awaitable[Message | None]:
        return read_events(response, parser, b"message", partial(self._handle_event, request_id))

    def _handle_event(self, request_id: int | None, data: bytes) -> Message | None:
        try:
            message = messages.parse_message(data)
        except ValueError:
            # A keep-alive or a malformed notification must not fail the call.
            if request_id is None or messages.find_response_id(data) != request_id:
                return None
            raise
        if message.method:
            self.receive(message, self.calls.get(request_id or 0))
        elif request_id is not None:
            return _check_response_id(message, request_id)
        return None

    async def _drain_response(self, response: HttpResponse) -> None:
        """Drains `response` so that aiohttp returns its connection to the pool."""
        self._drain_skip_count -= 1
        if self._drain_skip_count > 0:
            return
        try:
            async with asyncio.timeout(_DRAIN_TIMEOUT_SECONDS):
                await response.content.wait_eof()
        except TimeoutError:
            self._drain_skip_count = _DRAIN_SKIP_COUNT
        except TRANSPORT_ERRORS:
            pass


def _check_response_id(message: Message, request_id: int) -> Message:
    # An error has no id when the server could not read the request.
    if message.method or (message.id != request_id and not message.error):
        raise ValueError("its `id` does not match the request")
    return message
