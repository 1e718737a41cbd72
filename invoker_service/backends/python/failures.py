"""Classifies a Python tool's exception by its type, never by its message."""

import logging
import traceback
from collections.abc import Collection

import msgspec

from mesh_core.encoding import jsonio
from mesh_core.encoding.json_conversion import CycleError, check_nesting
from mesh_core.encoding.jsonio import JsonObject
from mesh_core.errors import TooLargeError
from mesh_core.model import tool_errors
from mesh_core.model.outcome import Failure, Fault, Reason
from mesh_core.model.result_values import summarize_value
from mesh_core.model.tool_errors import ToolError, ToolValidationError
from mesh_core.secrets.redaction import redact_failure, redact_secrets

log = logging.getLogger(__name__)

# HTTP clients' connection and timeout errors do not derive from Python's own. They are listed by
# package and name, so that none has to be imported.
_TRANSIENT_ERRORS = {
    "builtins": ("ConnectionError", "TimeoutError"),
    "socket": ("gaierror",),
    "aiohttp": ("ClientConnectionError",),
    "httpx": ("NetworkError", "RemoteProtocolError", "TimeoutException"),
    "requests": ("ConnectionError", "Timeout"),
}


def classify_error(name: str, error: BaseException, secrets: Collection[str], ran: bool) -> Failure:
    """Classifies `error`. `ran` is False if it was raised before the tool's code started."""
    _shorten_arguments(error)
    # The caller receives only the exception, but the tool's operator needs the traceback.
    level = logging.DEBUG if isinstance(error, ToolError | ValueError) else logging.INFO
    if log.isEnabledFor(level):
        trace = "".join(traceback.format_exception(error))
        log.log(level, "%s raised an error.\n%s", name, redact_secrets(trace.rstrip(), secrets))
    tool_error = to_tool_error(name, error)
    reason, fault = Reason.TOOL_ERROR, Fault.TOOL_FAILED if tool_error.retriable else Fault.ANSWERED
    if not ran:
        is_invalid = isinstance(tool_error, ToolValidationError)
        reason = Reason.INVALID_ARGUMENTS if is_invalid else Reason.UNAVAILABLE
        fault = Fault.REFUSED
    details, changes = _convert_details(tool_error.details)
    failure = Failure(
        reason,
        str(tool_error),
        fault,
        tuple(map(str, tool_error.next_steps)),
        error_type=tool_error.error_type,
        retriable=bool(tool_error.retriable),
        details=details,
        warnings=tuple(f"In the error details of {name}, {change}." for change in changes),
    )
    return redact_failure(failure, secrets)


def build_encoding_failure(name: str, error: Exception) -> Failure:
    if isinstance(error, TooLargeError) and not isinstance(error, CycleError):
        message = f"The result of {name} is {error}."
        return Failure(Reason.TOO_LARGE, message, Fault.ANSWERED, ("Request less data.",))
    cause = f"it is {error}" if isinstance(error, CycleError) else error
    message = f"{name} ran, but its result cannot be sent as JSON: {cause}."
    next_step = "Make the tool return dicts, lists, strings and numbers."
    return Failure(Reason.TOOL_ERROR, message, Fault.ANSWERED, (next_step,))


def describe_exception(error: BaseException) -> str:
    """Returns `error` as one sentence that includes its type."""
    text = "".join(traceback.format_exception_only(error)).strip()
    return text if text.endswith((".", "!", "?")) else f"{text}."


def to_tool_error(name: str, error: BaseException) -> ToolError:
    if isinstance(error, ToolError):
        return error
    message = f"{name} raised {describe_exception(error)}"
    details = {"exception": type(error).__name__}
    if _is_transient(error):
        return tool_errors.ToolUnavailableError(message, details=details)
    if isinstance(error, ImportError):
        return tool_errors.ToolDependencyError(message, details=details)
    if isinstance(error, ValueError):
        return ToolValidationError(message, details=details)
    step = "Check the arguments; if they are correct, fix the tool's code."
    return ToolError(message, "ToolServerError", next_steps=[step], details=details)


def _is_transient(error: BaseException) -> bool:
    # urllib wraps the socket's error.
    wrapped_error = error.args[0] if isinstance(error, OSError) and error.args else None
    return any(
        cls.__name__ in _TRANSIENT_ERRORS.get(cls.__module__.partition(".")[0], ())
        for cls in (*type(error).__mro__, *type(wrapped_error).__mro__)
    )


def _shorten_arguments(error: BaseException) -> None:
    """The time to format a nested value grows with the square of its depth."""
    try:
        check_nesting(error.args)
    except TooLargeError:
        error.args = (", ".join(map(summarize_value, error.args)),)


def _convert_details(details: JsonObject) -> tuple[JsonObject, list[str]]:
    """Makes any `details` JSON-serializable, since errors are sent over the network."""
    try:
        payload, changes = jsonio.encode_value(details)
        return msgspec.json.decode(payload, type=JsonObject), changes
    except TypeError, ValueError, TooLargeError, msgspec.MsgspecError:
        return {"details": summarize_value(details)}, []
