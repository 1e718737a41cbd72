"""Relays a call's input requests to its MCP client.

A stateless client receives them as a result, and repeats its request. A handshake-based client
receives them as JSON-RPC requests, whose ids let any bridge pass a response to the invoker.
"""

import asyncio
import contextlib
import secrets
from collections.abc import Awaitable, Callable, Iterable
from functools import partial

from mcp_types import CLIENT_CAPABILITIES_META_KEY, CONNECTION_CLOSED

from mcp_bridge.request_context import RequestContext
from mcp_bridge.tools.results import Fields
from mesh_core.encoding.jsonio import JsonObject
from mesh_core.errors import MeshError
from mesh_core.interfaces.invoker import Invoker
from mesh_core.model.input_requests import (
    CAPABILITY_BY_METHOD,
    CallerInput,
    InputRequired,
    is_unknown_state,
)
from mesh_core.model.outcome import Failure, Fault, Outcome, Reason, Report
from mesh_core.runtime.asyncio_tasks import spawn_task

CONTINUATION_PARAMS = frozenset(("requestState", "inputResponses"))

_REQUEST_ID_PREFIX = "input:"
_NO_CLIENT_RESPONSE = {
    "error": {
        "code": CONNECTION_CLOSED,
        "message": "The client disconnected or cancelled the call.",
    }
}

_cleanup_tasks: set[asyncio.Task[None]] = set()

# Sends the original request again, with this input.
type ContinueCall = Callable[[CallerInput], Awaitable[Outcome]]


def read_caller_input(params: JsonObject, context: RequestContext) -> CallerInput | None:
    """`params` must be valid. Returns None if the client has nothing to declare or to continue."""
    if not context.is_stateless:
        return context.session.caller_input
    declared = params["_meta"][CLIENT_CAPABILITIES_META_KEY]
    state, responses = params.get("requestState"), params.get("inputResponses")
    if not (declared or state or responses):
        return None
    names = CAPABILITY_BY_METHOD.values()
    capabilities = {name: declared[name] for name in names if declared.get(name) is not None}
    if state:
        # `responses=None` would wait for `answer_input`.
        return CallerInput(capabilities, state, responses or {})
    return CallerInput(capabilities, "", responses or None) if capabilities or responses else None


def build_input_required_result(outcome: InputRequired) -> Fields:
    return {
        "resultType": "input_required",
        "inputRequests": outcome.requests,
        "requestState": outcome.state,
    }


def parse_request_id(request_id: str) -> tuple[str, str] | None:
    """Returns the state and the key, or None if `request_id` is not that of an input request."""
    state, separator, key = request_id.removeprefix(_REQUEST_ID_PREFIX).partition(":")
    return (state, key) if separator and request_id.startswith(_REQUEST_ID_PREFIX) else None


async def relay_input_requests(
    invoker: Invoker,
    outcome: Outcome,
    continue_call: ContinueCall,
    context: RequestContext,
    *,
    survives_disconnect: bool = False,
) -> Outcome:
    """Sends each round of requests to a handshake-based client. Returns the call's outcome."""
    capabilities = (context.session.caller_input or CallerInput()).capabilities
    while isinstance(outcome, InputRequired):
        request_ids = _send_requests(outcome, context)
        fail_requests = partial(_fail_requests, invoker, outcome, context)
        watcher = None
        if not survives_disconnect:
            watcher = asyncio.create_task(_run_on_disconnect(fail_requests, context))
        try:
            outcome = await continue_call(CallerInput(capabilities, outcome.state))
        except asyncio.CancelledError:
            # A continuation that is cancelled before it reaches the invoker leaves the call held.
            if not survives_disconnect:
                spawn_task(fail_requests(), _cleanup_tasks)
            raise
        finally:
            if watcher:
                watcher.cancel()
            _cancel_requests(request_ids, context)
        if isinstance(outcome, Failure) and _is_continuation_rejected(outcome):
            if not survives_disconnect:
                # The invoker may still hold the call, as when only this bridge is stopping.
                await fail_requests()
            return _build_interrupted_failure(outcome)
    return outcome


def mark_undelivered_continuation(outcome: Outcome) -> Outcome:
    """For a stateless client's continuation, whose `unavailable` would suggest a safe retry."""
    if not isinstance(outcome, Failure) or outcome.reason is not Reason.UNAVAILABLE:
        return outcome
    return _build_interrupted_failure(outcome) if _is_continuation_rejected(outcome) else outcome


def _send_requests(outcome: InputRequired, context: RequestContext) -> list[str]:
    """Returns the JSON-RPC ids."""
    request_ids = []
    for key, request in outcome.requests.items():
        request_ids.append(request_id := f"{_REQUEST_ID_PREFIX}{outcome.state}:{key}")
        params = request.get("params") or {}
        if params.get("mode") == "url":
            # Required in 2025-11-25, and absent from a stateless upstream's request.
            params = {"elicitationId": secrets.token_urlsafe(16)} | params
        context.send_request(request_id, request["method"], params)
    context.session.unanswered_ids.update(request_ids)
    return request_ids


def _cancel_requests(request_ids: Iterable[str], context: RequestContext) -> None:
    """Includes a request whose response another bridge received. The client then ignores this."""
    unanswered_ids = context.session.unanswered_ids
    for request_id in request_ids:
        if request_id in unanswered_ids:
            unanswered_ids.remove(request_id)
            reason = "The call no longer waits for this response."
            context.notify("notifications/cancelled", {"requestId": request_id, "reason": reason})


async def _run_on_disconnect(
    callback: Callable[[], Awaitable[None]], context: RequestContext
) -> None:
    await context.wait_for_disconnect()
    await callback()


async def _fail_requests(invoker: Invoker, outcome: InputRequired, context: RequestContext) -> None:
    """Unlike a cancellation, this does not affect a call that has its responses and is running."""
    responses = dict.fromkeys(outcome.requests, _NO_CLIENT_RESPONSE)
    # After an error, `input_timeout` still ends the call.
    with contextlib.suppress(MeshError):
        await invoker.answer_input(outcome.state, responses, context.principal)


def _is_continuation_rejected(failure: Failure) -> bool:
    """Whether `failure` concerns the request that continues the call, instead of the call."""
    has_attempts = bool(failure.report and failure.report.attempts)
    return failure.never_ran and not has_attempts and failure.reason is not Reason.DEADLINE_EXCEEDED


def _build_interrupted_failure(failure: Failure) -> Failure:
    # `failure.message` would state that nothing was sent.
    cause = f"the request that continues the call failed with `{failure.reason}`"
    if is_unknown_state(failure):
        cause = "the invoker that held the call has stopped"
    return Failure(
        Reason.OUTCOME_UNKNOWN,
        f"The tool ran at least up to its input request, but {cause}.",
        Fault.ENDPOINT_FAILED,
        ("Check its effect before calling it again.",),
        report=Report(1),
    )
