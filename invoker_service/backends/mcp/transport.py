"""The transport base class, which handles an upstream's requests and notifications."""

import asyncio
import contextlib
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping

from invoker_service.backends.base import BackendContext
from invoker_service.backends.mcp import messages
from invoker_service.backends.mcp.input_history import InputHistory
from invoker_service.backends.mcp.input_router import InputRouter
from invoker_service.backends.mcp.messages import McpRequestError, Message
from invoker_service.context import CallContext
from mesh_core.encoding.jsonio import JsonObject
from mesh_core.model.call import Notice
from mesh_core.model.input_requests import CAPABILITY_BY_METHOD
from mesh_core.runtime.asyncio_tasks import spawn_task
from mesh_core.runtime.proxy import get_proxy_passwords

_LOG_LEVELS = ("debug", "info", "notice", "warning", "error", "critical", "alert", "emergency")
_SEND_TIMEOUT_SECONDS = 5.0
# Bounds the concurrent responses to a flood of requests from the upstream.
_MAX_PENDING_SENDS = 2048
_UNSUPPORTED_ERROR = {"code": messages.METHOD_NOT_FOUND, "message": "Method not found"}


class Transport(ABC):
    """Carries one session's messages. Its coroutines raise `McpRequestError`."""

    # Whether each request is a separate HTTP request with its own headers.
    per_request = False

    def __init__(self, backend_context: BackendContext, history: InputHistory) -> None:
        self.backend_context = backend_context
        self.upstream = backend_context.upstream.name
        self.handshake_timeout = backend_context.upstream.handshake_timeout
        # The protocol version in use. Empty during `initialize`.
        self.version = ""
        # True once the handshake has completed.
        self.is_established = False
        # Whether the upstream can store state that is specific to this transport.
        self.has_session = not self.per_request
        # True once no further request can succeed.
        self.is_broken = False
        # In-flight calls by request id, which is also their progress token.
        self.calls: dict[int, CallContext] = {}
        self.input_router = InputRouter(backend_context, history, self.calls, self.schedule_send)
        # The values to redact from failures, since an upstream may echo its credentials.
        self.secrets = set(get_proxy_passwords())
        # Called once the subscription to change notifications is active.
        self.on_listening: Callable[[], None] = lambda: None
        self._send_tasks: set[asyncio.Task[None]] = set()

    @property
    def has_cookies(self) -> bool:
        return False

    @abstractmethod
    async def open(self) -> None:
        """Connects to the upstream. Also raises `ConfigError`."""

    @abstractmethod
    async def request(self, request_id: int, body: bytes, headers: Mapping[str, str]) -> Message:
        """Sends a request and returns its response."""

    @abstractmethod
    async def send(self, body: bytes, request_id: int = 0) -> None:
        """Sends a message, without waiting for the response if it has a `request_id`."""

    @abstractmethod
    async def listen(self) -> None:
        """Receives a handshake-based session's notifications until their stream ends."""

    async def open_event_stream(self) -> None:  # noqa: B027
        """Prepares to receive input requests that are not on a call's response stream."""

    async def close(self) -> None:
        self.is_broken = True
        if self._send_tasks:
            await asyncio.wait(self._send_tasks, timeout=1)
        for task in self._send_tasks:
            task.cancel()

    def format_stderr_tail(self) -> str:
        """Returns the subprocess's stderr tail as a sentence to append to an error message."""
        return ""

    def cancel(self, request_id: int) -> None:
        self.schedule_send(messages.encode_notification("cancelled", {"requestId": request_id}))

    def schedule_send(self, body: bytes) -> None:
        if len(self._send_tasks) < _MAX_PENDING_SENDS:
            spawn_task(self._try_send(body), self._send_tasks)

    async def _try_send(self, body: bytes) -> None:
        with contextlib.suppress(McpRequestError, TimeoutError):
            async with asyncio.timeout(_SEND_TIMEOUT_SECONDS):
                await self.send(body)

    def receive(self, message: Message, context: CallContext | None = None) -> None:
        """Handles a request or notification. `context` is the call whose stream carried it."""
        params = message.params or {}
        if message.id is not None and message.method in CAPABILITY_BY_METHOD:
            self.input_router.route_request(message, context)
        elif message.id is not None:
            response = {"result": {}} if message.method == "ping" else {"error": _UNSUPPORTED_ERROR}
            self.schedule_send(messages.encode_response(message.id, response))
        elif message.method == "notifications/progress":
            token = params.pop("progressToken", None)
            if isinstance(token, int) and (context := self.calls.get(token)):
                context.notify(Notice("progress", params))
        elif message.method == "notifications/cancelled":
            self.input_router.withdraw_request(params.get("requestId"))
        elif message.method == "notifications/message":
            self._forward_log(params, context)
        elif message.method == "notifications/subscriptions/acknowledged":
            self.on_listening()
        elif message.method.endswith("/list_changed"):
            self.backend_context.on_change()

    def _forward_log(self, params: JsonObject, context: CallContext | None) -> None:
        # A log message has no request id, so it is attributed only if one call is in flight.
        if context is None and len(self.calls) == 1:
            (context,) = self.calls.values()
        if context and context.call.log_level in _LOG_LEVELS:
            enabled_levels = _LOG_LEVELS[_LOG_LEVELS.index(context.call.log_level) :]
            if params.get("level") in enabled_levels:
                context.notify(Notice("message", params))
