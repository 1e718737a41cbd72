"""One MCP session, in the stateless or the handshake-based protocol."""

import asyncio
import contextlib
import itertools
from collections.abc import Awaitable, Callable, Iterator
from functools import partial
from typing import Any

import msgspec

from invoker_service.backends.mcp import messages
from invoker_service.backends.mcp.capabilities import (
    build_discovery_capabilities,
    build_handshake_capabilities,
)
from invoker_service.backends.mcp.duplex_transport import DuplexTransport
from invoker_service.backends.mcp.liveness import LivenessMonitor
from invoker_service.backends.mcp.messages import (
    RESERVED_PREFIX,
    STATELESS_VERSION,
    McpRequestError,
    Message,
)
from invoker_service.backends.mcp.results import add_repair_warnings
from invoker_service.backends.mcp.routing_headers import Mappings, build_routing_headers
from invoker_service.backends.mcp.transport import Transport
from invoker_service.context import CallContext
from mesh_core import __version__
from mesh_core.encoding import jsonio
from mesh_core.encoding.jsonio import JsonObject
from mesh_core.errors import TooLargeError
from mesh_core.limits import MAX_MESSAGE_BYTES, TOO_DEEP, TOO_LARGE
from mesh_core.model.outcome import Failure, Fault, Reason
from mesh_core.telemetry import tracing

_CLIENT_INFO = {"name": "tooluniverse-mesh", "version": __version__}
_CAPABILITIES_KEY = f"{RESERVED_PREFIX}clientCapabilities"
_STATELESS_META = {
    f"{RESERVED_PREFIX}protocolVersion": STATELESS_VERSION,
    f"{RESERVED_PREFIX}clientInfo": _CLIENT_INFO,
}
_LIST_KINDS = ("tools", "resources", "prompts")
# A server may reject the handshake of another protocol version with any of these.
_REJECTION_FAULTS = frozenset({Fault.ANSWERED, Fault.TOOL_FAILED, Fault.STILL_RUNNING})
_session_ids = itertools.count(1)


class _HandshakeResult(msgspec.Struct, rename="camel"):
    """The result of `initialize` or of `server/discover`."""

    protocol_version: str = ""
    supported_versions: list[str] = []
    capabilities: JsonObject = {}
    instructions: Any = None


class Session:
    """Sends requests over a `Transport`. An error response also raises `McpRequestError`."""

    def __init__(self, transport: Transport) -> None:
        self.transport = transport
        self.capabilities: JsonObject = {}
        self.instructions = ""
        # Unique in this process.
        self.id = str(next(_session_ids))
        # True after the first tool call, from when the upstream may store a caller's state.
        self.is_used = False
        self.has_listed = False
        # The number of in-flight requests, and the loop time at which the last one ended. A
        # subscription or a liveness probe does not count: an idle subprocess could not stop.
        self.in_flight_count = 0
        self._now = asyncio.get_running_loop().time
        self.last_use_time = self._now()
        self._request_ids = itertools.count(1)
        self.liveness: LivenessMonitor | None = None
        if (
            isinstance(transport, DuplexTransport)
            and transport.backend_context.upstream.supervision
        ):
            self.liveness = LivenessMonitor(transport, partial(self.ping, is_counted=False))

    @property
    def is_broken(self) -> bool:
        return self.transport.is_broken

    @property
    def is_stateless(self) -> bool:
        return self.transport.version == STATELESS_VERSION

    @property
    def is_routed(self) -> bool:
        """Whether its requests have routing headers."""
        return self.transport.per_request and self.transport.version == STATELESS_VERSION

    @property
    def eviction_order(self) -> tuple[bool, float] | None:
        """`SubprocessLimit` stops the session with the lowest value. None while it is busy."""
        if self.in_flight_count or not self.transport.is_established:
            return None
        # An unused session without `has_listed` was opened for a pending call.
        return self.is_used or not self.has_listed, self.last_use_time

    @contextlib.contextmanager
    def mark_busy(self) -> Iterator[None]:
        """Keeps the session open between the requests of one call."""
        self.in_flight_count += 1
        try:
            yield
        finally:
            self.in_flight_count -= 1
            self.last_use_time = self._now()

    async def perform_handshake(self, expected_version: str = "") -> None:
        """With `expected_version`, an HTTP server that is down gets one request instead of two."""
        if (protocol := self.transport.backend_context.upstream.protocol) != "auto":
            await (
                self._discover_server() if protocol == "stateless" else self._initialize_session()
            )
            return
        if expected_version and self.transport.per_request:
            is_stateless = expected_version == STATELESS_VERSION
            try:
                await (self._try_discovery() if is_stateless else self._initialize_session())
                return
            except McpRequestError as error:
                if error.failure.fault not in _REJECTION_FAULTS:
                    raise
        await self._negotiate_version()

    async def _negotiate_version(self) -> None:
        # Over HTTP, a handshake-based server rejects `server/discover` immediately. On a pipe some
        # exit or hang, whereas every stateless server responds to `initialize`.
        primary, fallback = self._try_discovery, self._initialize_session
        if not self.transport.per_request:
            primary, fallback = self._initialize_session, self._discover_server
        try:
            await primary()
        except McpRequestError as error:
            if not self._should_try_fallback(error.failure):
                raise
            try:
                await fallback()
            except McpRequestError as fallback_error:
                if not self.transport.per_request:
                    raise error from None
                await self._recover_handshake(error.failure, fallback_error.failure)

    def _should_try_fallback(self, failure: Failure) -> bool:
        """Gateways and older servers reject an unknown method with various errors, such as 401."""
        if failure.fault is Fault.ENDPOINT_FAILED:
            return self.transport.per_request and (failure.details or {}).get("status_code") != 503
        return failure.fault in _REJECTION_FAULTS

    async def _recover_handshake(self, discovery: Failure, handshake: Failure) -> None:
        """Both handshakes failed. Raises `discovery` for a version or authentication error."""
        if discovery.fault is Fault.STILL_RUNNING:
            # Possibly a stateless server that is slow to start.
            return await self._discover_server()
        is_stateless = (handshake.details or {}).get("code") == messages.UNSUPPORTED_VERSION
        is_denied = discovery.error_type == "ToolAuthError" and handshake.fault is Fault.ANSWERED
        raise McpRequestError(discovery if is_stateless or is_denied else handshake) from None

    async def _try_discovery(self) -> None:
        """Reserves time for `initialize`, since some older servers ignore an unknown method."""
        timeout = self.transport.handshake_timeout / 3
        try:
            async with asyncio.timeout(timeout):
                await self._discover_server()
        except TimeoutError:
            message = f"No response to server/discover within {timeout:g} s."
            failure = Failure(Reason.UNAVAILABLE, message, Fault.STILL_RUNNING)
            raise McpRequestError(failure) from None

    async def _discover_server(self) -> None:
        self.transport.version = STATELESS_VERSION
        result = await self._send_handshake("server/discover", {})
        if STATELESS_VERSION not in result.supported_versions:
            raise self._build_version_error(", ".join(result.supported_versions))

    async def _initialize_session(self) -> None:
        self.transport.version = ""
        params: JsonObject = {"protocolVersion": messages.HANDSHAKE_VERSIONS[-1]}
        router = self.transport.input_router
        capabilities = build_handshake_capabilities(router.capabilities)
        params |= {"capabilities": capabilities, "clientInfo": _CLIENT_INFO}
        result = await self._send_handshake("initialize", params)
        if result.protocol_version not in messages.HANDSHAKE_VERSIONS:
            raise self._build_version_error(result.protocol_version)
        self.transport.version = result.protocol_version
        if router.capabilities:
            await self.transport.open_event_stream()
        await self.transport.send(messages.encode_notification("initialized", {}))
        router.startup.record_handshake(lambda: self.is_broken)

    async def _send_handshake(self, method: str, params: JsonObject) -> _HandshakeResult:
        response = await self.request(method, params)
        try:
            result = msgspec.json.decode(response.result, type=_HandshakeResult)
        except ValueError as error:
            raise self.build_parse_error(error) from None
        self.capabilities = result.capabilities
        self.instructions = result.instructions if isinstance(result.instructions, str) else ""
        return result

    def _build_version_error(self, versions: str) -> McpRequestError:
        message = f"it uses the unsupported protocol version {versions[:100]!r}"
        return self.build_parse_error(ValueError(message))

    def build_parse_error(self, error: TooLargeError | ValueError) -> McpRequestError:
        return McpRequestError(messages.build_parse_failure(self.transport.upstream, error))

    async def request(
        self,
        method: str,
        params: JsonObject,
        context: CallContext | None = None,
        mappings: Mappings = (),
        *,
        capabilities: JsonObject | None = None,
        allow_deep: bool = False,
        is_counted: bool = True,
    ) -> Message:
        """Sends one request, adding `_meta` to `params`. Cancellation notifies the upstream.

        A stateless request declares `capabilities`, by default those of discovery.
        """
        transport, request_id = self.transport, next(self._request_ids)
        is_stateless = transport.version == STATELESS_VERSION
        if context:
            params["_meta"] = _build_call_meta(context, request_id, is_stateless)
        elif is_stateless:
            params["_meta"] = dict(_STATELESS_META)
        if is_stateless:
            declared = capabilities or build_discovery_capabilities(transport.backend_context)
            params["_meta"][_CAPABILITIES_KEY] = declared
        body = _encode_request(request_id, method, params)
        headers = build_routing_headers(method, params, mappings) if self.is_routed else {}
        if context:
            if self.liveness:
                self.liveness.record_send()
            transport.calls[request_id] = context
        self.in_flight_count += is_counted
        try:
            response = await transport.request(request_id, body, headers)
            if response.error:
                failure = messages.build_rpc_failure(transport.upstream, response.error)
                raise McpRequestError(add_repair_warnings(failure, transport.upstream, response))
            if response.is_too_deep and not allow_deep:
                raise self.build_parse_error(TooLargeError(TOO_DEEP))
            return response
        except asyncio.CancelledError:
            if method != "initialize":
                transport.cancel(request_id)
            if context and not is_stateless:
                transport.input_router.record_cancellation(request_id, context)
            if self.liveness and is_counted and transport.is_established:
                self.liveness.record_cancellation()
            raise
        except McpRequestError as error:
            is_disconnect = (
                error.failure.fault is Fault.ENDPOINT_FAILED and not error.failure.details
            )
            if context and is_disconnect and not is_stateless:
                transport.input_router.record_cancellation(request_id, context)
            raise
        finally:
            transport.calls.pop(request_id, None)
            transport.input_router.record_call_end()
            self.in_flight_count -= is_counted
            self.last_use_time = self._now()

    async def ping(self, method: str = "", *, is_counted: bool = True) -> Failure | None:
        """Sends a request that runs no tool: `method`, by default `ping` or `server/discover`."""
        ping_method = "server/discover" if self.transport.version == STATELESS_VERSION else "ping"
        try:
            await self.request(method or ping_method, {}, allow_deep=True, is_counted=is_counted)
        except McpRequestError as error:
            return error.failure
        return None

    @property
    def supports_list_changed(self) -> bool:
        capabilities = (self.capabilities.get(kind) for kind in _LIST_KINDS)
        return any(isinstance(entry, dict) and entry.get("listChanged") for entry in capabilities)

    async def listen(self) -> None:
        """Receives change notifications until their stream ends."""
        if self.transport.version == STATELESS_VERSION:
            filters = {f"{kind}ListChanged": True for kind in _LIST_KINDS}
            await self.request("subscriptions/listen", {"notifications": filters}, is_counted=False)
        else:
            await self.transport.listen()


Connect = Callable[[], Awaitable[Session | Failure]]


def _build_call_meta(context: CallContext, request_id: int, is_stateless: bool) -> JsonObject:
    call = context.call
    # Progress is always requested, since each notification restarts the default timeout.
    meta: JsonObject = {"progressToken": request_id}
    if call.meta:
        meta = {k: v for k, v in call.meta.items() if not k.startswith(RESERVED_PREFIX)} | meta
    if trace := tracing.get_carrier() or call.trace:
        meta |= trace
    if is_stateless:
        meta |= _STATELESS_META
        if call.log_level:
            meta[f"{RESERVED_PREFIX}logLevel"] = call.log_level
    return meta


def _encode_request(request_id: int, method: str, params: JsonObject) -> bytes:
    request = {"jsonrpc": "2.0", "id": request_id, "method": method, "params": params}
    try:
        body = jsonio.encode(request)
    except (TypeError, ValueError, RecursionError) as error:
        message = f"The arguments cannot be sent as JSON: {error}."
        raise McpRequestError(Failure(Reason.INVALID_ARGUMENTS, message)) from None
    if len(body) > MAX_MESSAGE_BYTES:
        message = f"The request is {TOO_LARGE}."
        raise McpRequestError(Failure(Reason.TOO_LARGE, message, next_steps=("Send less data.",)))
    return body
