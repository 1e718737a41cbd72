"""Finds the concurrency above which an endpoint rejects requests.

An overloaded server rejects a request because of how many others it is serving, and an unreliable
one regardless of that. So only failures that depend on `Sample.position` indicate a capacity.
"""

import math
from collections import Counter, deque
from collections.abc import Sequence
from itertools import takewhile

from invoker_service.policies.adaptive.samples import Sample

_WINDOW_SIZE = 96
# The log likelihood ratio by which a capacity must explain the samples better than random failures.
_MIN_LOG_RATIO, _MIN_QUOTA_LOG_RATIO = 6.0, 18.0
_MIN_EXCESS_FAILURE_RATE = 0.8
_MIN_EXCESS_FAILURES = 2


class RejectionWindow:
    """The latest samples, in send order."""

    def __init__(self) -> None:
        self.samples: deque[Sample] = deque(maxlen=_WINDOW_SIZE)
        # The highest position that has succeeded since the last estimate.
        self.max_served = 0

    def estimate_capacity(self, rejected: Sample) -> int | None:
        # Later attempts may yet be rejected. Earlier ones that are pending have been accepted.
        samples = [*takewhile(lambda sample: sample is not rejected, self.samples), rejected]
        # Under a quota, the position of a rejection is incidental, so it takes more evidence.
        is_contradiction = rejected.is_throttled and rejected.position <= self.max_served
        min_log_ratio = _MIN_QUOTA_LOG_RATIO if is_contradiction else _MIN_LOG_RATIO
        if (capacity := _find_split(samples, min_log_ratio)) is None:
            return None
        # An outage or an exhausted quota starts the same way, but then accepts no request at all.
        is_ambiguous = rejected.is_throttled or capacity < self.max_served
        if is_ambiguous and not _has_accepted_since_rejections(samples, capacity):
            return None
        self.max_served = capacity
        return capacity


def _find_split(samples: Sequence[Sample], min_log_ratio: float) -> int | None:
    """Returns the position above which nearly all `samples` were rejected, if there is one."""
    counts = Counter(sample.position for sample in samples)
    failure_counts = Counter(sample.position for sample in samples if sample.state == "rejected")
    total_count, total_failures = len(samples), failure_counts.total()
    best_likelihood = _get_log_likelihood(total_failures, total_count) + min_log_ratio
    capacity, count, failures = None, 0, 0
    for position in sorted(counts):
        count, failures = count + counts[position], failures + failure_counts[position]
        excess_count, excess_failures = total_count - count, total_failures - failures
        if excess_failures < max(_MIN_EXCESS_FAILURES, _MIN_EXCESS_FAILURE_RATE * excess_count):
            continue
        likelihood = _get_log_likelihood(failures, count)
        likelihood += _get_log_likelihood(excess_failures, excess_count)
        if likelihood > best_likelihood and failures / count < excess_failures / excess_count:
            capacity, best_likelihood = position, likelihood
    return capacity


def _get_log_likelihood(failures: int, count: int) -> float:
    """Returns the likelihood of `failures` in `count` attempts, at their own failure rate."""
    return sum(part * math.log(part / count) for part in (failures, count - failures) if part)


def _has_accepted_since_rejections(samples: Sequence[Sample], capacity: int) -> bool:
    rejection_count = 0
    for sample in samples:
        if sample.state == "rejected":
            rejection_count += sample.position > capacity
        elif rejection_count >= _MIN_EXCESS_FAILURES:
            return True
    return False
