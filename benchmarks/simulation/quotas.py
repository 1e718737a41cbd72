"""An upstream's rate limiters, and the responses with which it reports their state."""

import math
from collections import deque


class SlidingWindow:
    def __init__(self, limit, window):
        self._limit, self._window, self._expiries = limit, window, deque()

    def get_state(self, now):
        """Returns the number of requests allowed now, and the seconds until it increases."""
        while self._expiries and self._expiries[0] <= now:
            self._expiries.popleft()
        reset = self._expiries[0] - now if self._expiries else self._window
        return self._limit - len(self._expiries), reset

    def consume(self, now):
        self._expiries.append(now + self._window)


class FixedWindow:
    # Windows do not start with the first call.
    _PHASE = 0.37

    def __init__(self, limit, window):
        self._limit, self._window = limit, window
        self._window_index, self._request_count = 0, 0

    def get_state(self, now):
        index, elapsed = divmod(now + self._PHASE * self._window, self._window)
        if index != self._window_index:
            self._window_index, self._request_count = index, 0
        return self._limit - self._request_count, self._window - elapsed

    def consume(self, now):
        self._request_count += 1


class TokenBucket:
    def __init__(self, limit, window):
        self._limit, self._rate = limit, limit / window
        self._tokens, self._updated_at = limit, 0.0

    def get_state(self, now):
        self._tokens = min(self._limit, self._tokens + (now - self._updated_at) * self._rate)
        self._updated_at = now
        return int(self._tokens), (1 - self._tokens % 1) / self._rate

    def consume(self, now):
        self._tokens -= 1


LIMITERS = {
    "sliding window": SlidingWindow,
    "fixed window": FixedWindow,
    "token bucket": TokenBucket,
}
SIGNALS = (
    "bare 429",
    "bare 429",
    "429 with Retry-After",
    "429 with Retry-After",
    "503 with Retry-After",
    "RateLimit",
    "X-RateLimit",
)


class QuotaEnforcer:
    def __init__(self, quota):
        self._quota, self._limiter = quota, LIMITERS[quota.algorithm](quota.limit, quota.window)

    def admit_request(self, now):
        """Returns the response's status, 200 if the request is admitted, and its headers."""
        quota, status = self._quota, 200
        if self._limiter.get_state(now)[0]:
            self._limiter.consume(now)
        else:
            status = 503 if quota.signal == "503 with Retry-After" else 429
        remaining, reset = self._limiter.get_state(now)
        # These headers have a resolution of one second.
        reset = math.ceil(reset)
        if quota.signal == "RateLimit":
            return status, {
                "ratelimit-policy": f'"default";q={quota.limit};w={quota.window}',
                "ratelimit": f'"default";r={remaining};t={reset}',
            }
        if quota.signal == "X-RateLimit":
            return status, {
                "x-ratelimit-limit": str(quota.limit),
                "x-ratelimit-remaining": str(remaining),
                "x-ratelimit-reset": str(reset),
            }
        has_retry_after = status != 200 and quota.signal != "bare 429"
        return status, {"retry-after": str(reset)} if has_retry_after else {}
