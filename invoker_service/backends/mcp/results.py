"""Converts an upstream's response to an `Outcome`, parsing as little of the result as possible."""

import contextlib
from typing import Any

import msgspec

from invoker_service.backends.mcp.messages import Message, build_parse_failure
from mesh_core.encoding.jsonio import JsonObject
from mesh_core.model import meta_keys
from mesh_core.model.outcome import (
    Failure,
    Fault,
    McpResult,
    Outcome,
    Pending,
    Reason,
    Success,
    add_warning,
)


class InterimResult(Pending, frozen=True, kw_only=True):
    """A result whose `resultType` is not `complete`. It never leaves the backend."""

    result_type: str
    json: bytes


class _ResultFlags(msgspec.Struct, rename="camel"):
    is_error: bool | None = False
    result_type: str | None = None


class _TypedError(msgspec.Struct):
    """`toolmesh/error`, which the mesh's own servers add to an error result."""

    type: str = ""
    message: str = ""
    retriable: bool = False
    next_steps: tuple[str, ...] = ()
    details: JsonObject = {}


_read_flags = msgspec.json.Decoder(_ResultFlags).decode


def build_outcome(upstream: str, response: Message) -> Outcome:
    return add_repair_warnings(_classify_result(upstream, response), upstream, response)


def add_repair_warnings[T: Outcome](outcome: T, upstream: str, response: Message) -> T:
    for repair in response.repairs:
        outcome = add_warning(outcome, f"In the response of upstream {upstream!r}, {repair}.")
    return outcome


def _classify_result(upstream: str, response: Message) -> Outcome:
    # Line breaks in JSON are only whitespace, and would split a stdio message or an SSE event.
    data = bytes(response.result).replace(b"\n", b"").replace(b"\r", b"")
    try:
        flags = _read_flags(data)
        if flags.is_error:
            return _build_tool_failure(upstream, data)
    except ValueError as error:
        return build_parse_failure(upstream, error)
    if flags.result_type in ("complete", None):
        return Success(McpResult(data))
    return InterimResult(result_type=flags.result_type, json=data)


def reject_interim_result(upstream: str, outcome: Outcome) -> Outcome:
    if not isinstance(outcome, InterimResult):
        return outcome
    error = ValueError(f"its `resultType` {outcome.result_type[:40]!r} is not expected")
    return build_parse_failure(upstream, error)


def mark_as_started(failure: Failure) -> Failure:
    """For the failure of a later message of a call, whose first one has started the tool."""
    if not failure.never_ran:
        return failure
    return msgspec.structs.replace(failure, fault=Fault.ENDPOINT_FAILED, is_connect_error=False)


def _build_tool_failure(upstream: str, data: bytes) -> Failure:
    result: JsonObject = msgspec.json.decode(data)
    typed_error = _TypedError()
    with contextlib.suppress(KeyError, TypeError, ValueError):
        typed_error = msgspec.convert(result["_meta"][meta_keys.ERROR], _TypedError)
    # The mesh's servers append the next steps to the text, and `Failure.text` adds them again.
    text = typed_error.message or _extract_text(result)
    text = text.removesuffix(" ".join(typed_error.next_steps)).strip()
    reason = typed_error.details.pop("reason", None)
    retry_after = typed_error.details.pop("retry_after", None)
    # A retriable failure with any other `Reason` would count as having an unknown outcome.
    use_reason = reason in tuple(Reason) and not typed_error.retriable
    return Failure(
        Reason(reason) if use_reason else Reason.TOOL_ERROR,
        f"Upstream {upstream!r} reported an error: {text or '(no text)'}",
        Fault.TOOL_FAILED if typed_error.retriable else Fault.ANSWERED,
        typed_error.next_steps,
        retry_after if isinstance(retry_after, int | float) and 0 < retry_after < 1e9 else None,
        error_type=typed_error.type,
        retriable=typed_error.retriable,
        details=typed_error.details or None,
        result=McpResult(data),
    )


def _extract_text(result: JsonObject) -> str:
    content: Any = result.get("content")
    blocks = content if isinstance(content, list) else []
    texts = [block.get("text") for block in blocks if isinstance(block, dict)]
    if text := "\n".join(text for text in texts if isinstance(text, str)):
        return text
    structured_content = result.get("structuredContent")
    return "" if structured_content is None else msgspec.json.encode(structured_content).decode()
