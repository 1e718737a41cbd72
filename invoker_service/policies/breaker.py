"""A circuit breaker: rejects calls while they keep failing, and allows one trial call at a time."""

import threading
from dataclasses import dataclass

from invoker_service.context import CallContext, CallSource, Clock
from invoker_service.policies.failure_runs import FailureRate, FailureRun
from invoker_service.policies.failure_scope import FailureScope
from mesh_core.model.outcome import Failure, Fault, Reason
from mesh_core.model.policy import DEFAULT_BREAKER_FAILURES, BreakerPolicy
from mesh_core.model.principal import Principal
from mesh_core.model.status import BreakerState
from mesh_core.runtime.backoff import compute_backoff

# Imported on the first run of failures, since pybreaker loads redis wherever that is installed.
lazy from invoker_service.policies.breaker_states import BreakerStateMachine

# How long the load balancer avoids an endpoint whose latest outcome was a failure.
_FAILURE_PENALTY_SECONDS = 1.0


@dataclass(slots=True)
class Permit:
    """An allowed attempt. While pending, or if it succeeds, it separates the adjacent runs."""

    sequence_number: int
    epoch: int
    before: FailureRun
    after: FailureRun


# The permit of a call that is outside the `FailureScope` of an open breaker.
_EXEMPT = Permit(0, -1, FailureRun(), FailureRun())


class Breaker:
    """Wraps pybreaker, which counts failures, changes state and calls `_on_state_change`.

    This class supplies the clock, the single trial call, and the order of outcomes: the order in
    which attempts were sent, since a fast failure can complete before an earlier, slow success.
    """

    def __init__(self, policy: BreakerPolicy, clock: Clock) -> None:
        self.policy = policy
        self.state: BreakerState = "closed"
        # The latest attempt's error message. Empty after a success.
        self.last_error = ""
        # When the current failures began.
        self.failing_since = 0.0
        # The failed calls of the current run, once it is too long for the usual failure rate.
        self.outage_call_count = 0
        # The caller of the latest attempt. None if `last_error` cannot contain a caller's data.
        self._last_caller: str | None = None
        self._clock = clock
        self._machine: BreakerStateMachine | None = None
        self._reject_until = self._failed_at = 0.0
        self._epoch = self._sent_count = self._latest_success = self._trip_count = 0
        self._failure_run, self._failure_rate = FailureRun(), FailureRate()
        self._scope: FailureScope | None = None
        # Inline calls come from many threads. They take no lock while they succeed.
        self._lock = threading.Lock()

    @property
    def has_recent_failure(self) -> bool:
        return bool(self.last_error) and self._clock() - self._failed_at < _FAILURE_PENALTY_SECONDS

    @property
    def _threshold(self) -> int:
        return self.policy.failures or DEFAULT_BREAKER_FAILURES

    def get_retry_after(self, context: CallContext | None = None) -> float:
        """Returns the seconds until the call of `context` is allowed, or 0 if it is allowed now."""
        if not self._reject_until or self._is_exempt(context):
            return 0
        return max(0, self._reject_until - self._clock())

    def _is_exempt(self, context: CallContext | None) -> bool:
        scope = self._scope
        return bool(context and scope and not scope.contains(context, self._threshold))

    def acquire_permit(self, context: CallContext | None = None) -> Permit | None:
        if self._machine and self.state != "closed":
            with self._lock:
                if self._is_exempt(context):
                    return _EXEMPT
                if self.get_retry_after():
                    return None
                if self._machine.breaker.current_state != "closed":
                    self._machine.breaker.half_open()
        after = FailureRun()
        # These lines make no function call, so no thread switch can occur between them.
        self._sent_count = sequence_number = self._sent_count + 1
        before, self._failure_run = self._failure_run, after
        return Permit(sequence_number, self._epoch, before, after)

    def record_success(self, permit: Permit) -> None:
        self._failure_rate.record_success()
        if permit is _EXEMPT:
            self.close()
        if permit.epoch != self._epoch:
            return
        self.last_error = ""
        if permit.sequence_number < self._latest_success:
            return
        self._latest_success = permit.sequence_number
        if self._scope:
            with self._lock:
                if permit.epoch == self._epoch:
                    self._scope, self.outage_call_count = None, 0
                    if self._machine:
                        self._machine.report_success()

    def record_failure(
        self,
        permit: Permit,
        error: str,
        caller: str | None = None,
        source: CallSource | None = None,
        *,
        is_retry: bool = False,
    ) -> None:
        """Only `caller` may see `error`, and the failure may be specific to `source`, if set."""
        with self._lock:
            self._failure_rate.record_failure()
            if permit is _EXEMPT and self._scope and not is_retry:
                self._scope.add(source)
            if permit.epoch != self._epoch:
                return
            run = permit.before.merge(FailureRun(1, int(not is_retry))).merge(permit.after)
            # A success sent after this attempt shows that the upstream has recovered.
            if permit.sequence_number > self._latest_success:
                scope = self._open_scope()
                if not (is_retry and source):
                    scope.add(source)
                self._report_run(run)
            self.last_error, self._last_caller, self._failed_at = error, caller, self._clock()

    def _open_scope(self) -> FailureScope:
        now = self._clock()
        is_idle = self.state == "closed" and now - self._failed_at > self.policy.max_cooldown
        if is_idle or not self._scope:
            self.failing_since = now
        self._scope = self._scope or FailureScope()
        return self._scope

    def _report_run(self, run: FailureRun) -> None:
        if self.state == "half-open":
            self._get_machine().report_failure(1)
            return
        if self._failure_rate.is_improbable(run):
            self.outage_call_count = max(self.outage_call_count, run.call_count, 1)
        elif self.policy.failures is None:
            return
        machine = self._get_machine()
        # This failure may have joined two runs. pybreaker's count follows the longest.
        while self.state == "closed" and machine.breaker.fail_counter < run.call_count:
            machine.report_failure(self._threshold)

    def _get_machine(self) -> BreakerStateMachine:
        self._machine = self._machine or BreakerStateMachine(self._on_state_change)
        return self._machine

    def release_permit(self, permit: Permit) -> None:
        """Releases `permit` without a health signal: cancelled, throttled or not sent."""
        with self._lock:
            if permit.epoch != self._epoch:
                return
            if self.state == "half-open":
                self._start_epoch(reject_seconds=0)
            else:
                permit.before.merge(permit.after)

    def open(self, error: str) -> None:
        """Rejects every call for `max_cooldown`, unless it already does. For a failed probe."""
        with self._lock:
            self._open_scope().add(None)
            if self.state == "closed":
                self.last_error, self._last_caller = error, None
                self._get_machine().breaker.open()
                self._start_epoch(self.policy.max_cooldown)

    def close(self) -> None:
        with self._lock:
            self.last_error, self._scope, self.outage_call_count = "", None, 0
            if self._machine:
                self._machine.breaker.close()

    def reset_backoff(self) -> None:
        """Makes the next cooldown the shortest."""
        self._trip_count = 0

    def _on_state_change(self, state: BreakerState) -> None:
        self.state, policy = state, self.policy
        if state == "open":
            max_cooldown = max(policy.cooldown, policy.max_cooldown)
            self._start_epoch(compute_backoff(self._trip_count, policy.cooldown, max_cooldown))
            self._trip_count += 1
        elif state == "half-open":
            # After `max_cooldown`, a hung trial call is replaced and its late outcome is ignored.
            self._start_epoch(policy.max_cooldown)
        else:
            self._start_epoch(reject_seconds=0)
            self._trip_count = 0

    def _start_epoch(self, reject_seconds: float) -> None:
        self._failure_run, self._epoch = FailureRun(), self._epoch + 1
        self._reject_until = self._clock() + reject_seconds if reject_seconds else 0

    def build_rejection(self, upstream: str, caller: Principal) -> Failure:
        retry_after = self.get_retry_after()
        if self.state != "open":
            # While a trial call is in flight, the breaker may close at any time.
            retry_after = min(retry_after, self.policy.cooldown)
        message = f"The circuit breaker of upstream {upstream!r} is open: this call was not sent."
        if self._last_caller in (None, caller.id):
            message += f" Last error: {self.last_error}"
        steps = (f"Try again in {retry_after:.1f} s, or see `tu status`.",)
        return Failure(Reason.CIRCUIT_OPEN, message, Fault.REFUSED, steps, retry_after)
