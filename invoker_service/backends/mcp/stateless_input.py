"""Handles `input_required` results, which a client answers by repeating its request."""

import asyncio
from collections.abc import Awaitable, Callable
from typing import Any, NamedTuple

import msgspec

from invoker_service.backends.mcp import capabilities, messages
from invoker_service.backends.mcp.results import InterimResult, mark_as_started
from invoker_service.context import CallContext
from invoker_service.suspension import Continuation, suspend_request
from mesh_core.encoding.jsonio import JsonObject
from mesh_core.model.input_requests import CAPABILITY_BY_METHOD, InputRequests, InputResponses
from mesh_core.model.outcome import Failure, Fault, Outcome, Reason
from mesh_core.model.upstream import UpstreamSpec
from mesh_core.runtime.backoff import compute_backoff

INPUT_REQUIRED = "input_required"
# For results that have a `requestState` and no requests.
_MAX_REPEATS = 50
_INITIAL_BACKOFF_SECONDS = 0.02
_MAX_BACKOFF_SECONDS = 1.0


class _InputRequiredResult(msgspec.Struct, rename="camel"):
    input_requests: dict[str, dict[str, Any]] | None = None
    request_state: str | None = None


class _RoundState(NamedTuple):
    request_state: str | None


def build_input_params(upstream: str, context: CallContext) -> JsonObject | Failure:
    """Returns the params that carry the caller's responses and the upstream's state."""
    continuation, caller_input = context.continuation, context.call.input
    if continuation and isinstance(continuation.state, _RoundState):
        responses, state = continuation.responses, continuation.state.request_state
    elif caller_input and caller_input.responses:
        responses, state = caller_input.responses, None
    else:
        return {}
    context.stats.requested_input = True
    params = {"inputResponses": responses} | ({} if state is None else {"requestState": state})
    return check_responses(upstream, responses) or params


def check_responses(upstream: str, responses: InputResponses) -> Failure | None:
    """The stateless protocol cannot carry an error in place of a response."""
    for response in responses.values():
        if error := messages.find_input_error(response):
            message = (
                f"Upstream {upstream!r} requested input, and the caller responded with error"
                f" {error['code']}: {error['message']} The tool ran up to its request."
            )
            steps = ("Fix the client's handler for the request, and call it again.",)
            return Failure(Reason.TOOL_ERROR, message, Fault.ANSWERED, steps)
    return None


def check_requests(
    upstream: UpstreamSpec, requests: InputRequests, context: CallContext
) -> Failure | None:
    """Returns a `Failure` if `requests` must not be relayed to the caller."""
    for request in requests.values():
        is_known = str(request.get("method")) in CAPABILITY_BY_METHOD
        if not (is_known and isinstance(request.get("params") or {}, dict)):
            error = ValueError("an input request has an unknown `method` or invalid `params`")
            return messages.build_parse_failure(upstream.name, error)
    context.stats.requested_input = True
    declared = capabilities.build_call_capabilities(upstream, context, allows_task=False)
    missing = capabilities.find_missing_capabilities(requests, declared)
    return capabilities.build_capability_failure(upstream, missing) if missing else None


async def follow_input_required(
    upstream: UpstreamSpec,
    address: str,
    outcome: Outcome,
    context: CallContext,
    resend: Callable[[JsonObject], Awaitable[Outcome]],
) -> Outcome:
    """Returns `Suspended`, or the first outcome of another type. `resend` takes extra params."""
    repeat_count = 0
    while isinstance(outcome, InterimResult) and outcome.result_type == INPUT_REQUIRED:
        try:
            result = msgspec.json.decode(outcome.json, type=_InputRequiredResult)
            if not result.input_requests and result.request_state is None:
                raise ValueError("it has neither `inputRequests` nor `requestState`")
        except ValueError as error:
            return messages.build_parse_failure(upstream.name, error)
        if requests := result.input_requests:
            continuation = Continuation(address, state=_RoundState(result.request_state))
            failure = check_requests(upstream, requests, context)
            return failure or suspend_request(requests, continuation)
        if repeat_count == _MAX_REPEATS:
            message = f"Upstream {upstream.name!r} deferred the call {_MAX_REPEATS + 1} times."
            return Failure(Reason.TOOL_ERROR, message, Fault.ANSWERED, ("Read its log.",))
        delay = compute_backoff(repeat_count, _INITIAL_BACKOFF_SECONDS, _MAX_BACKOFF_SECONDS)
        await asyncio.sleep(delay)
        repeat_count += 1
        outcome = await resend({"requestState": result.request_state})
    return mark_as_started(outcome) if isinstance(outcome, Failure) else outcome
