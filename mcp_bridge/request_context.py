"""The caller's principal, session and protocol version for a request, on any transport."""

import asyncio
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field

lazy from mcp_types.version import HANDSHAKE_PROTOCOL_VERSIONS

from mesh_core.encoding.jsonio import JsonObject
from mesh_core.model.input_requests import CallerInput
from mesh_core.model.principal import Principal

# Sends one notification, by its method and params. Never blocks.
Notify = Callable[[str, JsonObject], None]
# Sends one request, by its id, method and params. Never blocks.
SendRequest = Callable[[str, str, JsonObject], None]
# Returns a client's current principal, or None once its streams must close.
GetPrincipal = Callable[[], Principal | None]


@dataclass(slots=True, weakref_slot=True, eq=False)
class Session:
    """The state that a client's requests share. Only an HTTP handshake sets `id`."""

    id: str = ""
    # The negotiated protocol version. Before 2025-06-18, requests do not repeat it in a header.
    version: str = ""
    # The capabilities that the handshake declared. None if the client can answer no input request.
    caller_input: CallerInput | None = None
    # The ids of the input requests that this bridge has sent, and has received no response to.
    unanswered_ids: set[str] = field(default_factory=set)
    # Until the client sets a level, it receives every message, as on a direct connection.
    log_level: str = "debug"
    subscriptions: set[str] = field(default_factory=set)
    # The id of each in-flight request, by its cancel callback, since a client can repeat an id.
    requests: dict[Callable[[], None], str | int | None] = field(default_factory=dict)
    # The number of notification streams opened. Only the newest is served.
    stream_count: int = 0
    is_terminated: bool = False
    # The stdio client has closed its pipe.
    is_disconnected: bool = False


@dataclass(slots=True)
class RequestContext:
    principal: Principal
    # None on stdio.
    headers: list[tuple[bytes, bytes]] | None = None
    session: Session = field(default_factory=Session)
    # The protocol version. Empty until it is known, and on a route that is not MCP.
    version: str = ""
    get_principal: GetPrincipal = lambda: None
    # Writes a message that precedes the response, to the request's own stream.
    write_message: Callable[[bytes], Awaitable[None]] = lambda _: asyncio.sleep(0)
    wait_for_disconnect: Callable[[], Awaitable[None]] = asyncio.Future
    # As in `Call`.
    is_disconnected: Callable[[], bool] | None = None
    # These two queue a message for `write_message`.
    notify: Notify = lambda *_: None
    send_request: SendRequest = lambda *_: None

    @property
    def is_stateless(self) -> bool:
        return self.version not in HANDSHAKE_PROTOCOL_VERSIONS
