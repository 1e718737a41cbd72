"""Proxies an invoker's HTTP request through a tunnel, and streams the response back."""

import contextlib
from typing import Literal

from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from mcp_bridge.http.asgi import run_while_connected
from mcp_bridge.relay.tunnel import Tunnel
from mesh_core.encoding.jsonio import encode
from mesh_core.sharing.tunnel import UNDELIVERED_HEADER
from mesh_core.sharing.tunnel.frames import MAX_PAYLOAD_BYTES, ProtocolError
from mesh_core.sharing.tunnel.headers import RequestHead, ResponseHead, decode_head, filter_headers
from mesh_core.sharing.tunnel.multiplexer import Stream, StreamClosedError

_UNREACHABLE_CAUSE = "its computer cannot connect to the server that it shares"

_METHODS: dict[str, Literal["GET", "POST", "DELETE"]] = {"POST": "POST", "DELETE": "DELETE"}


def build_undelivered_response(cause: str = "its computer is not connected") -> Response:
    """Marks the request as undelivered, so the invoker can retry even a non-idempotent tool."""
    return Response(status_code=503, headers={UNDELIVERED_HEADER: cause})


class TunnelResponse(Response):
    def __init__(self, tunnel: Tunnel, request: Request) -> None:
        super().__init__()
        self.tunnel = tunnel
        method = _METHODS.get(request.method, "GET")
        self.head = RequestHead(method, filter_headers(request.headers.items()))

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if error_response := await self._proxy_request(Request(scope, receive), send):
            await error_response(scope, receive, send)

    async def _proxy_request(self, request: Request, send: Send) -> Response | None:
        """Returns an error response, or None if the agent's response has started."""
        if self.tunnel.close_event.is_set():
            return build_undelivered_response()
        if self.tunnel.multiplexer.is_full:
            return build_undelivered_response("its tunnel is full")
        if len(head := encode(self.head)) > MAX_PAYLOAD_BYTES:
            return Response(status_code=431)
        stream = self.tunnel.multiplexer.open(head)
        tracker = contextlib.nullcontext if self.head.is_subscription else self.tunnel.track_call
        try:
            with tracker(), contextlib.closing(stream):
                await _forward_request(stream, request, send)
        except ProtocolError as error:
            self.tunnel.close_with_error(error)
        except StreamClosedError, ClientDisconnect:
            pass
        else:
            return None
        if stream.rejected:
            return build_undelivered_response(_UNREACHABLE_CAUSE)
        if stream.sent_all:
            return Response(status_code=502)
        # An agent forwards nothing until it has received the whole request.
        return build_undelivered_response()


async def _forward_request(stream: Stream, request: Request, send: Send) -> None:
    async for chunk in request.stream():
        await stream.write(chunk)
    stream.end()
    # The invoker cancels by disconnecting, after which no response can be sent.
    with contextlib.suppress(ClientDisconnect):
        await run_while_connected(request.receive, _forward_response(stream, send))


async def _forward_response(stream: Stream, send: Send) -> None:
    head = decode_head(await stream.read_head(), ResponseHead)
    headers = [(name.encode(), value.encode()) for name, value in head.headers.items()]
    await send({"type": "http.response.start", "status": head.status, "headers": headers})
    try:
        while chunk := await stream.read():
            if head.status not in (204, 304):
                more_body = not stream.received_all
                await send({"type": "http.response.body", "body": chunk, "more_body": more_body})
                if not more_body:
                    return
    except StreamClosedError:
        # An event stream may end at any point. Any other body is left incomplete, so the server
        # closes the connection and a truncated response cannot be mistaken for a complete one.
        if not head.headers.get("content-type", "").startswith("text/event-stream"):
            return
    await send({"type": "http.response.body"})
