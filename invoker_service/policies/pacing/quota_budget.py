"""Counts down the requests that an upstream's quota headers allow until the quota's reset."""

import math

from invoker_service.policies.pacing.request_history import (
    BUCKET_SECONDS,
    RequestHistory,
    SentRequest,
)
from invoker_service.quota_status import QuotaStatus

# Requests sent this close together may reach the upstream in either order.
_REORDER_SECONDS = 0.05
# A relative reset usually counts from when the request arrived, which varies by this much.
_JITTER_SECONDS = 0.02
_DISTRUST_SECONDS = 300.0
# A share of a quota is measured over at least this long, and may grow by this factor.
_MIN_SAMPLE_SECONDS = 3.0
_SHARE_HEADROOM = 1.3


class QuotaBudget:
    def __init__(self, history: RequestHistory) -> None:
        self._history = history
        self.reset_at = -math.inf
        # The requests in flight whose headers have not arrived.
        self.pending: set[SentRequest] = set()
        # The lowest recent count, and when its request was sent.
        self._remaining: int | None = None
        self._counted_at = -math.inf
        self._max_remaining, self._max_reset_seconds = 0, 0.0
        self._limit, self._window = 0, 0.0
        # A count that never changes, and that no rejection has confirmed, is not a quota.
        self._status_count, self._is_confirmed = 0, False
        # False once the quota was exhausted by fewer requests than its limit, as when it is shared.
        self._is_predictable = True
        self._distrusted_until = -math.inf

    @property
    def full_rate(self) -> float:
        """The whole quota in calls per second, or 0 if it is unknown."""
        return self._limit / (self._window or 1)

    @property
    def rate(self) -> float:
        """The quota in calls per second, or this route's share of it. 0 if it is unknown."""
        if self._is_predictable or not self._window:
            return self.full_rate
        seconds, now = max(self._window, _MIN_SAMPLE_SECONDS), self._history.last_sent_at
        count = max(1, self._history.count_accepted(now - seconds, math.inf))
        return min(self.full_rate, _SHARE_HEADROOM * count / seconds)

    def get_remaining(self, now: float) -> int | None:
        """Returns a lower bound that is 0 only if the budget is spent, or None if none applies."""
        if self._remaining is None or now >= self.reset_at or not self.is_trusted(now):
            return None
        if self._remaining > len(self.pending):
            return self._remaining - len(self.pending)
        start = self._counted_at - _REORDER_SECONDS
        remaining = self._remaining - sum(each.sent_at > start for each in self.pending)
        if remaining <= 0 and self._can_predict():
            # A sliding window frees each request in turn, which a rounded reset cannot express.
            start = now - self._window - BUCKET_SECONDS - _JITTER_SECONDS
            remaining = self._limit - self._history.count_accepted(start, math.inf)
        return max(0, remaining)

    def get_delay(self, now: float) -> float:
        """Returns the seconds after which a budget of 0 may have increased."""
        seconds = self.reset_at - now
        return min(seconds, BUCKET_SECONDS) if self._can_predict() else seconds

    def is_trusted(self, now: float) -> bool:
        return now >= self._distrusted_until and (self._is_confirmed or self._status_count == 1)

    def _can_predict(self) -> bool:
        """Only a window of 1 s is too short for the resolution of its reset."""
        return self._is_predictable and self._window == 1

    def record_status(self, request: SentRequest, status: QuotaStatus, now: float) -> None:
        self.pending.discard(request)
        age = self._counted_at - request.sent_at
        seconds = status.reset_seconds or status.window_seconds
        if not seconds or age > _REORDER_SECONDS:
            return
        self._max_remaining = max(self._max_remaining, status.remaining + 1)
        self._max_reset_seconds = max(self._max_reset_seconds, seconds)
        self._window = status.window_seconds or math.ceil(self._max_reset_seconds)
        self._limit = status.limit or self._max_remaining
        self._status_count += 1
        self._is_confirmed |= self._remaining not in (None, status.remaining)
        reset_at = seconds + (now if status.is_absolute else request.sent_at + _JITTER_SECONDS)
        is_later = age < -_REORDER_SECONDS
        has_risen = is_later and status.remaining > (self._remaining or 0)
        is_new_window = has_risen or request.sent_at >= self.reset_at
        # Each reset is rounded up, so the earliest of a window is the most precise.
        self.reset_at = reset_at if is_new_window else min(self.reset_at, reset_at)
        if is_new_window or is_later or status.remaining < (self._remaining or 0):
            self._remaining, self._counted_at = status.remaining, request.sent_at
            if not status.remaining:
                start = request.sent_at - self._window - _REORDER_SECONDS
                self._is_predictable &= self._history.count_accepted(start, math.inf) >= self._limit

    def confirm(self) -> None:
        """Records a rejection whose headers reported an exhausted quota."""
        self._is_confirmed, self._distrusted_until = True, -math.inf

    def distrust(self, now: float) -> None:
        """Ignores the headers for a while, after a response has contradicted them."""
        self._distrusted_until = now + _DISTRUST_SECONDS
