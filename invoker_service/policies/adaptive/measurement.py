"""Measures latency at one concurrency.

Latencies are logarithms, which bounds the effect of heavy tails, and are kept tool by tool, so that
a change in the mix of tools does not look like a change in load.
"""

import math
from collections import defaultdict
from typing import NamedTuple

from invoker_service.policies.adaptive.samples import Sample

# Added to each latency, since differences below it come from the invoker's own event loop.
LATENCY_FLOOR_SECONDS = 0.01
# A pending attempt is informative once its age is this fraction of the median latency.
_MIN_AGE_FRACTION = 0.9


class LatencySum(NamedTuple):
    size: int
    total: float


class Measurement:
    """`size` consecutive attempts, other than those that fail, which say nothing about latency."""

    def __init__(self, size: int) -> None:
        self.size = size
        self.samples: dict[Sample, None] = {}
        # Whether calls were queued meanwhile.
        self.is_saturated = False
        # The remaining attributes are computed by `summarize_samples`.
        self.concurrency = 1.0
        self.sums_by_tool: dict[str, LatencySum] = {}
        # Of the attempts that have ended, around the mean of each one's tool.
        self.squared_deviations, self.degrees_of_freedom = 0.0, 0
        self._pending_ages: dict[Sample, float] = {}

    def summarize_samples(self) -> None:
        """A pending attempt counts with its age, unless it is too recent to say anything."""
        self._pending_ages = {s: s.seconds for s in self.samples if s.state == "pending"}
        if samples := self._list_informative_samples():
            # A server that queues depends on the load at the start, and others on the mean load.
            total = sum(math.log(sample.position * sample.concurrency) for sample in samples)
            self.concurrency = math.exp(total / len(samples) / 2)
            self._add_up_latencies({sample: sample.seconds for sample in samples})

    def revise_pending_samples(self) -> None:
        """Includes the time since `summarize_samples` of the attempts that were pending then."""
        if not self._pending_ages:
            return
        durations = {sample: sample.seconds for sample in self._list_informative_samples()}
        for sample, age in self._pending_ages.items():
            if sample in durations:
                # The limit may have risen meanwhile, which must not count against this level.
                discount = min(1, max(self.concurrency, sample.position) / sample.concurrency)
                durations[sample] = max(age, discount * sample.seconds)
        self._add_up_latencies(durations)
        if all(sample.state != "pending" for sample in self._pending_ages):
            self._pending_ages = {}

    def _list_informative_samples(self) -> list[Sample]:
        samples = [s for s in self.samples if s.state in ("succeeded", "abandoned", "pending")]
        durations = [s.seconds for s in samples if s.state != "pending"]
        durations = sorted(durations or (s.seconds for s in samples))
        min_age = _MIN_AGE_FRACTION * durations[len(durations) // 2] if durations else 0
        return [s for s in samples if s.state != "pending" or s.seconds >= min_age]

    def _add_up_latencies(self, durations: dict[Sample, float]) -> None:
        # Deadlines cap latencies, so abandoned attempts count as time spent on the others.
        abandoned_count = sum(sample.state == "abandoned" for sample in durations)
        waste_factor = (len(durations) + 1) / (len(durations) + 1 - abandoned_count)
        values, ended_values = (
            defaultdict[str, list[float]](list),
            defaultdict[str, list[float]](list),
        )
        for sample, seconds in durations.items():
            value = math.log(waste_factor * seconds + LATENCY_FLOOR_SECONDS)
            values[sample.tool].append(value)
            if sample.state != "pending":
                ended_values[sample.tool].append(value)
        self.sums_by_tool = {tool: LatencySum(len(v), sum(v)) for tool, v in values.items()}
        groups = ended_values.values()
        self.squared_deviations = sum(math.sumprod(v, v) - sum(v) ** 2 / len(v) for v in groups)
        self.degrees_of_freedom = sum(len(v) - 1 for v in groups)
