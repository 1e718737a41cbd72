"""Estimates the rate that an upstream accepts from its rejections, and paces calls at that rate.

A cycle runs from one recovery, when a call is accepted after a rejection, to the next. The quota is
exhausted at both ends, so the calls accepted in between measure it, whatever its algorithm. The
rate then follows a cubic curve, as in TCP CUBIC: just below the estimate, level, and rising.
"""

from collections import deque
from typing import NamedTuple

from invoker_service.policies.pacing.request_history import RequestHistory
from invoker_service.state.local_rate_limit import TIMER_SLACK_SECONDS

_MAX_CYCLES = 6
_MIN_RATE = 0.05
# One pause may be an accident, so the next cycle runs at this multiple of the estimate.
_STARTUP_FACTOR = 8
_MIN_STARTUP_CALLS = 4
_MIN_RATIO, _MAX_RATIO = 0.8, 1.6
# The upstream announces the next pause too, so a long one need not be spread over all its calls.
_MAX_SPREAD_SECONDS = 5.0
_MAX_WINDOW_SECONDS = 60.0
# The curve starts this fraction below the estimate.
_RATE_MARGIN = 0.06
# A rejection after the rate has risen leaves at least this fraction of it.
_RETAINED_FRACTION = 0.7
_MIN_PLATEAU_CALLS = 12
# Exceeding the quota costs another pause, so the plateau lasts this many pauses.
_PLATEAU_PAUSES = 10
# With this many unused tokens, the demand is below the rate, and a cycle does not measure a quota.
_IDLE_TOKENS = 4
# If a window holds no more calls than this, their spacing may have caused the rejection.
_MAX_SPACING_CALLS = 2


class _Recovery(NamedTuple):
    time: float
    accepted_count: int


class LearnedRate:
    def __init__(self, history: RequestHistory) -> None:
        # In calls per second. 0 while calls are not paced.
        self.estimate = 0.0
        # Whether the latest cycle disagrees with the estimate before it.
        self.is_contradicted = False
        self._history = history
        self._recoveries: deque[_Recovery] = deque(maxlen=_MAX_CYCLES)
        self._reference_rate = self._tokens = 0.0
        self._refilled_at: float | None = None
        self._has_pauses = False
        self._burst = self._plateau_calls = 1.0
        self._paced_count = 0

    @property
    def rate(self) -> float:
        progress = self._paced_count / self._plateau_calls
        return self.estimate * (1 + _RATE_MARGIN * (progress - 1) ** 3)

    @property
    def is_below_measurement(self) -> bool:
        """Whether the rate is one that the upstream has accepted in a window before a pause."""
        return 0 < self.rate < self._reference_rate

    def get_delay(self, now: float) -> float:
        if not (rate := self.rate):
            return 0
        # Catching up on a short delay would exceed a sliding window, which costs a whole pause.
        is_busy = self._has_pauses and now - self._history.last_sent_at < 1
        capacity = (1 if is_busy else self._burst) + rate * TIMER_SLACK_SECONDS
        refill = (now - (self._refilled_at or self._history.last_sent_at)) * rate
        self._tokens = max(self._tokens, min(capacity, self._tokens + refill))
        self._refilled_at = now
        return max(0, 1 - self._tokens) / rate

    def consume_token(self, now: float) -> None:
        self.get_delay(now)
        # A small burst allowance caps `_tokens`, so the idle time is counted too.
        unused_tokens = max(self._tokens, (now - self._history.last_sent_at) * self.rate)
        if unused_tokens > _IDLE_TOKENS + self.rate * TIMER_SLACK_SECONDS:
            self._recoveries.clear()
        self._tokens = max(0, self._tokens - 1)
        self._paced_count += 1

    def discard_tokens(self) -> None:
        self._tokens, self._refilled_at = 0, None

    def discard_cycles(self) -> None:
        self._recoveries.clear()

    def record_recovery(self, rejected_at: float, recovered_at: float, pause: float) -> None:
        """`pause` is the longest pause in seconds that the upstream asked for in between, or 0."""
        window = max(1, pause or recovered_at - rejected_at)
        count = max(1, self._history.count_accepted(rejected_at - window, recovered_at))
        total_count = self._history.count_accepted(rejected_at - _MAX_WINDOW_SECONDS, recovered_at)
        if not self.estimate:
            self._burst = max(1, total_count)
        if pause:
            # A pause is rounded up, so the cycle would underestimate the rate.
            estimate = self._compare_windows(count / min(window, _MAX_SPREAD_SECONDS))
            if count <= _MAX_SPACING_CALLS:
                estimate = max(estimate, self.rate / 2)
        else:
            estimate = self._measure_cycles(rejected_at, recovered_at, count / window)
            self.is_contradicted = self.rate < self.estimate
        plateau_calls = max(_MIN_PLATEAU_CALLS, count, _PLATEAU_PAUSES * pause * estimate)
        self._plateau_calls = min(plateau_calls, 2 * max(1, total_count))
        if pause and not self.estimate:
            estimate = _STARTUP_FACTOR * max(1, estimate)
            self._plateau_calls = max(count, _MIN_STARTUP_CALLS)
        self._recoveries.append(_Recovery(recovered_at, self._history.accepted_count))
        self.estimate, self._paced_count = max(_MIN_RATE, estimate), 0
        self._has_pauses = pause > 0
        self.discard_tokens()

    def _compare_windows(self, rate: float) -> float:
        """A quota accepts the same `rate` in the window before each rejection."""
        reference = self._reference_rate or rate
        self.is_contradicted = not _MIN_RATIO * reference <= rate <= _MAX_RATIO * reference
        self._reference_rate = rate if self.is_contradicted else max(rate, reference)
        # Calls that left too fast may have been rejected before the quota was used up.
        return max(rate, reference / 2)

    def _measure_cycles(self, rejected_at: float, recovered_at: float, recent_rate: float) -> float:
        if not self._recoveries:
            return max(recent_rate, 1 / max(1e-3, recovered_at - rejected_at))
        first = self._recoveries[0]
        accepted_count = self._history.accepted_count - first.accepted_count
        estimate = accepted_count / max(1e-3, recovered_at - first.time)
        # An upstream with no burst allowance did not save what the slower calls left unused.
        retained_rate = _RETAINED_FRACTION * self.rate
        if (
            retained_rate > max(estimate, self.estimate)
            and recovered_at - rejected_at < 3 / self.estimate
        ):
            self._recoveries.clear()
            return retained_rate
        return max(estimate, self.estimate / 2)
