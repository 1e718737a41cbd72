"""Compares a replica's error rate with its peers': by effect size, and by significance."""

import math
from typing import NamedTuple

# An outlier's rate exceeds its peers' by this margin, and by this factor where a rate can.
_MIN_MARGIN = 0.15
_MIN_RATIO = 1.5
# Bounds the evidence of one success, so that a few successes are needed to show a recovery.
_MAX_OUTLIER_RATE = 0.8


class Sample(NamedTuple):
    attempt_count: float = 0
    failure_count: float = 0

    @property
    def rate(self) -> float:
        return self.failure_count / self.attempt_count if self.attempt_count else 0.0

    @property
    def smoothed_rate(self) -> float:
        """Never 0 or 1 (the rule of succession)."""
        return (self.failure_count + 1) / (self.attempt_count + 2)

    def add_attempt(self, *, failed: bool) -> Sample:
        return Sample(self.attempt_count + 1, self.failure_count + failed)


def is_far_above(own: Sample, peers: Sample) -> bool:
    rate = peers.rate
    return own.rate >= max(rate + _MIN_MARGIN, min(_MIN_RATIO * rate, (1 + rate) / 2))


def compute_significance(own: Sample, peers: Sample) -> float:
    """Returns the log-likelihood ratio of two error rates against one common rate (a G-test)."""
    pooled = Sample(
        own.attempt_count + peers.attempt_count, own.failure_count + peers.failure_count
    )
    return _compute_likelihood(own) + _compute_likelihood(peers) - _compute_likelihood(pooled)


def compute_recovery_evidence(own: Sample, peers: Sample, *, failed: bool) -> float:
    """Returns one outcome's log-likelihood ratio of the rate of `peers` against that of `own`."""
    peer_rate = peers.smoothed_rate
    own_rate = max(min(own.smoothed_rate, _MAX_OUTLIER_RATE), (1 + 2 * peer_rate) / 3)
    return math.log(peer_rate / own_rate if failed else (1 - peer_rate) / (1 - own_rate))


def _compute_likelihood(sample: Sample) -> float:
    """Returns the binomial log-likelihood of `sample` at its own rate."""
    total, failures = sample
    return sum(count * math.log(count / total) for count in (failures, total - failures) if count)
