"""The reasons for which a handshake-based upstream's input request is not relayed."""

import math

from msgspec.structs import replace

from invoker_service.backends.mcp.capabilities import (
    build_capability_failure,
    find_missing_capabilities,
)
from invoker_service.context import CallContext
from mesh_core.encoding.jsonio import JsonObject
from mesh_core.model.input_requests import CAPABILITY_BY_METHOD
from mesh_core.model.outcome import Failure, Fault, Outcome, Reason, add_warning
from mesh_core.model.upstream import UpstreamSpec


def check_capabilities(
    upstream: UpstreamSpec, declared: JsonObject, request: JsonObject, context: CallContext
) -> Failure | None:
    """`declared` is the session's input capabilities."""
    name, caller_input = CAPABILITY_BY_METHOD[request["method"]], context.call.input
    if name == "roots" and upstream.shared:
        message = f"Upstream {upstream.name!r} requested roots, which callers must not share."
        steps = ("Remove `shared: true` from the upstream.",)
        return Failure(Reason.TOOL_ERROR, message, Fault.ANSWERED, steps)
    available = caller_input.capabilities if caller_input and name in declared else {}
    if not (missing := find_missing_capabilities({"": request}, available)):
        return None
    build_failure = build_capability_refusal if name in declared else build_capability_failure
    return build_failure(upstream, missing)


def build_capability_refusal(upstream: UpstreamSpec, missing: JsonObject) -> Failure:
    """For capabilities that the handshake has declared, and that the caller lacks."""
    failure, names = build_capability_failure(upstream, missing), " and ".join(missing)
    step = f"If the tool can work without {names}, omit it from the upstream's `input_requests`."
    return replace(failure, next_steps=(*failure.next_steps, step))


def build_ambiguity_failure(
    upstream: UpstreamSpec, method: str, cancellation_seconds: float
) -> Failure:
    """`cancellation_seconds` is how much longer a cancelled call counts as running, or 0."""
    other_call = "a recently cancelled call" if cancellation_seconds else "another call"
    message = (
        f"A request for {CAPABILITY_BY_METHOD[method]} from upstream {upstream.name!r} was refused:"
        f" it does not identify its call, and {other_call} may have raised it."
    )
    delay = f"in {math.ceil(cancellation_seconds)} s" if cancellation_seconds else "later"
    step = f"Call it again {delay}, when no other call is running on the upstream."
    if upstream.shared:
        step += " Without `shared: true`, each caller has its own session."
    return Failure(Reason.TOOL_ERROR, message, Fault.ANSWERED, (step,))


def apply_refusal[T: Outcome](outcome: T, refusal: Failure | None) -> T:
    """Adds the reason for which an input request was refused during the call, if one was."""
    if refusal is None:
        return outcome
    if not isinstance(outcome, Failure):
        # Without `details`, the request may have been another call's.
        return add_warning(outcome, refusal.text) if refusal.details else outcome
    # The upstream may have quoted the refusal.
    cause = outcome.message.replace(refusal.message, "the request was refused.")
    details = refusal.details if outcome.fault is Fault.ANSWERED else None
    return replace(
        outcome,
        message=f"{refusal.message} {cause}",
        next_steps=(*refusal.next_steps, *outcome.next_steps),
        details=details or outcome.details,
        result=None,
    )


def allow_retry(failure: Failure, context: CallContext) -> Failure:
    """For a tool's error that another attempt would avoid. The tool has run up to its request."""
    is_retriable = context.repeatable and not context.continuation
    return replace(failure, fault=Fault.TOOL_FAILED) if is_retriable else failure
