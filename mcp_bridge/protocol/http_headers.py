"""Decides from a POST's headers whether it can be served without fastmcp's transport."""

from functools import lru_cache

from mcp.server.streamable_http import check_accept_headers
from mcp.shared.inbound import MCP_PROTOCOL_VERSION_HEADER, find_duplicated_routing_header
from mcp_types import DEFAULT_NEGOTIATED_VERSION
from mcp_types.version import HANDSHAKE_PROTOCOL_VERSIONS, SUPPORTED_PROTOCOL_VERSIONS
from starlette.requests import Request
from starlette.types import Scope

from mcp_bridge.http.asgi import Headers
from mcp_bridge.request_context import Session

_VERSION_HEADER = MCP_PROTOCOL_VERSION_HEADER.encode()
_VERSIONS_BY_HEADER: dict[bytes | None, str] = {None: DEFAULT_NEGOTIATED_VERSION}
_VERSIONS_BY_HEADER |= {version.encode(): version for version in SUPPORTED_PROTOCOL_VERSIONS}


def uses_handshake(headers: Headers) -> bool:
    return _VERSIONS_BY_HEADER.get(headers.get(_VERSION_HEADER)) in HANDSHAKE_PROTOCOL_VERSIONS


def get_protocol_version(scope: Scope, headers: Headers, session: Session) -> str:
    """Returns "" if the headers are invalid or unusual, so that fastmcp handles the request."""
    if len(headers) != len(scope["headers"]):
        if find_duplicated_routing_header(Request(scope).headers.items()):
            return ""
        # The MCP library reads the first value of any other repeated header.
        headers = dict(reversed(scope["headers"]))
    content_type = headers.get(b"content-type", b"").partition(b";")[0]
    accept = headers.get(b"accept", b"")
    if content_type != b"application/json" or not _accepts_json_and_sse(accept):
        return ""
    return session.version or _VERSIONS_BY_HEADER.get(headers.get(_VERSION_HEADER), "")


@lru_cache(maxsize=32)
def _accepts_json_and_sse(accept: bytes) -> bool:
    return all(check_accept_headers(Request({"type": "http", "headers": [(b"accept", accept)]})))
