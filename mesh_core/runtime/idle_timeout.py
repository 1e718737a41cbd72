"""Estimates after how long an HTTP server closes an idle connection.

A request that races with that close has an unknown outcome, so a connection is not reused near it.
"""

import math
import re
from collections import deque
from collections.abc import Callable
from functools import lru_cache

# Idle connections stay open this long, so that the server's close can be observed.
OBSERVATION_SECONDS = 5.0
# A busy connection is always reused, so that dropped requests cannot disable keep-alive.
MIN_REUSE_SECONDS = 0.05
# Covers the round trip and a server's coarse timer. At most half of the timeout.
_MARGIN_SECONDS = 1.0
_MAX_SAMPLES = 8
# A request lost after a shorter idle time is not treated as evidence of a silent timeout.
_MIN_PINNED_SECONDS = 0.4
_PIN_DURATION_SECONDS = 600.0
_TIMEOUT_PARAMETER = re.compile(r'(?:^|[\s,;])timeout\s*=\s*"?([0-9]{1,9}(?:\.[0-9]+)?)', re.I)


class IdleTimeoutEstimate:
    """One per origin. It starts at the 5 s of uvicorn and Node."""

    def __init__(self, clock: Callable[[], float]) -> None:
        self._clock = clock
        self._samples: deque[float] = deque(maxlen=_MAX_SAMPLES)
        self._lost_at = self._refuted_at = self._pinned_until = -math.inf
        self.max_idle_seconds = _subtract_margin(OBSERVATION_SECONDS)

    def record_close(self, idle_seconds: float) -> None:
        """A connection that stayed open throughout refutes the samples, which a restart caused."""
        if idle_seconds < OBSERVATION_SECONDS:
            self._samples.append(idle_seconds)
        elif (now := self._clock()) >= self._pinned_until:
            self._samples.clear()
            self._refuted_at = now
        self.max_idle_seconds = _subtract_margin(min(self._samples, default=OBSERVATION_SECONDS))

    def record_lost_request(self, idle_seconds: float) -> None:
        """A firewall drops idle connections silently, which only repeated losses reveal."""
        now = self._clock()
        if idle_seconds >= _MIN_PINNED_SECONDS:
            if now - 2 * _PIN_DURATION_SECONDS < self._lost_at < self._refuted_at:
                self._pinned_until = now + _PIN_DURATION_SECONDS
            self._lost_at = now
        self.record_close(idle_seconds)


@lru_cache(64)
def parse_max_idle_seconds(keep_alive_header: str) -> float:
    """Returns the idle time up to which the header allows reuse. Infinite without a `timeout`."""
    match = _TIMEOUT_PARAMETER.search(keep_alive_header)
    return _subtract_margin(float(match[1])) if match else math.inf


def _subtract_margin(timeout: float) -> float:
    return max(MIN_REUSE_SECONDS, timeout / 2, timeout - _MARGIN_SECONDS)
