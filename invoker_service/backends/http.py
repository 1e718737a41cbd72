"""Classifies an upstream's HTTP transport errors and error statuses."""

from collections.abc import Mapping

import aiohttp
from aiohttp.http_exceptions import BadHttpMessage, LineTooLong
from msgspec.structs import replace

from invoker_service.backends.quota_headers import parse_quota, parse_retry_after
from invoker_service.quota_status import quota_listener
from mesh_core.limits import MAX_HEADER_BYTES, MAX_HEADER_COUNT
from mesh_core.model.outcome import Failure, Fault, Reason
from mesh_core.runtime.http_client import CONNECT_TIMEOUT_SECONDS, ConnectError
from mesh_core.runtime.http_response import IncompleteBodyError


def build_transport_failure(upstream: str, error: Exception) -> Failure:
    """Omits aiohttp's message, which can contain the query."""
    if isinstance(error, ConnectError):
        next_step = "Check that the upstream is running and that its URL is correct."
        if isinstance(error, aiohttp.ClientProxyConnectionError | aiohttp.ClientHttpProxyError):
            next_step = "Check HTTPS_PROXY and HTTP_PROXY, or add the upstream's host to NO_PROXY."
        message = f"Upstream {upstream!r} cannot be reached: {_describe_connect_error(error)}."
        failure = Failure(Reason.UNAVAILABLE, message, Fault.UNREACHABLE, (next_step,))
        return replace(failure, is_connect_error=True)
    if _exceeds_header_limits(error):
        limit = f"{MAX_HEADER_COUNT} headers of {MAX_HEADER_BYTES >> 10} KiB each"
        message = f"The response headers of upstream {upstream!r} exceed the limit of {limit}."
        next_step = "The tool may have run. Make the upstream send fewer or shorter headers."
        return Failure(Reason.TOO_LARGE, message, Fault.ANSWERED, (next_step,))
    cause = error if isinstance(error, IncompleteBodyError) else type(error).__name__
    message = f"The connection to upstream {upstream!r} was lost before its response was complete"
    next_steps = ("Try again later.",)
    return Failure(Reason.UNAVAILABLE, f"{message} ({cause}).", Fault.ENDPOINT_FAILED, next_steps)


def _exceeds_header_limits(error: BaseException | None) -> bool:
    if not isinstance(error, aiohttp.ClientResponseError):
        return False
    while error and not isinstance(error, BadHttpMessage):
        error = error.__cause__
    # aiohttp has no exception class for `max_headers`.
    return isinstance(error, LineTooLong) or "Too many headers" in str(error)


def _describe_connect_error(error: ConnectError) -> str:
    if isinstance(error, aiohttp.ConnectionTimeoutError):
        return f"no connection within {CONNECT_TIMEOUT_SECONDS:g} s"
    if isinstance(error, aiohttp.ClientHttpProxyError):
        return f"the proxy responded to CONNECT with HTTP {error.status}"
    if isinstance(error, aiohttp.ClientConnectorCertificateError):
        return f"its certificate is not trusted ({error.certificate_error})"
    if isinstance(error, aiohttp.ClientConnectorDNSError):
        return f"the name {error.host} does not resolve"
    peer = f"{error.host}:{error.port}"
    if isinstance(error, aiohttp.ClientProxyConnectionError):
        peer = f"the proxy at {peer}"
    if isinstance(error.os_error, ConnectionRefusedError):
        return f"{peer} refused the connection"
    return f"{peer}: {error.os_error.strerror or type(error).__name__}"


def build_status_failure(upstream: str, status: int, headers: Mapping[str, str]) -> Failure:
    """Classifies an HTTP `status` of 300 or more."""
    message = f"Upstream {upstream!r} returned HTTP {status}."
    details = {"status_code": status}
    headers = {name.lower(): value for name, value in headers.items()}
    delay = parse_retry_after(headers) if status == 429 else _get_requested_pause(status, headers)
    if status == 429 or delay is not None:
        steps = ("Wait, then try again.",)
        failure = Failure(Reason.RATE_LIMITED, message, Fault.THROTTLED, steps, delay)
        return replace(failure, details=details, may_have_run=status != 429)
    if status >= 500 and status != 501:
        fault = Fault.ENDPOINT_FAILED if status in (502, 503, 504) else Fault.TOOL_FAILED
        return Failure(Reason.UNAVAILABLE, message, fault, ("Try again later.",), details=details)
    if status in (401, 403):
        error_type, next_step = "ToolAuthError", "Check the upstream's credentials."
    elif status == 407:
        error_type, next_step = "ToolAuthError", "Check the user and password in HTTP_PROXY."
    elif status < 400:
        error_type, next_step = "ToolConfigError", "Configure the redirect's target URL."
    else:
        error_type, next_step = "", "Check the arguments and the upstream's URL."
    failure = Failure(Reason.TOOL_ERROR, message, Fault.ANSWERED, (next_step,), details=details)
    return replace(failure, error_type=error_type)


def _get_requested_pause(status: int, headers: Mapping[str, str]) -> float | None:
    """Returns the seconds to wait if a 403 or 503 is throttling, and otherwise None."""
    if status not in (403, 503) or quota_listener.get() is None:
        return None
    # A 503 with `Retry-After: 0` asks for no pause, so it is an ordinary failure.
    if (delay := parse_retry_after(headers)) or (delay == 0 and status == 403):
        return delay
    quota = parse_quota(headers)
    return (quota.reset_seconds or 0.0) if quota and not quota.remaining else None
