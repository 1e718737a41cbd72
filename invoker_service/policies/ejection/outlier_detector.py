"""Decides which replicas fail far more often than their peers, and when they have recovered.

A failure starts an episode, in which the replica is compared with its peers over the same period.
So errors that any replica would return cancel out, and earlier successes do not delay an ejection.
The episode ends once the replica's rate is no longer far above its peers'. If the difference
becomes significant first, the replica is ejected, and gets only trial calls until a sequential
probability ratio test finds that it fails like its peers.
"""

import math
from collections import defaultdict
from collections.abc import Collection
from dataclasses import dataclass

from invoker_service.context import Clock
from invoker_service.policies.ejection.error_rates import (
    Sample,
    compute_recovery_evidence,
    compute_significance,
    is_far_above,
)

# Thresholds of log-likelihood ratios.
_EJECTION_THRESHOLD = 9.0
_REINSTATEMENT_THRESHOLD = 4.5
_MIN_FAILURES = 4
# A peer with this many consecutive failures is no reference, so that a broken majority is ejected.
_MAX_PEER_FAILURE_RUN = 7
# The peers' rate is measured anew for an ejected replica after this many of their attempts.
_PEER_WINDOW_ATTEMPTS = 32
_MAX_EPISODE_ATTEMPTS = 128
# Bounds the share of trials, over all ejected replicas.
_CALLS_PER_TRIAL = 40
# With concurrent calls, this reinstates a replica in two round trips.
_TRIALS_PER_SUCCESS = 3
# At a high call rate, trials are further apart: by this time or this many times the calls.
_TRIAL_INTERVAL_SECONDS = 2.0
_MAX_TRIAL_SPACING = 5
# A failed trial fails a call that is not repeatable, so such calls leave trials to the others.
_UNREPEATABLE_SPACING = 2.5
# At a low call rate, a trial is due whenever the ejection's duration has doubled, from this value.
_MIN_IDLE_SECONDS = 10.0


@dataclass(slots=True)
class _Episode:
    # When the first failed attempt was sent.
    started_at: float
    # The peers' totals at the start of the comparison, by address.
    baseline: dict[str, Sample]
    sample: Sample


@dataclass(slots=True)
class _Ejection:
    episode: _Episode
    ejected_at: float
    # The peers' latest complete window.
    peers: Sample
    # The time of the latest trial, and the detector's `call_count` then.
    trial_at: float
    trial_call_count: int
    evidence: float = 0.0
    # Positive while trials suggest a recovery, so that they follow each other without a delay.
    due_trial_count: int = 0


@dataclass(slots=True)
class ReplicaRecord:
    attempt_count: int = 0
    failure_count: int = 0
    consecutive_failures: int = 0
    # When the latest successful attempt was sent, and the latest failed one.
    succeeded_at: float = -math.inf
    failed_at: float = -math.inf
    reinstated_at: float = -math.inf
    episode: _Episode | None = None


class OutlierDetector:
    """Holds the outcomes of one tool, or of all tools of an upstream, by replica address."""

    def __init__(self, clock: Clock) -> None:
        self._clock = clock
        self.records: defaultdict[str, ReplicaRecord] = defaultdict(ReplicaRecord)
        self.ejections: dict[str, _Ejection] = {}
        self.call_count = 0

    def retain_replicas(self, addresses: Collection[str]) -> None:
        for address in self.records.keys() - addresses:
            del self.records[address]
            self.ejections.pop(address, None)
            for record in self.records.values():
                if record.episode:
                    record.episode.baseline.pop(address, None)
        if len(self.ejections) == len(addresses):
            for address in addresses:
                self._reinstate(address)

    def record_outcome(self, address: str, sent_at: float, *, failed: bool) -> None:
        record = self.records[address]
        record.attempt_count += 1
        if failed:
            record.failure_count += 1
            record.consecutive_failures += 1
            record.failed_at = sent_at
            record.episode = record.episode or _Episode(sent_at, self._get_totals(), Sample())
        else:
            record.consecutive_failures, record.succeeded_at = 0, sent_at
        if not (episode := record.episode):
            return
        if (ejection := self.ejections.get(address)) and sent_at > ejection.ejected_at:
            self._record_trial(address, ejection, failed)
            return
        episode.sample = own = episode.sample.add_attempt(failed=failed)
        # Attempts that were in flight at an ejection count too: their successes may refute it.
        peers = ejection.peers if ejection else self._sum_peers(address, episode)
        if not is_far_above(own, peers):
            self._reinstate(address)
        elif ejection or own.failure_count < _MIN_FAILURES:
            return
        elif compute_significance(own, peers) >= _EJECTION_THRESHOLD:
            now = self._clock()
            self.ejections[address] = _Ejection(episode, now, peers, now, self.call_count)

    def try_start_trial(self, address: str, recovered_at: float, *, repeatable: bool) -> bool:
        """`recovered_at` is the time of the latest sign of recovery from another source."""
        ejection, now = self.ejections[address], self._clock()
        seconds = now - ejection.trial_at
        calls_per_trial = _CALLS_PER_TRIAL * len(self.ejections)
        spacing = (self.call_count - ejection.trial_call_count) / calls_per_trial
        factor = 1 if repeatable else _UNREPEATABLE_SPACING
        # A short fault must not cause a much longer ejection.
        interval = min(_TRIAL_INTERVAL_SECONDS, ejection.trial_at - ejection.ejected_at)
        is_consecutive = ejection.due_trial_count > 0
        is_due = (
            is_consecutive
            or recovered_at > ejection.trial_at
            or (spacing >= 1 and seconds >= factor * interval)
            or spacing >= factor * _MAX_TRIAL_SPACING
            or seconds >= max(_MIN_IDLE_SECONDS, ejection.trial_at - ejection.ejected_at)
        )
        if is_due:
            # Consecutive trials are charged in full, so that they postpone the next one.
            charged_count = ejection.trial_call_count + calls_per_trial * is_consecutive
            ejection.trial_call_count = max(self.call_count, charged_count)
            ejection.trial_at = now
            ejection.due_trial_count -= is_consecutive
        return is_due

    def _record_trial(self, address: str, ejection: _Ejection, failed: bool) -> None:
        episode = ejection.episode
        if (peers := self._sum_peers(address, episode)).attempt_count >= _PEER_WINDOW_ATTEMPTS:
            ejection.peers, episode.baseline = peers, self._get_totals()
        evidence = compute_recovery_evidence(episode.sample, ejection.peers, failed=failed)
        ejection.evidence = max(0, ejection.evidence + evidence)
        ejection.due_trial_count = (1 if failed else _TRIALS_PER_SUCCESS) * (ejection.evidence > 0)
        episode.sample = own = episode.sample.add_attempt(failed=failed)
        if own.attempt_count >= _MAX_EPISODE_ATTEMPTS:
            episode.sample = Sample(own.attempt_count / 2, own.failure_count / 2)
        if ejection.evidence >= _REINSTATEMENT_THRESHOLD or not is_far_above(own, ejection.peers):
            self._reinstate(address)

    def _reinstate(self, address: str) -> None:
        record = self.records[address]
        record.episode = None
        if self.ejections.pop(address, None):
            record.reinstated_at = self._clock()

    def _get_totals(self) -> dict[str, Sample]:
        return {a: Sample(r.attempt_count, r.failure_count) for a, r in self.records.items()}

    def _sum_peers(self, address: str, episode: _Episode) -> Sample:
        """Omits ejected peers, so the last replica has no reference and is never ejected."""
        peers = [
            (a, r) for a, r in self.records.items() if a != address and a not in self.ejections
        ]
        working = [(a, r) for a, r in peers if r.consecutive_failures < _MAX_PEER_FAILURE_RUN]
        attempt_count = failure_count = 0.0
        for peer, record in working or peers:
            earlier_attempts, earlier_failures = episode.baseline.get(peer, (0, 0))
            attempt_count += record.attempt_count - earlier_attempts
            failure_count += record.failure_count - earlier_failures
        return Sample(attempt_count, failure_count)
