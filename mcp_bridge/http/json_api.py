"""Requests and responses of the JSON routes: plain HTTP tools, the relay and the console."""

from collections.abc import Awaitable, Callable, Mapping

import msgspec
from starlette.requests import HTTPConnection, Request
from starlette.responses import Response
from starlette.routing import Route

from mcp_bridge.http.asgi import get_bearer_token, read_json_body
from mcp_bridge.http.status_codes import get_error_status
from mesh_core import errors
from mesh_core.auth.authenticator import Credentials
from mesh_core.encoding import jsonio

Handler = Callable[[Request], Awaitable[Response]]

_HEADERS = {"Cache-Control": "no-store", "X-Content-Type-Options": "nosniff"}


def build_response(value: object, status: int = 200, headers: Mapping[str, str] = {}) -> Response:
    """A `value` of type `bytes` is already JSON."""
    body = value if isinstance(value, bytes) else jsonio.encode(value)
    return Response(body, status, {**_HEADERS, **headers}, "application/json")


def build_error_response(error: errors.MeshError) -> Response:
    return build_response({"detail": str(error)}, *get_error_status(error))


def build_route(path: str, handler: Handler, *methods: str) -> Route:
    """Returns a route that converts a `MeshError` from `handler` into an error response."""

    async def handle_request(request: Request) -> Response:
        try:
            return await handler(request)
        except errors.MeshError as error:
            return build_error_response(error)

    return Route(path, handle_request, methods=methods)


def get_token_credentials(connection: HTTPConnection) -> Credentials:
    """Returns the credentials for a route that requires a token, even if MCP routes do not."""
    return Credentials(get_bearer_token(dict(connection.scope["headers"])))


async def read_json[Body](request: Request, body_type: type[Body]) -> Body:
    """Raises `ConfigError` or `TooLargeError`."""
    body = await read_json_body(request.receive)
    try:
        return msgspec.json.decode(body or b"{}", type=body_type)
    except ValueError as error:
        raise errors.ConfigError(f"Invalid request body: {error}.") from None
