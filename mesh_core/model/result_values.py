"""Converts a result to a plain Python value, for non-MCP callers."""

import math
import re
import reprlib
from contextlib import suppress
from decimal import Decimal
from typing import Any

import msgspec

from mesh_core.encoding import jsonio
from mesh_core.encoding.jsonio import JsonObject
from mesh_core.errors import TooLargeError
from mesh_core.model import meta_keys
from mesh_core.model.outcome import Failure, Fault, McpResult, NativeResult, Outcome, Reason, Result

_WARNING_KEY = meta_keys.WARNING.encode()
_FAILED_STATUSES = frozenset({"error", "fail", "failed", "failure"})
# The JSON of each error shape that `may_report_error` detects matches this pattern.
_ERROR_MARKER = re.compile(rb"(?:error|errors|success|ok|status)\\{0,3}\"|\"Error")
_ERROR_MESSAGE_PREFIXES = ("Error:", "Error ")
# The keys under which FastMCP and REST tools wrap a value.
_WRAPPER_KEYS = ("result", "results", "data")
_MAX_WRAPPER_DEPTH = 3
_SUMMARY_REPR = reprlib.Repr(maxlevel=4, maxdict=12, maxlist=12, maxstring=1000, maxother=1000)


def to_plain_value(result: Result) -> Any:
    """Decodes `result`. For MCP: its structured content, else its only text block, else all."""
    if isinstance(result, NativeResult):
        return result.value
    value = _decode_result(result.json)
    return _unwrap_result(value) if isinstance(result, McpResult) else value


def to_plain_error(failure: Failure) -> Any:
    """Returns the tool's own error dict if there is one, or else `failure.to_dict()`."""
    if failure.result is None:
        return failure.to_dict()
    if not isinstance(failure.result, McpResult):
        return to_plain_value(failure.result)
    result = _decode_result(failure.result.json)
    if is_error_value(tool_value := _unwrap_result(result)):
        return tool_value
    match result:
        # An upstream mesh server has already classified the failure.
        case {"_meta": {meta_keys.ERROR: {"type": str(), "message": str(text)} as details}}:
            return failure.to_dict() | {"error": text, "error_details": details}
    return failure.to_dict()


def is_error_value(value: object) -> bool:
    """Returns whether a tool's return value indicates a failed call."""
    if not isinstance(value, dict):
        return False
    status, error = value.get("status"), value.get("error")
    if value.get("success") is False:
        return True
    if status is not None:
        return isinstance(status, str) and status == "error"
    # An array in `error`, such as error bars, is data and has no truth value.
    return not hasattr(error, "shape") and bool(error)


def may_report_error(result: Result) -> bool:
    """Whether `result` must not be cached. A false positive only causes a cache miss."""
    if isinstance(result, NativeResult):
        return _has_error_shape(result.value)
    if not _ERROR_MARKER.search(result.json):
        return False
    value = _decode_result(result.json)
    if not isinstance(result, McpResult):
        return _has_error_shape(value)
    blocks = value.get("content") if isinstance(value.get("content"), list) else ()
    texts = (block.get("text") for block in blocks if isinstance(block, dict))
    return any(map(_has_error_shape, (value.get("structuredContent"), *texts)))


def _has_error_shape(value: Any, depth: int = 0) -> bool:
    if isinstance(value, str) and value.lstrip().startswith(("{", "[")):
        with suppress(ValueError, TooLargeError):
            value = jsonio.decode(value.encode())
    if isinstance(value, str):
        return value.startswith(_ERROR_MESSAGE_PREFIXES)
    if isinstance(value, list | tuple):
        return any(isinstance(row, dict) and _is_error_row(row) for row in value)
    if not isinstance(value, dict):
        return False
    status, errors = value.get("status"), value.get("errors")
    wrapper_keys = _WRAPPER_KEYS if depth < _MAX_WRAPPER_DEPTH else ()
    return (
        _is_error_row(value)
        or (isinstance(status, str) and status.lower() in _FAILED_STATUSES)
        or (isinstance(errors, list | dict) and any(isinstance(e, str | dict) for e in errors))
        or any(_has_error_shape(value.get(key), depth + 1) for key in wrapper_keys)
    )


def _is_error_row(row: JsonObject) -> bool:
    """A float under `error` is a measurement. An integer may be an HTTP status."""
    if row.get("success") is False or row.get("ok") is False:
        return True
    if isinstance(status := row.get("status"), str) and status == "error":
        return True
    error = row.get("error", row.get("Error"))
    if isinstance(error, str | dict):
        return bool(error)
    is_error_status = type(error) is int and 400 <= error < 600
    return is_error_status or error is True or isinstance(error, BaseException)


def build_tool_failure(name: str, value: JsonObject, result: Result) -> Failure:
    """Returns the `Failure` for a tool that returned an error dict, with `result` unchanged."""
    cause = value.get("error") or value.get("message") or "it reported a failure"
    message = f"{name} failed: {cause if isinstance(cause, str) else summarize_value(cause)}"
    return Failure(Reason.TOOL_ERROR, message, Fault.ANSWERED, result=result)


def summarize_value(value: object) -> str:
    """Returns a short form of `value` for a message, at bounded cost for any nesting depth."""
    return str(value) if isinstance(value, BaseException) else _SUMMARY_REPR.repr(value)


def get_warnings(outcome: Outcome) -> tuple[str, ...]:
    """Returns the warnings of an upstream mesh in the result, followed by `outcome.warnings`."""
    result = outcome.result
    if not isinstance(result, McpResult) or _WARNING_KEY not in result.json:
        return outcome.warnings
    content = _decode_result(result.json).get("content")
    blocks = content if isinstance(content, list) else ()
    texts = (str(block.get("text")) for block in blocks if _has_meta(block, meta_keys.WARNING))
    return (*texts, *outcome.warnings)


def _has_meta(block: object, key: str) -> bool:
    meta = block.get("_meta") if isinstance(block, dict) else None
    return isinstance(meta, dict) and meta.get(key) is True


def _is_bridge_annotation(block: object) -> bool:
    return _has_meta(block, meta_keys.STALE) or _has_meta(block, meta_keys.WARNING)


def _decode_result(data: bytes) -> Any:
    """A number beyond the range of a float, such as `1e999`, becomes a `Decimal`."""
    try:
        return msgspec.json.decode(data)
    except msgspec.ValidationError:
        return msgspec.json.Decoder(float_hook=_parse_float).decode(data)


def _parse_float(text: str) -> float | Decimal:
    return number if math.isfinite(number := float(text)) else Decimal(text)


def _unwrap_result(result: JsonObject) -> Any:
    if (content := result.get("structuredContent")) is not None:
        return content
    match result.get("content"):
        case [{"type": "text", "text": str(text)}, *rest] if all(map(_is_bridge_annotation, rest)):
            return _parse_text(text)
    return result


def _parse_text(text: str) -> Any:
    """Parses `text` as JSON. A number that does not round-trip, such as `1.10`, stays a string."""
    try:
        value = jsonio.decode(text.encode())
    except ValueError, TooLargeError:
        return text
    if not isinstance(value, float):
        return value
    # The float formats of Python, Rust and JavaScript.
    json_text = jsonio.encode(value).decode()
    representations = (repr(value), json_text, format(Decimal(json_text), "f"))
    return value if text.strip() in representations else text
