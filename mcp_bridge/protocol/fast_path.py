"""Parses the frequent requests without fastmcp, whose transports cost more than a call.

It accepts only requests that pass the MCP library's validation, and rejects none itself. All others
fall back to fastmcp, so an invalid request gets the same response with or without it.
"""

from functools import lru_cache
from typing import Any, Literal

import msgspec
from mcp.shared.inbound import InboundModernRoute, classify_inbound_request
from mcp_types.version import HANDSHAKE_PROTOCOL_VERSIONS, LATEST_HANDSHAKE_VERSION
from starlette.datastructures import Headers

from mcp_bridge.protocol.dispatcher import validate_request
from mcp_bridge.protocol.request_handler import Request
from mcp_bridge.request_context import RequestContext
from mcp_bridge.tools.capabilities import encode_capabilities
from mesh_core.encoding import jsonio
from mesh_core.encoding.jsonio import JsonObject

_METHODS = ("tools/call", "tools/list", "tasks/get")
_ROUTING_HEADERS = (b"mcp-protocol-version", b"mcp-method", b"mcp-name")
_PER_REQUEST_KEYS = ("progressToken", "traceparent")
# A request with one of these params is rarely repeated, or has a person's input.
_UNCACHED_PARAMS = frozenset(("taskId", "requestState", "inputResponses"))
# A client's requests mostly differ only in `arguments`, so validation results are cached.
_MAX_CACHED_BYTES = 4096

# The values of `_ROUTING_HEADERS`.
type _Routing = tuple[bytes | None, ...]


class Message(msgspec.Struct, forbid_unknown_fields=True):
    """A request or notification, parsed only as far as the keys of its params."""

    jsonrpc: Literal["2.0"]
    method: str
    id: str | int | msgspec.UnsetType = msgspec.UNSET
    params: dict[str, msgspec.Raw] = {}

    def get_param(self, name: str, param_type: Any) -> Any:
        """Returns None if the param is missing or is not of `param_type`."""
        try:
            return msgspec.json.decode(self.params[name], type=param_type)
        except KeyError, msgspec.DecodeError:
            return None

    @property
    def cancelled_id(self) -> str | int | None:
        """The `requestId` of a valid `notifications/cancelled` message, otherwise None."""
        is_cancellation = self.method == "notifications/cancelled"
        return self.get_param("requestId", str | int) if is_cancellation else None

    @property
    def negotiated_version(self) -> str:
        """The protocol version that fastmcp selects for this `initialize` request."""
        version = self.get_param("protocolVersion", str)
        return version if version in HANDSHAKE_PROTOCOL_VERSIONS else LATEST_HANDSHAKE_VERSION

    @property
    def capability_flags(self) -> str:
        """The encoded capabilities of this `initialize` request."""
        capabilities = self.get_param("capabilities", dict) or {}
        return encode_capabilities(capabilities, self.negotiated_version)


_decode_message = msgspec.json.Decoder(Message).decode
_decode_value = msgspec.json.Decoder().decode


def parse_message(body: bytes) -> Message | None:
    try:
        if not body.isascii():
            # The decoder does not validate UTF-8 inside `msgspec.Raw` values.
            body.decode()
        return _decode_message(body)
    except ValueError:
        return None


def parse_request(message: Message, context: RequestContext) -> Request | None:
    """Returns None to fall back to fastmcp."""
    if message.method not in _METHODS or message.id is msgspec.UNSET or not context.version:
        return None
    arguments = bytes(message.params.get("arguments", b"null"))
    if arguments[0] not in b"{n":
        return None
    try:
        params = {k: _decode_value(raw) for k, raw in message.params.items() if k != "arguments"}
    except ValueError:
        return None
    routing = None
    if context.is_stateless and context.headers is not None:
        routing = tuple(map(dict(context.headers).get, _ROUTING_HEADERS))
    template = _encode_template(params)
    is_cacheable = len(template) <= _MAX_CACHED_BYTES and _UNCACHED_PARAMS.isdisjoint(params)
    is_valid = _is_valid_cached if is_cacheable else _is_valid
    if not is_valid(message.method, context.version, template, routing):
        return None
    params["arguments"] = b"{}" if arguments == b"null" else arguments
    return Request(message.id, message.method, params)


def _encode_template(params: JsonObject) -> bytes:
    """Blanks the `_meta` values that differ on each request. Only their type affects validity."""
    if isinstance(meta := params.get("_meta"), dict):
        keys = [key for key in _PER_REQUEST_KEYS if isinstance(meta.get(key), str | int)]
        params = params | {"_meta": meta | {key: type(meta[key])() for key in keys}}
    return jsonio.encode(params)


def _is_valid(method: str, version: str, template: bytes, routing: _Routing | None) -> bool:
    params = _decode_value(template)
    if version not in HANDSHAKE_PROTOCOL_VERSIONS:
        pairs = zip(_ROUTING_HEADERS, routing or (), strict=False)
        headers = Headers(raw=[(k, v) for k, v in pairs if v is not None]) if routing else None
        name_param = "taskId" if method == "tasks/get" else None
        body = {"method": method, "params": params}
        route = classify_inbound_request(body, headers=headers, name_param=name_param)
        if not isinstance(route, InboundModernRoute):
            return False
    try:
        validate_request(method, version, params)
    except ValueError:
        return False
    return True


_is_valid_cached = lru_cache(maxsize=256)(_is_valid)
