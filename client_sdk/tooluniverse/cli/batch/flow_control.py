"""Decides how many rows are in flight, and when a batch stops because its tool is down."""

from dataclasses import dataclass

from mesh_core.model.outcome import Failure, Outcome, Reason, Report

_TARGET_QUEUE_SECONDS = 0.1
_BACKPRESSURE_REASONS = frozenset({Reason.RATE_LIMITED, Reason.OVERLOADED})
# Failures that depend on the row, and so do not suggest that other rows will fail.
_ROW_REASONS = frozenset({Reason.INVALID_ARGUMENTS, Reason.TOO_LARGE, Reason.TOOL_ERROR})
_MIN_OUTAGE_SECONDS = 90.0
_MIN_OUTAGE_FAILURES = 20
_OUTAGE_FAILURES_PER_WORKER = 5


def compute_window_change(outcome: Outcome, elapsed_seconds: float) -> int:
    """Returns 1 or -1, so that the invoker queues only as many rows as keep the upstream busy.

    A queued row uses up its timeout. In a mesh, it also has an unknown outcome after a crash.
    """
    if isinstance(outcome, Failure) and outcome.reason in _BACKPRESSURE_REASONS:
        return -1
    report = outcome.report or Report()
    target_seconds = max(_TARGET_QUEUE_SECONDS, elapsed_seconds - report.waited)
    return -1 if report.queue_wait + report.rate_limit_wait > target_seconds else 1


@dataclass(slots=True)
class OutageDetector:
    max_workers: int
    last_response_at: float
    failure_count: int = 0

    def record_outcome(self, outcome: Outcome, now: float) -> bool:
        """Returns whether so many consecutive rows have failed that the others would fail too."""
        if not isinstance(outcome, Failure) or outcome.reason in _ROW_REASONS:
            self.last_response_at, self.failure_count = now, 0
            return False
        self.failure_count += 1
        min_count = max(_MIN_OUTAGE_FAILURES, _OUTAGE_FAILURES_PER_WORKER * self.max_workers)
        is_long = now - self.last_response_at >= _MIN_OUTAGE_SECONDS
        # The invoker rejects a batch's call unsent only when it has stopped waiting for the tool.
        return self.failure_count >= min_count and (is_long or was_not_sent(outcome))


def was_not_sent(outcome: Outcome) -> bool:
    """Whether `outcome` is a failure, and no attempt of its call can have run the tool."""
    if not isinstance(outcome, Failure) or outcome.reason is Reason.OUTCOME_UNKNOWN:
        return False
    return outcome.never_ran and not (outcome.report or Report()).possible_executions
