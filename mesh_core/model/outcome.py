"""Call outcomes. A failure is a value, so policies handle one type and catch no exceptions."""

from enum import StrEnum
from typing import Any

import msgspec

from mesh_core import errors
from mesh_core.encoding.jsonio import JsonObject


class McpResult(msgspec.Struct, frozen=True, tag="mcp"):
    """An MCP result object, as the upstream serialized it."""

    json: bytes


class JsonResult(msgspec.Struct, frozen=True, tag="json"):
    """A REST or Python tool's return value, as JSON."""

    json: bytes


class NativeResult(msgspec.Struct, frozen=True, tag="native"):
    """A Python tool's unserialized return value. Returned only if `Call.native` is set."""

    value: Any


Result = McpResult | JsonResult | NativeResult


class Reason(StrEnum):
    """Why a call failed. These codes are public and stable."""

    UNKNOWN_TOOL = "unknown_tool"
    INVALID_ARGUMENTS = "invalid_arguments"
    FORBIDDEN = "forbidden"
    DEADLINE_EXCEEDED = "deadline_exceeded"
    CIRCUIT_OPEN = "circuit_open"
    RATE_LIMITED = "rate_limited"
    OVERLOADED = "overloaded"
    UNAVAILABLE = "unavailable"
    OUTCOME_UNKNOWN = "outcome_unknown"
    TOO_LARGE = "too_large"
    TOOL_ERROR = "tool_error"


class Fault(StrEnum):
    """The classification of a failed attempt. A backend sets it once; policies read only this."""

    REFUSED = "refused"  # rejected by the mesh before anything was sent
    UNREACHABLE = "unreachable"  # never reached the tool
    SESSION_EXPIRED = "session_expired"  # not run; the next attempt repeats the handshake
    THROTTLED = "throttled"  # 429, or a 403 or 503 that asks for a pause; see `never_ran`
    ENDPOINT_FAILED = "endpoint_failed"  # may have run: dropped connection, 502, 503, 504
    TOOL_FAILED = "tool_failed"  # may have run: 500, a timeout, a Python tool's transient error
    STILL_RUNNING = "still_running"  # timed out on a thread that cannot be stopped
    ANSWERED = "answered"  # the tool's response is an error, or is invalid


# The faults that concern a whole endpoint. The others concern one tool or call.
ENDPOINT_FAULTS = frozenset({Fault.UNREACHABLE, Fault.ENDPOINT_FAILED})


class Report(msgspec.Struct, frozen=True):
    """The attempt, cache and wait statistics of one call."""

    attempts: int = 0
    endpoint: str = ""
    # off, miss, hit, merged, stale, or replayed for an idempotency key's stored outcome.
    cache: str = "off"
    # Seconds since the cached result was stored.
    age: float = 0.0
    # Seconds of all waits. Back-off is the part that the next three do not cover.
    waited: float = 0.0
    queue_wait: float = 0.0
    rate_limit_wait: float = 0.0
    recovery_wait: float = 0.0
    # The endpoint's concurrency limit, if the call queued for it.
    concurrency_limit: int = 0
    # In calls per second, if a learned rate limit delayed the call.
    learned_rate: float = 0.0
    # The replicas that were ejected for this tool.
    ejected: tuple[str, ...] = ()
    # The attempts that may have run the tool.
    possible_executions: int = 0


class Success(msgspec.Struct, frozen=True, tag="success"):
    result: Result
    # Present if `Call.explain` is set, and always on a stale result.
    report: Report | None = None
    # Caveats on the result. Every interface shows them to the caller.
    warnings: tuple[str, ...] = ()
    # False for a result that only reports that the work is pending.
    cacheable: bool = True


class Pending(Success, frozen=True):
    """The base of the outcomes of a call that has not ended. They have no result."""

    result: Result = JsonResult(b"null")
    cacheable: bool = False


class Failure(msgspec.Struct, frozen=True, tag="failure"):
    reason: Reason
    # Includes the upstream name and the cause.
    message: str
    fault: Fault = Fault.REFUSED
    next_steps: tuple[str, ...] = ()
    retry_after: float | None = None
    # A `ToolError` class name and retriable flag that override the defaults for `reason`.
    error_type: str = ""
    retriable: bool | None = None
    details: JsonObject | None = None
    # The tool's own error result, which is returned to callers unchanged.
    result: Result | None = None
    # Always present on a failure that the invoker returns.
    report: Report | None = None
    # As in `Success`.
    warnings: tuple[str, ...] = ()
    # No connection was established, so the cause cannot be specific to a caller or a tool.
    is_connect_error: bool = False
    # For `THROTTLED`: `retry_after` is not from a 429's `Retry-After`, so it confirms nothing.
    may_have_run: bool = False

    @property
    def never_ran(self) -> bool:
        """Whether this attempt is guaranteed not to have run the tool.

        A handler can propagate a 429 after its side effect. So a 429 confirms non-execution only
        with `retry_after`, with which the server explicitly requests a retry.
        """
        if self.fault is Fault.THROTTLED:
            return self.retry_after is not None and not self.may_have_run
        return self.fault in (Fault.REFUSED, Fault.UNREACHABLE, Fault.SESSION_EXPIRED)

    @property
    def text(self) -> str:
        """`message` and `next_steps`, joined into one string."""
        return " ".join((self.message, *self.next_steps))

    def to_dict(self) -> JsonObject:
        """Returns the error dict in the SDK's format."""
        error_type, retriable = _ERROR_DEFAULTS_BY_REASON[self.reason]
        attempts = self.report.attempts if self.report else 0
        details = {**(self.details or {}), "reason": self.reason.value, "attempts": attempts}
        if self.retry_after is not None:
            details["retry_after"] = round(self.retry_after, 3)
        return {
            "status": "error",
            "success": False,
            "error": self.text,
            # ToolUniverse's REST errors have these keys at the top level.
            **{key: details[key] for key in ("url", "status_code", "detail") if key in details},
            "error_details": {
                "type": self.error_type or error_type,
                "message": self.text,
                "retriable": retriable if self.retriable is None else self.retriable,
                "next_steps": list(self.next_steps),
                "details": details,
            },
        }


Outcome = Success | Failure


def has_response(outcome: Outcome | None) -> bool:
    """Whether the tool returned a result or its own error. None stands for a cancellation."""
    return isinstance(outcome, Success) or (outcome is not None and outcome.fault is Fault.ANSWERED)


def add_warning[T: Outcome](outcome: T, warning: str) -> T:
    return msgspec.structs.replace(outcome, warnings=(*outcome.warnings, warning))


def get_failure_reason(error: errors.MeshError) -> Reason:
    """Returns the `Reason` with which to report `error` as a call failure."""
    matches = (reason for cls, reason in _REASON_BY_ERROR_TYPE.items() if isinstance(error, cls))
    return next(matches, Reason.UNAVAILABLE)


_REASON_BY_ERROR_TYPE = {
    errors.ConfigError: Reason.INVALID_ARGUMENTS,
    errors.TooLargeError: Reason.TOO_LARGE,
    errors.NotFoundError: Reason.UNKNOWN_TOOL,
    errors.UnauthenticatedError: Reason.FORBIDDEN,
    errors.ForbiddenError: Reason.FORBIDDEN,
}

_ERROR_DEFAULTS_BY_REASON = {
    Reason.UNKNOWN_TOOL: ("ToolUnavailableError", False),
    Reason.INVALID_ARGUMENTS: ("ToolValidationError", False),
    Reason.FORBIDDEN: ("ToolAuthError", False),
    Reason.DEADLINE_EXCEEDED: ("ToolUnavailableError", True),
    Reason.CIRCUIT_OPEN: ("ToolUnavailableError", True),
    Reason.RATE_LIMITED: ("ToolRateLimitError", True),
    Reason.OVERLOADED: ("ToolUnavailableError", True),
    Reason.UNAVAILABLE: ("ToolUnavailableError", True),
    Reason.OUTCOME_UNKNOWN: ("ToolServerError", False),
    Reason.TOO_LARGE: ("ToolValidationError", False),
    Reason.TOOL_ERROR: ("ToolServerError", False),
}
