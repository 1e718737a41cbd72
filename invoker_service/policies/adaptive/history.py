"""Stores an endpoint's latest measurements, and compares their latencies."""

import math
from collections import deque
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from invoker_service.policies.adaptive.measurement import LatencySum, Measurement

# Concurrencies within this ratio count as equal.
LEVEL_RATIO = 1.12
_HISTORY_SIZE = 24
# Counts as one more sample, so that a few similar latencies do not imply an absence of noise.
_PRIOR_VARIANCE = 0.1
_MIN_Z_SCORE = 3.0
_DRIFT_WINDOW_SIZE, _MIN_DRIFT_SAMPLES = 12, 3
# The standard deviation of a normal distribution, divided by its median absolute deviation.
_SIGMA_PER_MEDIAN = 1.5


class Slowdown(NamedTuple):
    """The logarithm of a ratio of latencies, and its standard error."""

    value: float
    error: float

    def exceeds(self, minimum: float, z_score: float = _MIN_Z_SCORE) -> bool:
        return self.value > max(minimum, z_score * self.error)


class LatencyHistory:
    def __init__(self) -> None:
        self.measurements: deque[Measurement] = deque(maxlen=_HISTORY_SIZE)
        # The standard deviation of the changes in log latency that affect all attempts at once.
        self.drift = 0.0
        # These outlive `measurements`, which drift causes to be cleared.
        self._drift_samples: deque[float] = deque(maxlen=_DRIFT_WINDOW_SIZE)
        self._previous: Measurement | None = None

    def update_drift(self, measurement: Measurement) -> None:
        """Records a change since the last measurement that neither load nor sampling explains."""
        previous, self._previous = self._previous, measurement
        if previous is None:
            return
        lower, higher = sorted((previous, measurement), key=lambda each: each.concurrency)
        value, error = self._compare_latencies([lower], [higher])
        if value < 0 or higher.concurrency < LEVEL_RATIO * lower.concurrency:
            self._drift_samples.append(math.sqrt(max(0, value**2 - error**2)))
        if len(self._drift_samples) >= _MIN_DRIFT_SAMPLES:
            # The median ignores an isolated change, such as one in capacity.
            self.drift = (
                _SIGMA_PER_MEDIAN * sorted(self._drift_samples)[len(self._drift_samples) // 2]
            )

    def find_similar(self, measurement: Measurement) -> list[Measurement]:
        """Returns the other measurements at the concurrency of `measurement`."""
        low, high = measurement.concurrency / LEVEL_RATIO, measurement.concurrency * LEVEL_RATIO
        return [m for m in self.measurements if low < m.concurrency < high and m is not measurement]

    def list_lower_levels(self, measurement: Measurement) -> list[list[Measurement]]:
        """Groups the measurements at a lower concurrency than `measurement`, highest first."""
        groups: list[list[Measurement]] = []
        max_concurrency = measurement.concurrency / LEVEL_RATIO
        for each in sorted(self.measurements, key=lambda m: m.concurrency, reverse=True):
            if each.concurrency <= max_concurrency:
                groups.append([each])
                max_concurrency = each.concurrency / LEVEL_RATIO**2
            elif groups:
                groups[-1].append(each)
        return groups

    def estimate_noise(self, others: Iterable[Measurement] = ()) -> float:
        """Returns the standard deviation of log latency, in the history and in `others`."""
        measurements = {*self.measurements, *others}
        deviations = _PRIOR_VARIANCE + sum(each.squared_deviations for each in measurements)
        degrees_of_freedom = 1 + sum(each.degrees_of_freedom for each in measurements)
        # The factor approximates Student's t, since a few samples often understate the noise.
        return math.sqrt(deviations / degrees_of_freedom) * (1 + 2 / degrees_of_freedom)

    def compute_slowdown(
        self, before: Sequence[Measurement], after: Sequence[Measurement]
    ) -> Slowdown:
        value, error = self._compare_latencies(before, after)
        return Slowdown(value, math.hypot(error, self.drift))

    def _compare_latencies(
        self, before: Sequence[Measurement], after: Sequence[Measurement]
    ) -> Slowdown:
        first, second = _merge_sums(before), _merge_sums(after)
        total_weight = total_difference = 0.0
        for tool in first.keys() & second.keys():
            a, b = first[tool], second[tool]
            weight = a.size * b.size / (a.size + b.size)
            total_weight += weight
            total_difference += weight * (b.total / b.size - a.total / a.size)
        if not total_weight:
            return Slowdown(0, math.inf)
        error = self.estimate_noise([*before, *after]) / math.sqrt(total_weight)
        return Slowdown(total_difference / total_weight, error)


def _merge_sums(measurements: Sequence[Measurement]) -> dict[str, LatencySum]:
    merged: dict[str, LatencySum] = {}
    for measurement in measurements:
        for tool, new in measurement.sums_by_tool.items():
            size, total = merged.get(tool, (0, 0.0))
            merged[tool] = LatencySum(size + new.size, total + new.total)
    return merged
