"""A transport on which all responses arrive in one stream and are matched to requests by id."""

import asyncio
from collections.abc import Mapping

from invoker_service.backends.base import BackendContext
from invoker_service.backends.mcp import messages
from invoker_service.backends.mcp.framing import LineSplitter
from invoker_service.backends.mcp.input_history import InputHistory
from invoker_service.backends.mcp.messages import McpRequestError, Message
from invoker_service.backends.mcp.transport import Transport
from mesh_core.errors import TooLargeError
from mesh_core.model.outcome import Failure


class DuplexTransport(Transport):
    def __init__(self, backend_context: BackendContext, history: InputHistory) -> None:
        super().__init__(backend_context, history)
        self._loop = asyncio.get_running_loop()
        self._futures: dict[int, asyncio.Future[Message | Failure]] = {}
        self._close_event = asyncio.Event()
        # The loop time from which the server counts as silent. See `LivenessMonitor`.
        self.active_at = self._loop.time()

    async def request(self, request_id: int, body: bytes, headers: Mapping[str, str]) -> Message:
        if self.is_broken:
            raise McpRequestError(await self._build_unsent_failure())
        future: asyncio.Future[Message | Failure] = self._loop.create_future()
        self._futures[request_id] = future
        try:
            try:
                await self.send(body, request_id)
            except McpRequestError:
                # The response may have arrived on the stream before the POST failed.
                if not (future.done() and isinstance(future.result(), Message)):
                    raise
            response = await future
        finally:
            del self._futures[request_id]
        if isinstance(response, Failure):
            raise McpRequestError(response)
        return response

    async def listen(self) -> None:
        self.on_listening()
        await self._close_event.wait()

    async def _build_unsent_failure(self) -> Failure:
        return messages.build_expiry_failure(self.upstream)

    def _dispatch_message(self, data: bytes) -> bool:
        """Dispatches one incoming message. Returns False if `data` is not a message."""
        try:
            message = messages.parse_message(data)
        except (TooLargeError, ValueError) as error:
            failure = messages.build_parse_failure(self.upstream, error)
            return self._resolve_request(messages.find_response_id(data), failure)
        # A background thread can keep logging while the server is deadlocked.
        if message.method in ("", "notifications/progress"):
            self.active_at = self._loop.time()
        if message.method:
            self.receive(message)
        elif not self._resolve_request(message.id, message):
            self.input_router.record_late_response(message.id)
        return True

    def _resolve_request(self, request_id: int | str | None, response: Message | Failure) -> bool:
        future = self._futures.get(request_id) if isinstance(request_id, int) else None
        if future and not future.done():
            future.set_result(response)
        return future is not None

    def _reject_oversized_line(self, lines: LineSplitter, error: TooLargeError) -> None:
        """Fails the request that the oversized line responds to, if it can be identified."""
        request_id = messages.find_response_id(lines.peek_partial(128).removeprefix(b"data: "))
        if request_id is None and len(self.calls) == 1:
            (request_id,) = self.calls
        self._resolve_request(request_id, messages.build_parse_failure(self.upstream, error))

    def _fail_pending_requests(self, failure: Failure) -> None:
        """Marks the stream as closed, and fails every pending request with `failure`."""
        self.is_broken = True
        self._close_event.set()
        for request_id in self._futures:
            self._resolve_request(request_id, failure)
