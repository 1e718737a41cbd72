"""JSON-RPC messages. A result is retained as the raw bytes that the upstream sent."""

import codecs
import contextlib
from typing import Any

import msgspec

from invoker_service.backends.base import build_too_large_failure
from invoker_service.backends.mcp.json_repair import repair_json
from mesh_core.encoding import jsonio
from mesh_core.encoding.jsonio import JsonObject
from mesh_core.errors import TooLargeError
from mesh_core.limits import MAX_MESSAGE_BYTES, TOO_DEEP
from mesh_core.model.outcome import Failure, Fault, Outcome, Reason

RESERVED_PREFIX = "io.modelcontextprotocol/"
RELATED_TASK_KEY = f"{RESERVED_PREFIX}related-task"
STATELESS_VERSION = "2026-07-28"
# Oldest first.
HANDSHAKE_VERSIONS = ("2024-11-05", "2025-03-26", "2025-06-18", "2025-11-25")

METHOD_NOT_FOUND = -32601
INVALID_PARAMS = -32602
INTERNAL_ERROR = -32603
HEADER_MISMATCH = -32020
MISSING_CAPABILITY = -32021
UNSUPPORTED_VERSION = -32022

_DECODE_CHUNK_BYTES = 1 << 16
# Bounds the parser's recursion in a message that exceeds the depth limit.
_MAX_CONTAINERS_IF_TOO_DEEP = 200_000


class McpRequestError(Exception):
    """Propagates a `Failure` to the backend, which returns it as a value."""

    def __init__(self, failure: Failure) -> None:
        super().__init__(failure.text)
        self.failure = failure


class TruncatedMessageError(ValueError):
    """The data starts like a message, but is not a complete JSON document."""


class RpcError(msgspec.Struct):
    code: int
    message: str = ""
    data: Any = None


class _WireMessage(msgspec.Struct):
    id: int | str | None = None
    # Empty in a response.
    method: str = ""
    params: JsonObject | None = None
    # A view of the message's bytes. Empty if absent.
    result: msgspec.Raw = msgspec.Raw()
    error: RpcError | None = None


class Message(_WireMessage):
    # The lossy changes that made it valid JSON.
    repairs: tuple[str, ...] = ()
    # Only a list request may use such a result, by omitting the entries that are too deep.
    is_too_deep: bool = False


_decode_wire_message = msgspec.json.Decoder(_WireMessage).decode


def parse_message(data: bytes) -> Message:
    """Raises `TooLargeError`, or `ValueError` if it is not a JSON-RPC message."""
    is_too_deep = _check_limits(data)
    repairs: tuple[str, ...] = ()
    try:
        try:
            wire = _decode_message(data)
        except msgspec.ValidationError:
            raise
        except ValueError:
            repaired_data, repairs = _repair_message(data)
            wire = _decode_message(repaired_data)
    except RecursionError:
        raise TooLargeError(TOO_DEEP) from None
    if is_too_deep and (wire.method or wire.error):
        raise TooLargeError(TOO_DEEP)
    if not (wire.method or wire.result or wire.error):
        raise ValueError("it has no result, error or method")
    return Message(wire.id, wire.method, wire.params, wire.result, wire.error, repairs, is_too_deep)


def _check_limits(data: bytes) -> bool:
    """Returns whether `data` is too deep but small enough to parse. Raises `TooLargeError`."""
    try:
        jsonio.check_limits(data)
    except TooLargeError:
        container_count = data.count(b"[") + data.count(b"{")
        if len(data) > MAX_MESSAGE_BYTES or container_count > _MAX_CONTAINERS_IF_TOO_DEEP:
            raise
        return True
    return False


def _decode_message(data: bytes) -> _WireMessage:
    message = _decode_wire_message(data)
    if not data.isascii():
        # msgspec does not validate the UTF-8 that it skips. Chunking keeps the copy small.
        decoder = codecs.getincrementaldecoder("utf-8")()
        for start in range(0, len(data), _DECODE_CHUNK_BYTES):
            decoder.decode(data[start : start + _DECODE_CHUNK_BYTES])
    return message


def _repair_message(data: bytes) -> tuple[bytes, tuple[str, ...]]:
    try:
        return repair_json(data)
    except ValueError:
        if data[:64].lstrip().startswith(b"{"):
            raise TruncatedMessageError from None
        raise ValueError("it is not JSON") from None


def find_response_id(data: bytes) -> int | str | None:
    """Returns the id of an unparsable response, by decoding only the members around its payload."""
    head, key, _ = data[:128].replace(b'"error"', b'"result"').partition(b'"result"')
    tail = b'{"id"' + data[-128:].rpartition(b'"id"')[2]
    with contextlib.suppress(ValueError):
        # Valid JSON only if `key` is a top-level member, which identifies a response.
        return _decode_wire_message(head + key + b":0}").id or _decode_wire_message(tail).id
    return None


def encode_notification(method: str, params: JsonObject) -> bytes:
    return jsonio.encode({"jsonrpc": "2.0", "method": f"notifications/{method}", "params": params})


def encode_response(request_id: int | str, payload: JsonObject) -> bytes:
    """`payload` has `result` or `error`."""
    return jsonio.encode({"jsonrpc": "2.0", "id": request_id, **payload})


def find_input_error(response: object) -> JsonObject | None:
    """Returns the JSON-RPC error that a caller gave in place of an input response, if any."""
    if not (isinstance(response, dict) and response.keys() == {"error"}):
        return None
    error = response["error"] if isinstance(response["error"], dict) else {}
    code = error["code"] if isinstance(error.get("code"), int) else INTERNAL_ERROR
    return {"code": code, "message": str(error.get("message", "(no message)"))}


def get_error_code(outcome: Outcome) -> object:
    """Returns the JSON-RPC code of a failure, or None."""
    return (outcome.details or {}).get("code") if isinstance(outcome, Failure) else None


def build_parse_failure(upstream: str, error: TooLargeError | ValueError) -> Failure:
    """Classifies an `error` that `parse_message` raised."""
    if isinstance(error, TooLargeError):
        return build_too_large_failure(upstream, error)
    if isinstance(error, TruncatedMessageError):
        message = f"The response of upstream {upstream!r} is truncated or corrupt JSON."
        return Failure(Reason.UNAVAILABLE, message, Fault.ENDPOINT_FAILED, ("Try again later.",))
    message = f"The response of upstream {upstream!r} is not valid MCP ({error})."
    next_step = "Check that it is an MCP server, and read its log."
    return Failure(Reason.TOOL_ERROR, message, Fault.ANSWERED, (next_step,))


def build_rpc_failure(upstream: str, error: RpcError) -> Failure:
    message = f"Upstream {upstream!r} returned error {error.code}: {error.message}"
    details = {"code": error.code} | ({} if error.data is None else {"data": error.data})
    kind = "ToolValidationError" if error.code == INVALID_PARAMS else ""
    return Failure(Reason.TOOL_ERROR, message, Fault.ANSWERED, error_type=kind, details=details)


def build_expiry_failure(upstream: str) -> Failure:
    message = f"The session with upstream {upstream!r} has expired."
    return Failure(Reason.UNAVAILABLE, message, Fault.SESSION_EXPIRED, ("Try again.",))
