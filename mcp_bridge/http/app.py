"""The bridge's ASGI app, which applies the same checks and metrics to every request."""

import contextlib
from collections.abc import Awaitable, Callable

from starlette.requests import ClientDisconnect
from starlette.routing import Router
from starlette.types import Message, Receive, Scope, Send

from mcp_bridge.http.asgi import Headers, check_body_size, limit_body_size, send_json
from mcp_bridge.http.deferred_status import serve_with_keep_alive
from mcp_bridge.http.host_validation import HostValidator
from mcp_bridge.http.status_codes import get_error_status
from mesh_core.encoding import jsonio
from mesh_core.errors import MeshError
from mesh_core.telemetry import metrics

MCP_PATHS = MCP_PATH, COMPACT_PATH = "/mcp", "/mcp/compact"

_INVALID_REQUEST = -32600


async def serve_request(
    host_validator: HostValidator,
    serve_mcp: Callable[[str, Scope, Receive, Send, Headers], Awaitable[None]],
    router: Router,
    scope: Scope,
    receive: Receive,
    send: Send,
) -> None:
    """Maps a `MeshError` that a route raises before its response starts to an HTTP status."""
    if "app_root_path" in scope:
        scope = _rewrite_mounted_scope(scope)
    path = scope["path"].removeprefix(scope.get("root_path", "")).rstrip("/")
    is_mcp = path in MCP_PATHS and scope["type"] == "http"
    has_response_started = False

    async def send_with_metrics(message: Message) -> None:
        nonlocal has_response_started
        if not has_response_started and "status" in message:
            metrics.HTTP_REQUESTS.add(path if is_mcp else metrics.OTHER, str(message["status"]))
        has_response_started = True
        await send(message)

    headers = dict(scope["headers"])
    try:
        host_validator.check_host_and_origin(headers)
        if (length := headers.get(b"content-length", b"")).isdigit():
            check_body_size(int(length))
        receive = limit_body_size(receive)
        if is_mcp:
            await serve_mcp(path, scope, receive, send_with_metrics, headers)
        else:
            await serve_with_keep_alive(router, scope, receive, send_with_metrics)
    except ClientDisconnect:
        if not has_response_started:
            # The client is disconnected, but a parent app may still require a response.
            with contextlib.suppress(OSError):
                await send_json(send, 499, b"")
    except MeshError as error:
        if has_response_started:
            raise
        await _reject_request(error, scope, send_with_metrics)


def _rewrite_mounted_scope(scope: Scope) -> Scope:
    """Rewrites `scope` under a parent app's mount, so that the mount point maps to `/mcp`."""
    path = scope["path"].removeprefix(scope["root_path"])
    if path != "/mcp" and not path.startswith("/mcp/"):
        path = f"/mcp{path}"
    return {**scope, "path": path, "root_path": ""}


async def _reject_request(error: MeshError, scope: Scope, send: Send) -> None:
    if scope["type"] == "websocket":
        await send({"type": "websocket.close", "code": 1008})
        return
    status, headers = get_error_status(error)
    body = {
        "jsonrpc": "2.0",
        "id": None,
        "error": {"code": _INVALID_REQUEST, "message": str(error)},
    }
    raw_headers = [(name.encode(), value.encode()) for name, value in headers.items()]
    await send_json(send, status, jsonio.encode(body), *raw_headers)
