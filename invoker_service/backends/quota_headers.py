"""Parses `Retry-After`, and the `RateLimit` and `X-RateLimit-*` headers in their common forms."""

import re
import time
from collections.abc import Mapping
from contextlib import suppress
from datetime import UTC, datetime
from email.utils import mktime_tz, parsedate_tz
from typing import Any

lazy import http_sf

from invoker_service.quota_status import QuotaStatus, quota_listener

_PREFIXES = ("ratelimit-", "x-ratelimit-", "x-rate-limit-")
_REMAINING_NAMES = {prefix: f"{prefix}remaining" for prefix in _PREFIXES}
_MAX_FIELD_LENGTH = 1024
# A larger number is a Unix time: in seconds, or from 1000 times this value, in milliseconds.
_MAX_DELAY_SECONDS = 1e9
# `Date` has a resolution of 1 s, so the local clock is more precise unless it differs by more.
_MAX_CLOCK_SKEW_SECONDS = 2.0
# Early drafts append the policies to the limit, as in `100, 100;w=60`.
_COUNT = re.compile(r"\s*([0-9]{1,15})(?:\.[0-9]*)?\s*(?:[,;].*)?")

# Names are lowercase, unless the mapping is case-insensitive.
type Headers = Mapping[str, str]


def report_quota(headers: Headers) -> None:
    """Passes the quota in a response's `headers` to the current attempt's rate limit stage."""
    if (listener := quota_listener.get()) and (status := parse_quota(headers)):
        listener(status)


def parse_retry_after(headers: Headers) -> float | None:
    """Returns the delay in seconds for either form of `Retry-After`, or None if it is invalid."""
    value = headers.get("retry-after", "")
    try:
        seconds = float(value)
    except ValueError:
        if (timestamp := _parse_http_date(value)) is None:
            return None
        seconds = max(0, timestamp - _get_server_time(headers))
    return seconds if 0 <= seconds < _MAX_DELAY_SECONDS else None


def parse_quota(headers: Headers) -> QuotaStatus | None:
    """Returns None if `headers` has no valid count of remaining requests."""
    if "ratelimit" in headers and (status := _parse_structured_quota(headers)):
        return status
    for prefix, name in _REMAINING_NAMES.items():
        if name in headers and (remaining := _parse_count(headers[name])) is not None:
            limit = _parse_count(headers.get(f"{prefix}limit", ""))
            reset = headers.get(f"{prefix}reset-after") or headers.get(f"{prefix}reset", "")
            seconds, is_absolute = _parse_reset(reset, headers)
            return QuotaStatus(remaining, seconds, limit, _find_window(headers, limit), is_absolute)
    return None


def _parse_structured_quota(headers: Headers) -> QuotaStatus | None:
    if members := _parse_field(headers, "ratelimit", "list"):
        policies = {str(name): p for name, p in _parse_field(headers, "ratelimit-policy", "list")}
        statuses = [_build_status(item, policies.get(str(name), {})) for name, item in members]
        return min(
            filter(None, statuses),
            key=lambda s: (s.remaining, -(s.reset_seconds or 0)),
            default=None,
        )
    # Draft 7 has a dictionary: `limit=100, remaining=50, reset=5`.
    values = {k: v for k, (v, _) in dict(_parse_field(headers, "ratelimit", "dictionary")).items()}
    policy = {"q": values.get("limit"), "w": _find_window(headers, values.get("limit"))}
    return _build_status({"r": values.get("remaining"), "t": values.get("reset")}, policy)


def _build_status(item: Mapping[str, Any], policy: Mapping[str, Any]) -> QuotaStatus | None:
    # The other units count bytes or concurrent requests.
    is_request_count = str(policy.get("qu", "requests")) in ("requests", "request")
    if (remaining := _parse_count(item.get("r"))) is None or not is_request_count:
        return None
    limit, window = _parse_count(policy.get("q")), _parse_count(policy.get("w"))
    seconds, is_absolute = _parse_reset(str(item.get("t")), {})
    return QuotaStatus(remaining, seconds, limit, window or None, is_absolute)


def _find_window(headers: Headers, limit: object) -> int | None:
    """Returns the window of the policy with `limit`, in the form `100;w=60` of drafts up to 7."""
    for quota, parameters in _parse_field(headers, "ratelimit-policy", "list"):
        if quota == limit:
            return _parse_count(parameters.get("w")) or None
    return None


def _parse_field(headers: Headers, name: str, field_type: str) -> Any:
    """Returns an empty list for a field that is missing or malformed."""
    if name not in headers:
        return []
    # A field may be split across several header lines.
    lines = headers.getall(name) if hasattr(headers, "getall") else [headers[name]]
    if len(value := ",".join(lines)) <= _MAX_FIELD_LENGTH:
        with suppress(ValueError, ArithmeticError, OSError):
            return http_sf.parse(value.encode(), tltype=field_type)
    return []


def _parse_count(value: object) -> int | None:
    return int(match[1]) if (match := _COUNT.fullmatch(str(value))) else None


def _parse_reset(value: str, headers: Headers) -> tuple[float | None, bool]:
    """Returns the seconds until the reset, and whether `value` is a timestamp."""
    try:
        number = float(value)
    except ValueError:
        timestamp = _parse_iso_date(value) or _parse_http_date(value)
    else:
        if not number >= _MAX_DELAY_SECONDS:
            return number if number >= 0 else None, False
        timestamp = number / 1000 if number >= 1000 * _MAX_DELAY_SECONDS else number
    if timestamp is None or (seconds := timestamp - _get_server_time(headers)) > _MAX_DELAY_SECONDS:
        return None, False
    return max(0, seconds), True


def _get_server_time(headers: Headers) -> float:
    now, date = time.time(), _parse_http_date(headers.get("date", ""))
    return date if date and abs(date - now) > _MAX_CLOCK_SKEW_SECONDS else now


def _parse_http_date(value: str) -> float | None:
    with suppress(ValueError, OverflowError):
        return mktime_tz(date) if (date := parsedate_tz(value)) else None
    return None


def _parse_iso_date(value: str) -> float | None:
    with suppress(ValueError, OverflowError):
        date = datetime.fromisoformat(value)
        return date.replace(tzinfo=date.tzinfo or UTC).timestamp()
    return None
