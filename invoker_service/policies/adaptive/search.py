"""Searches for the highest concurrency that an endpoint converts into throughput.

Below an endpoint's capacity, latency does not depend on concurrency; above it, latency grows at
least in proportion. A slow response alone proves nothing, since arguments and the endpoint's own
dependencies also vary. So every change of the limit is a trial, which is undone unless latency
responds as it predicts.
"""

import math
from dataclasses import dataclass, field

from invoker_service.policies.adaptive.history import LEVEL_RATIO, LatencyHistory, Slowdown
from invoker_service.policies.adaptive.measurement import Measurement

INITIAL_LIMIT = 4
# A concurrency is an overload if latency grows by more than this power of the concurrency's growth.
_MAX_ELASTICITY = 0.5
# Above this elasticity, the lower of two concurrencies is probably an overload too.
_STEEP_ELASTICITY = 0.8
# The factor by which a trial changes the limit. It shrinks with each trial that is undone.
_MIN_STEP, _MEDIUM_STEP, _MAX_STEP = 1.2, 1.4, 2.0
# The measurements between trials. They double with each trial that is undone.
_MIN_INTERVAL, _MAX_INTERVAL = 2, 24
# A trial against a server that rejects the excess costs a few retries, or else a few calls.
_MAX_RETRIABLE_INTERVAL, _UNRETRIABLE_INTERVAL = 6, 48
# A rise in log latency, at an unchanged concurrency, that may mean a loss of capacity.
_MIN_LATENCY_SHIFT = 0.4
# A trial whose result is inconclusive goes on, up to these bounds.
_MAX_TRIAL_SAMPLES, _MAX_TRIAL_MEASUREMENTS = 48, 6
_MAX_DECREASE_FACTOR = 5
# The fraction of the usual threshold that confirms a decrease which had evidence of overload.
_CONFIRMATION_FRACTION = 0.6
# The growth in log concurrency below which thrashing cannot be told from queueing.
_MIN_THRASHING_GROWTH = 0.5
# Below this fraction of the limit, something else is the bottleneck, such as a rate limit.
_MIN_UTILIZATION = 0.6
# An increase must add this much to the step per unit of noise, or its effect cannot be measured.
_STEP_PER_NOISE = 0.7
# A higher limit is abandoned only for a slowdown that exceeds this many times the drift.
_DRIFT_MARGIN = 2
# Lower than for an overload, since `is_late` only delays an increase.
_LATE_Z_SCORE = 2


@dataclass(slots=True)
class _Trial:
    previous_limit: int
    # Measurements under `previous_limit`, latest first.
    reference: list[Measurement]
    # A decrease with no evidence of overload, which must prove that it helps.
    is_speculative: bool
    measurements: list[Measurement] = field(default_factory=list)

    @property
    def is_exhausted(self) -> bool:
        if len(self.measurements) >= _MAX_TRIAL_MEASUREMENTS:
            return True
        return sum(len(each.samples) for each in self.measurements) >= _MAX_TRIAL_SAMPLES


class LimitSearch:
    def __init__(self, maximum: int) -> None:
        self.limit, self.maximum = INITIAL_LIMIT, maximum
        self.has_overloaded = False
        # Whether the endpoint has rejected requests just above the current limit.
        self.rejects_excess = False
        self.history = LatencyHistory()
        self._trial: _Trial | None = None
        self._increase_step = self._decrease_step = _MAX_STEP
        self._interval = _MIN_INTERVAL
        # The measurements that remain before the next trial, and before one for a latency shift.
        self._trial_countdown = self._shift_countdown = 0
        self._is_decrease_next = False
        # A server that has rejected requests will do so again, so an increase needs no proof.
        self._has_rejected = False

    @property
    def is_increasing(self) -> bool:
        return self._trial is not None and self.limit > self._trial.previous_limit

    @property
    def is_slow_start(self) -> bool:
        return not self.has_overloaded and (self._trial is None or self.is_increasing)

    def increase_to(self, limit: int) -> None:
        self._start_trial(limit, next(reversed(self.history.measurements), None))

    def restart_at(self, limit: int) -> None:
        """For when the history no longer applies."""
        self._is_decrease_next = INITIAL_LIMIT < limit < self.limit
        self.limit, self._trial, self._trial_countdown = limit, None, 0
        self._increase_step = self._decrease_step = _MAX_STEP
        self._interval = _MIN_INTERVAL
        self.history.measurements.clear()

    def confirm_overload(self) -> None:
        """For when `restart_at` has stopped attempts from expiring. The limit may still be high."""
        self.has_overloaded = self._is_decrease_next = True

    def apply_capacity(self, capacity: int, *, is_retriable: bool) -> None:
        """For a capacity that rejections have revealed."""
        self.has_overloaded = self.rejects_excess = self._has_rejected = True
        self._end_trial_at(capacity)
        self._increase_step = _MIN_STEP
        max_interval = min(self._interval, _MAX_RETRIABLE_INTERVAL)
        self._interval = max_interval if is_retriable else _UNRETRIABLE_INTERVAL

    def detect_overload(self, measurement: Measurement) -> bool:
        """Decreases the limit if `measurement`, which may be unfinished, shows an overload."""
        estimates, current = [], [measurement, *self.history.find_similar(measurement)]
        for group in self.history.list_lower_levels(measurement):
            slowdown = self.history.compute_slowdown(group, current)
            if slowdown.exceeds(_MAX_ELASTICITY * _compute_growth(group[0], measurement)):
                estimate = _estimate_capacity(measurement.concurrency, slowdown)
                estimates.append(round(max(group[0].concurrency, estimate)))
        if not estimates:
            return False
        limit = min(*estimates, self.limit - 1)
        if self._trial and self.is_increasing:
            self._back_off()
            # After a timer's increases, the previous limit was never measured.
            min_concurrency = max(self.limit / 4, self._trial.previous_limit / 2)
            if self._trial.reference and self._trial.reference[0].concurrency > min_concurrency:
                limit = self._trial.previous_limit
        self._start_trial(limit, measurement)
        return True

    def is_late(self, measurement: Measurement) -> bool:
        """Whether the current trial looks slower than its reference, though not conclusively."""
        if self._trial is None:
            return False
        finished = [each for each in self._trial.measurements if each is not measurement]
        is_silent = all(sample.state == "pending" for sample in measurement.samples)
        minimum = 0 if is_silent else _MAX_ELASTICITY * math.log(_MAX_STEP)
        # The ages of recent attempts understate their latency, and would mask `finished`.
        for group in [measurement, *finished], finished:
            slowdown = self.history.compute_slowdown(self._trial.reference, group)
            if slowdown.exceeds(minimum, _LATE_Z_SCORE):
                return True
        return False

    def record_measurement(self, measurement: Measurement) -> None:
        self.history.update_drift(measurement)
        if trial := self._trial:
            trial.measurements.append(measurement)
        if trial and not self.is_increasing:
            self._evaluate_decrease(trial, measurement)
        elif trial:
            if not self.detect_overload(measurement):
                self._evaluate_increase(trial, measurement)
        elif not (self._detect_latency_shift(measurement) or self.detect_overload(measurement)):
            self._schedule_trial(measurement)
        self.history.measurements.append(measurement)

    def _evaluate_increase(self, trial: _Trial, measurement: Measurement) -> None:
        # Slow start does not wait for proof: `detect_overload` compares with all earlier levels.
        if self.is_late(measurement) and not trial.is_exhausted and not self.has_overloaded:
            return
        if self.has_overloaded and trial.reference and not self._has_rejected:
            threshold = _MAX_ELASTICITY * _compute_growth(trial.reference[0], measurement)
            slowdown = self.history.compute_slowdown(trial.reference, trial.measurements)
            threshold += _DRIFT_MARGIN * self.history.drift
            if abs(slowdown.value - threshold) < slowdown.error and not trial.is_exhausted:
                return
            if slowdown.value > threshold:
                self._end_trial_at(trial.previous_limit)
                return
        self._trial, self._increase_step = None, min(_MAX_STEP, self._increase_step**1.5)
        self._interval = max(_MIN_INTERVAL, self._interval // 2)
        self._is_decrease_next, self._trial_countdown = False, 0
        self._schedule_trial(measurement)

    def _evaluate_decrease(self, trial: _Trial, measurement: Measurement) -> None:
        growth = _compute_growth(measurement, trial.reference[0])
        slowdown = self.history.compute_slowdown(trial.measurements, trial.reference)
        threshold = _MAX_ELASTICITY * growth + _DRIFT_MARGIN * self.history.drift
        # `detect_overload` may have cut the reference short, which understates its latency.
        is_confirmed = (
            not trial.is_speculative and slowdown.value > _CONFIRMATION_FRACTION * threshold
        )
        if is_confirmed or slowdown.exceeds(threshold):
            self.has_overloaded, self._trial = True, None
            self._is_decrease_next = slowdown.value - slowdown.error > _STEEP_ELASTICITY * growth
            is_thrashing = (
                growth > _MIN_THRASHING_GROWTH and slowdown.value - slowdown.error > growth
            )
            self._decrease_step = _MAX_STEP if is_thrashing else _MEDIUM_STEP
            self._increase_step = min(self._increase_step, _MEDIUM_STEP)
            if trial.is_speculative:
                # The trials that were undone above the previous limit say nothing about this one.
                self._interval = _MIN_INTERVAL
            if not self.detect_overload(measurement):
                self._schedule_trial(measurement)
        elif trial.is_exhausted or slowdown.value < threshold:
            if trial.is_speculative:
                self._end_trial_at(trial.previous_limit)
                self._decrease_step = _MEDIUM_STEP
            else:
                # The measurements that suggested an overload date from before a change in latency.
                self.restart_at(trial.previous_limit)
                self.history.measurements.extend(trial.reference)
            if self.limit == self.maximum:
                self._trial_countdown = _MAX_INTERVAL

    def _detect_latency_shift(self, measurement: Measurement) -> bool:
        self._shift_countdown -= 1
        similar = self.history.find_similar(measurement)
        slowdown = self.history.compute_slowdown(similar, [measurement])
        if self._shift_countdown > 0 or not slowdown.exceeds(_MIN_LATENCY_SHIFT):
            return False
        self._shift_countdown, self._trial_countdown = 2 * self._interval, 0
        self.history.measurements.clear()
        estimate = _estimate_capacity(measurement.concurrency, slowdown)
        limit = min(self.limit, round(min(estimate, measurement.concurrency / _MAX_STEP)))
        self._start_trial(limit, measurement, is_speculative=True)
        return True

    def _schedule_trial(self, measurement: Measurement) -> None:
        self._trial_countdown -= 1
        if self._trial_countdown > 0 or not measurement.is_saturated:
            return
        is_at_maximum = self.limit == self.maximum
        if (is_at_maximum or self._is_decrease_next) and self._may_be_overloaded(measurement):
            step = _MEDIUM_STEP if is_at_maximum else self._decrease_step
            limit = min(self.limit - 1, round(measurement.concurrency / step))
            self._start_trial(limit, measurement, is_speculative=True)
        else:
            drift = _DRIFT_MARGIN * self.history.drift
            noise = math.hypot(self.history.estimate_noise([measurement]), drift)
            min_step = 1 if self._has_rejected else 1 + _STEP_PER_NOISE * noise
            step = min(_MAX_STEP, max(min_step, self._increase_step))
            limit = max(self.limit + 1, round(self.limit * step))
            self._start_trial(limit, measurement)
        self._is_decrease_next = self.is_increasing

    def _may_be_overloaded(self, measurement: Measurement) -> bool:
        """False if the next lower concurrency gives much less throughput, as far as is known."""
        is_underused = measurement.concurrency < _MIN_UTILIZATION * self.limit
        if self.rejects_excess or self.limit == 1 or is_underused:
            return False
        for group in self.history.list_lower_levels(measurement)[:1]:
            current = [measurement, *self.history.find_similar(measurement)]
            slowdown = self.history.compute_slowdown(group, current)
            growth = min(_compute_growth(group[0], measurement), math.log(_MAX_STEP))
            return slowdown.value - slowdown.error > _MAX_ELASTICITY * growth
        return True

    def _start_trial(
        self, limit: int, latest: Measurement | None, *, is_speculative: bool = False
    ) -> None:
        if (limit := max(1, min(self.maximum, limit))) == self.limit:
            return
        reference = [latest] if latest else []
        if latest and (is_speculative or limit > self.limit):
            reference += self.history.find_similar(latest)
        self.limit, self._trial = limit, _Trial(self.limit, reference, is_speculative)

    def _end_trial_at(self, limit: int) -> None:
        self.limit, self._trial = limit, None
        self._back_off()

    def _back_off(self) -> None:
        self._increase_step = max(_MIN_STEP, math.sqrt(self._increase_step))
        self._trial_countdown = self._interval
        self._interval = min(_MAX_INTERVAL, 2 * self._interval)


def _compute_growth(lower: Measurement, higher: Measurement) -> float:
    return math.log(max(LEVEL_RATIO, higher.concurrency / lower.concurrency))


def _estimate_capacity(concurrency: float, slowdown: Slowdown) -> float:
    """Errs high: too high a limit is corrected next, and costs a queueing server nothing."""
    # The divisor is the slowdown itself if the excess only queues, and less if it thrashes.
    divisor = math.exp(0.75 * (slowdown.value - 1.5 * slowdown.error))
    return concurrency / min(divisor, _MAX_DECREASE_FACTOR)
