"""Converts an MCP `tools/call` to a `Call`, and each `Notice` to an MCP notification."""

import asyncio
import time
from dataclasses import replace
from functools import partial
from typing import Annotated, get_args

import msgspec
from mcp.shared.exceptions import MCPError
from mcp_types import INVALID_PARAMS, LOG_LEVEL_META_KEY, LoggingLevel

from mcp_bridge.request_context import Notify, RequestContext
from mcp_bridge.tools.input_requests import mark_undelivered_continuation, relay_input_requests
from mcp_bridge.tools.list_cache import get_lookup_timeout
from mesh_core.encoding.jsonio import JsonObject
from mesh_core.errors import format_suggestion
from mesh_core.interfaces.invoker import RESOLVE_TOOL_METHOD, Invoker
from mesh_core.limits import MAX_IDEMPOTENCY_KEY_LENGTH
from mesh_core.model import meta_keys
from mesh_core.model.call import Call, Notice
from mesh_core.model.input_requests import CallerInput, InputRequired
from mesh_core.model.outcome import Failure, McpResult, Outcome
from mesh_core.model.policy import Positive
from mesh_core.telemetry import metrics, tracing

_SEVERITY = {level: rank for rank, level in enumerate(get_args(LoggingLevel))}
_TRACE_KEYS = ("traceparent", "tracestate")
# Hop-by-hop `_meta` keys, which apply only between the client and the bridge.
_HOP_BY_HOP_PREFIXES = ("io.modelcontextprotocol/", meta_keys.PREFIX)
_UNFORWARDED_KEYS = frozenset(("progressToken", "baggage", *_TRACE_KEYS))


class _CallOptions(msgspec.Struct, rename=lambda name: meta_keys.PREFIX + name):
    """The keys of a request's `_meta` that have the `toolmesh/` prefix."""

    idempotencyKey: Annotated[str, msgspec.Meta(max_length=MAX_IDEMPOTENCY_KEY_LENGTH)] = ""
    explain: bool = False
    useCache: bool = False
    timeout: Positive | None = None


def build_call(name: str, arguments: bytes, meta: JsonObject, context: RequestContext) -> Call:
    """Raises `MCPError` if `meta` has an unknown or invalid `toolmesh/` key."""
    call = Call(name, arguments, context.principal)
    call.is_disconnected = context.is_disconnected
    level = meta.get(LOG_LEVEL_META_KEY) if context.is_stateless else context.session.log_level
    call.log_level = level or ""
    progress_token = meta.get("progressToken")
    if progress_token is not None or call.log_level:
        call.listener = partial(_forward_notice, context.notify, progress_token, call.log_level)
    call.trace = _extract_trace_context(meta, context)
    for key, value in meta.items():
        if not key.startswith(_HOP_BY_HOP_PREFIXES) and key not in _UNFORWARDED_KEYS:
            call.meta = call.meta or {}
            call.meta[key] = value
        elif key.startswith(meta_keys.PREFIX):
            _apply_call_options(call, key, meta)
    return call


async def resolve_tool_name(invoker: Invoker, call: Call) -> str:
    """Resolves an alias, or the unprefixed name that an app's page uses. Raises `MCPError`."""
    params = {"name": call.tool}
    try:
        async with asyncio.timeout(get_lookup_timeout(call)):
            outcome = await invoker.forward(RESOLVE_TOOL_METHOD, params, call.principal)
    except TimeoutError:
        return call.tool
    if isinstance(outcome.result, McpResult):
        return str(msgspec.json.decode(outcome.result.json)["name"])
    if isinstance(outcome, Failure) and (outcome.details or {}).get("code") == INVALID_PARAMS:
        raise MCPError(INVALID_PARAMS, outcome.text)
    # If the invoker is unavailable, the call itself reports the error.
    return call.tool


async def invoke_tool(
    invoker: Invoker, call: Call, context: RequestContext | None = None
) -> Outcome:
    """Pass `context` for an MCP client. A handshake-based one never gets a `Pending` outcome."""
    outcome = None
    try:
        with tracing.start_span("tools/call", call.trace, "server", tool=call.tool[:128]):
            call.trace = tracing.get_carrier() or call.trace
            is_continuation = call.input and call.input.state
            outcome = await invoker.invoke(call)
            if is_continuation:
                outcome = mark_undelivered_continuation(outcome)
            elif isinstance(outcome, InputRequired) and context and not context.is_stateless:
                outcome = await _complete_call(invoker, call, outcome, context)
        return outcome
    finally:
        metrics.BRIDGE_CALLS.add(metrics.get_outcome_label(outcome))


async def _complete_call(
    invoker: Invoker, call: Call, outcome: InputRequired, context: RequestContext
) -> Outcome:
    async def continue_call(caller_input: CallerInput) -> Outcome:
        # The invoker enforces the original deadline, which it pauses until the client responds.
        return await invoker.invoke(replace(call, input=caller_input, deadline=None))

    # A repeat of a keyed call can respond, but on stdio it would reach another process.
    is_resumable = bool(call.idempotency_key) and context.headers is not None
    return await relay_input_requests(
        invoker, outcome, continue_call, context, survives_disconnect=is_resumable
    )


def _apply_call_options(call: Call, key: str, meta: JsonObject) -> None:
    # Ignoring a misspelled `idempotencyKey` would let a call run twice.
    valid_keys = _CallOptions.__struct_encode_fields__
    if key not in valid_keys:
        hint = format_suggestion(key, valid_keys)
        raise MCPError(INVALID_PARAMS, f"Unknown _meta key {key[:80]!r}.{hint}")
    try:
        options = msgspec.convert(meta, _CallOptions)
    except msgspec.ValidationError as error:
        raise MCPError(INVALID_PARAMS, f"Invalid _meta: {error}.") from None
    call.idempotency_key = options.idempotencyKey
    call.explain = options.explain
    call.use_cache = options.useCache
    if options.timeout is not None:
        call.deadline = time.monotonic() + options.timeout


def _extract_trace_context(meta: JsonObject, context: RequestContext) -> JsonObject | None:
    if "traceparent" not in meta:
        if not (headers := context.headers) or b"traceparent" not in dict(headers):
            return None
        meta = {name.decode("latin-1"): value.decode("latin-1") for name, value in headers}
    return {key: meta[key] for key in _TRACE_KEYS if isinstance(meta.get(key), str)} or None


def _forward_notice(notify: Notify, token: str | int | None, level: str, notice: Notice) -> None:
    if notice.kind == "progress":
        if token is not None:
            notify("notifications/progress", notice.params | {"progressToken": token})
    elif level and _SEVERITY.get(str(notice.params.get("level")), -1) >= _SEVERITY[level]:
        notify("notifications/message", notice.params)
