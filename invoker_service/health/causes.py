"""Classifies a failed call by its cause, or as the caller's own error."""

from enum import StrEnum

from invoker_service.context import CallStats
from mesh_core.model.outcome import Failure, Fault, Outcome, Reason

# A caller that cancels sooner has probably not timed out.
_MIN_ABANDONED_SECONDS = 1.0
# The statuses with which an HTTP API rejects arguments.
_INVALID_ARGUMENT_STATUSES = frozenset({400, 413, 414, 422})


class Cause(StrEnum):
    """Why an upstream is not `up`. These codes are public, and are metric labels."""

    UNREACHABLE = "unreachable"
    UNAUTHORIZED = "unauthorized"
    SERVER_ERROR = "server_error"
    TIMEOUT = "timeout"
    TOOL_ERROR = "tool_error"
    RATE_LIMITED = "rate_limited"
    OVERLOADED = "overloaded"
    CIRCUIT_OPEN = "circuit_open"
    REJECTED = "rejected"
    STALE_CACHE = "stale_cache"
    DISCOVERY_FAILED = "discovery_failed"
    CONFIG_ERROR = "config_error"
    OFFLINE = "offline"


_CAUSES_BY_REASON = {
    Reason.DEADLINE_EXCEEDED: Cause.TIMEOUT,
    Reason.RATE_LIMITED: Cause.RATE_LIMITED,
    Reason.OVERLOADED: Cause.OVERLOADED,
    Reason.CIRCUIT_OPEN: Cause.CIRCUIT_OPEN,
    Reason.FORBIDDEN: Cause.UNAUTHORIZED,
}
_CAUSES_BY_FAULT = {
    Fault.REFUSED: Cause.REJECTED,
    Fault.UNREACHABLE: Cause.UNREACHABLE,
    Fault.ANSWERED: Cause.TOOL_ERROR,
}
_CAUSES_BY_ERROR_TYPE = {
    "ToolAuthError": Cause.UNAUTHORIZED,
    "ToolConfigError": Cause.CONFIG_ERROR,
}


def classify_failure(failure: Failure) -> Cause:
    return (
        _CAUSES_BY_ERROR_TYPE.get(failure.error_type)
        or _CAUSES_BY_REASON.get(failure.reason)
        or _CAUSES_BY_FAULT.get(failure.fault, Cause.SERVER_ERROR)
    )


def classify_call(outcome: Outcome | None, stats: CallStats, seconds: float) -> Cause | None:
    """Returns None for a success and for a caller's error. `outcome` is None if cancelled."""
    fault = outcome.fault if isinstance(outcome, Failure) else Fault.REFUSED
    if stats.requested_input and fault in (Fault.REFUSED, Fault.ANSWERED):
        # The caller declined, could not be asked, or did not respond.
        return None
    if isinstance(outcome, Failure):
        return None if _is_caller_error(outcome, stats) else classify_failure(outcome)
    if outcome is None and seconds >= _MIN_ABANDONED_SECONDS:
        # MCP has no deadlines, so a client's timeout arrives as a cancellation.
        has_progress = stats.progress >= 0 and not stats.recovery_seconds
        return None if has_progress else Cause.TIMEOUT
    return None


def _is_caller_error(failure: Failure, stats: CallStats) -> bool:
    details = failure.details or {}
    if failure.reason is Reason.INVALID_ARGUMENTS or failure.error_type == "ToolValidationError":
        return True
    if failure.fault is Fault.ANSWERED:
        # With a JSON-RPC `code`, the status reports a protocol error. A tool sets any `details`.
        status = details.get("status_code")
        is_http_error = isinstance(status, int) and "code" not in details
        return is_http_error and status in _INVALID_ARGUMENT_STATUSES
    if failure.reason is Reason.TOO_LARGE:
        return failure.fault is Fault.REFUSED
    if stats.attempts or stats.wait_seconds:
        return False
    # These were rejected on arrival: by permissions, a deadline in the past, `may_have_run`, or a
    # key's quota.
    reasons = (
        Reason.FORBIDDEN,
        Reason.UNKNOWN_TOOL,
        Reason.DEADLINE_EXCEEDED,
        Reason.OUTCOME_UNKNOWN,
    )
    return failure.reason in reasons or "quota" in details
