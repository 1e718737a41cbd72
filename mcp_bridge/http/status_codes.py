"""Maps errors and call outcomes to HTTP status codes and headers."""

import math

from mcp_bridge.http.host_validation import MisdirectedError
from mesh_core import errors
from mesh_core.model.outcome import Failure, Outcome, Reason

_STATUS_BY_ERROR: dict[type, int] = {
    errors.UnauthenticatedError: 401,
    errors.ForbiddenError: 403,
    errors.NotFoundError: 404,
    errors.ConflictError: 409,
    errors.TooLargeError: 413,
    MisdirectedError: 421,
    errors.UnavailableError: 503,
}
_STATUS_BY_REASON = {
    Reason.UNKNOWN_TOOL: 404,
    Reason.INVALID_ARGUMENTS: 400,
    Reason.FORBIDDEN: 403,
    Reason.DEADLINE_EXCEEDED: 504,
    Reason.CIRCUIT_OPEN: 503,
    Reason.RATE_LIMITED: 429,
    Reason.OVERLOADED: 503,
    Reason.UNAVAILABLE: 503,
    Reason.OUTCOME_UNKNOWN: 502,
    Reason.TOO_LARGE: 413,
    # The tool ran and returned an error. A 5xx would trigger retries and trip circuit breakers.
    Reason.TOOL_ERROR: 422,
}


def get_error_status(error: errors.MeshError) -> tuple[int, dict[str, str]]:
    """Returns the HTTP status and headers."""
    status = next((code for cls, code in _STATUS_BY_ERROR.items() if isinstance(error, cls)), 400)
    return status, {"www-authenticate": "Bearer"} if status == 401 else {}


def get_outcome_status(outcome: Outcome) -> tuple[int, dict[str, str]]:
    """Returns the HTTP status and headers. `Age` marks a result from an expired cache entry."""
    if isinstance(outcome, Failure):
        retry_after = outcome.retry_after
        headers = {"Retry-After": str(math.ceil(retry_after))} if retry_after else {}
        return _STATUS_BY_REASON[outcome.reason], headers
    report = outcome.report
    return 200, {"Age": f"{report.age:.0f}"} if report and report.cache == "stale" else {}
