"""Measures runs of consecutive failures, and tells an outage from an unreliable upstream."""

import math
from dataclasses import dataclass

# A run that the usual failure rate produces with a lower probability indicates an outage.
_OUTAGE_PROBABILITY = 1e-4
_MIN_OUTAGE_ATTEMPTS = 3
_MAX_USUAL_RATE = 0.95
# The weight in attempts of the initial rate of 0, and of the moving average.
_PRIOR_ATTEMPTS = 4
_WINDOW_ATTEMPTS = 64


@dataclass(slots=True)
class FailureRun:
    """Consecutive failures in send order. A merged run points to the earlier one (union-find)."""

    attempt_count: int = 0
    call_count: int = 0
    parent: FailureRun | None = None

    def find_root(self) -> FailureRun:
        root = self
        while root.parent:
            root = root.parent
        if root is not self:
            self.parent = root
        return root

    def merge(self, later: FailureRun) -> FailureRun:
        """Appends `later` to this run, and returns the result."""
        root, later = self.find_root(), later.find_root()
        root.attempt_count += later.attempt_count
        root.call_count += later.call_count
        later.parent = root
        return root


class FailureRate:
    """A moving average of the fraction of attempts that fail."""

    def __init__(self) -> None:
        self._weight = _PRIOR_ATTEMPTS
        # `_usual_rate` is `_rate` as of the last success, so it excludes the current run.
        self._rate = self._usual_rate = 0.0

    def record_success(self) -> None:
        if self._weight < _WINDOW_ATTEMPTS:
            self._weight += 1
        self._usual_rate = self._rate = self._rate - self._rate / self._weight

    def record_failure(self) -> None:
        if self._weight < _WINDOW_ATTEMPTS:
            self._weight += 1
        self._rate += (1 - self._rate) / self._weight

    def is_improbable(self, run: FailureRun) -> bool:
        probability = math.pow(min(self._usual_rate, _MAX_USUAL_RATE), run.attempt_count)
        return run.attempt_count >= _MIN_OUTAGE_ATTEMPTS and probability < _OUTAGE_PROBABILITY
