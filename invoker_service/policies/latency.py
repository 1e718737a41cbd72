"""Latency estimators: quantiles of recent samples, and the load balancer's peak EWMA."""

import math
from collections import deque

from invoker_service.context import Clock

_WINDOW_SIZE = 256
_DECAY_SECONDS = 5.0


class Quantiles:
    """Quantiles of a sliding window, sorted again only when a sixteenth of the samples are new."""

    def __init__(self) -> None:
        self._samples: deque[float] = deque(maxlen=_WINDOW_SIZE)
        self._sorted: list[float] = []
        self._unsorted_count = 0

    def __len__(self) -> int:
        return len(self._samples)

    def add(self, seconds: float) -> None:
        self._samples.append(seconds)
        self._unsorted_count += 1

    def get_quantile(self, fraction: float) -> float:
        if self._unsorted_count > len(self._sorted) // 16:
            self._sorted, self._unsorted_count = sorted(self._samples), 0
        return self._sorted[int(fraction * len(self._sorted))] if self._sorted else 0.0


class PeakEwma:
    """A moving average that rises immediately on a slow response and decays gradually."""

    def __init__(self, clock: Clock) -> None:
        self._clock = clock
        self._seconds = 0.0
        self._updated_at = clock()
        self._pending_count = 0

    @property
    def estimate(self) -> float:
        elapsed = self._clock() - self._updated_at
        if self._pending_count:
            # With calls in flight, the time since the last response is a lower bound.
            return max(self._seconds, elapsed)
        # An idle endpoint's estimate decays, so that the endpoint is selected again.
        return self._seconds * math.exp(-elapsed / _DECAY_SECONDS)

    def record_start(self) -> float:
        now = self._clock()
        if not self._pending_count:
            self._seconds, self._updated_at = self.estimate, now
        self._pending_count += 1
        return now

    def record_end(self, started_at: float, *, succeeded: bool) -> None:
        """A failure or cancellation may raise the estimate, but never lowers it."""
        now = self._clock()
        seconds = now - started_at
        self._pending_count -= 1
        if seconds > self._seconds:
            self._seconds = seconds
        elif succeeded:
            # The minimum weight lets a busy endpoint recover from an outlier in about 50 calls.
            weight = max(0.1, 1 - math.exp((self._updated_at - now) / _DECAY_SECONDS))
            self._seconds += weight * (seconds - self._seconds)
        self._updated_at = now
