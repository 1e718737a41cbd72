"""Passes an upstream's quota headers from a backend to the rate limit stage of the attempt.

They are not part of the `Outcome`: they arrive before a streamed result, and must not be cached.
"""

from collections.abc import Callable
from contextvars import ContextVar
from typing import NamedTuple


class QuotaStatus(NamedTuple):
    """The most restrictive quota that one response reports."""

    remaining: int
    # Seconds until more requests are allowed.
    reset_seconds: float | None = None
    limit: int | None = None
    window_seconds: float | None = None
    # Whether `reset_seconds` comes from a timestamp, and so does not depend on the latency.
    is_absolute: bool = False


# None during an attempt with `learn_rate_limits: false`.
quota_listener = ContextVar[Callable[[QuotaStatus], None] | None](
    "quota_listener", default=lambda _status: None
)
