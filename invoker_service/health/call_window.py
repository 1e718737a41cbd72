"""An upstream's latest call outcomes, and the health that they indicate.

Recording only appends, and needs no lock. All evaluation happens when the status is read.
"""

import math
from collections import Counter, deque
from collections.abc import Sequence
from itertools import takewhile
from typing import NamedTuple

import msgspec

from invoker_service.health.causes import Cause
from mesh_core.model.status import Health

_MAX_SAMPLES = 50
# Relative to the latest call, so that infrequent calls are evaluated too.
_MAX_SAMPLE_AGE_SECONDS = 300.0
_MAX_CALLERS = 64
# How long a caller's success shows that other callers' failures are specific to them.
_CALLER_SUCCESS_SECONDS = 120.0
# This many consecutive successes end the failures before them.
_RECOVERY_SUCCESS_COUNT = 5
_LONG_RUN_LENGTH = 10
_MIN_DEGRADED_FAILURES = 3
_MAX_TTL_SECONDS = 600.0


class _Thresholds(NamedTuple):
    # The fewest failures that mean `down` if they are a majority of the samples.
    majority_count: int = 3
    # The number of consecutive failures that mean `down`, regardless of earlier successes.
    run_length: int = 5
    # The failure ratio above which the upstream is `degraded`.
    degraded_ratio: float = 0.2
    # The minimum time after the last failure for which the result stays valid.
    ttl_seconds: float = 10.0


_DEFAULT_THRESHOLDS = _Thresholds()
_THRESHOLDS_BY_CAUSE = {
    # A working tool also returns errors, such as "not found".
    Cause.TOOL_ERROR: _Thresholds(5, 10, 0.5, 60.0),
    # A credential does not become valid again without an operator.
    Cause.UNAUTHORIZED: _Thresholds(run_length=3, ttl_seconds=300.0),
}


class Assessment(NamedTuple):
    health: Health
    cause: Cause | None = None
    # May quote a response, and so a caller's data.
    detail: str = ""


class _Sample(msgspec.Struct, frozen=True, gc=False):
    at: float
    caller: str
    # None for a success.
    cause: Cause | None = None
    message: str = ""
    # The longest interval between the consecutive failures that end with this one.
    max_interval: float = 0.0


class CallWindow:
    """`recovered_at` is when a probe last detected a recovery. Earlier failures are ignored."""

    __slots__ = (
        "_last_rejection_at",
        "_rejected_since",
        "_samples",
        "_success_count",
        "_success_times",
    )

    def __init__(self) -> None:
        self._samples: deque[_Sample] = deque(maxlen=_MAX_SAMPLES)
        # By caller, so that one caller's volume cannot evict it. -inf after a failure.
        self._success_times: dict[str, float] = {}
        # The first and the latest of the current `UNAUTHORIZED` failures.
        self._rejected_since = self._last_rejection_at = -math.inf
        # Since the last failure.
        self._success_count = 0

    @property
    def has_only_successes(self) -> bool:
        """Whether the window is full, and contains no failure."""
        return self._success_count >= _MAX_SAMPLES

    def record_success(self, now: float, caller: str) -> None:
        self._success_count += 1
        self._samples.append(_Sample(now, caller))
        self._success_times[caller] = now
        if len(self._success_times) > _MAX_CALLERS:
            self._evict_callers()

    def record_failure(
        self, now: float, caller: str, cause: Cause, message: str, recovered_at: float
    ) -> None:
        self._success_count, max_interval = 0, 0.0
        if self._samples and (last := self._samples[-1]).cause and last.at > recovered_at:
            max_interval = max(last.max_interval, now - last.at)
        if cause is Cause.CIRCUIT_OPEN:
            # Report the failure that opened the breaker.
            failures = (each for each in reversed(self._samples.copy()) if each.cause)
            origin = next(failures, None)
            if origin and origin.cause and origin.cause is not Cause.TOOL_ERROR:
                cause, message = origin.cause, origin.message
        elif cause is Cause.UNAUTHORIZED:
            if now - self._last_rejection_at > _CALLER_SUCCESS_SECONDS:
                self._rejected_since = now
            self._last_rejection_at = now
        self._samples.append(_Sample(now, caller, cause, message, max_interval))
        self._success_times[caller] = -math.inf
        if len(self._success_times) > _MAX_CALLERS:
            self._evict_callers()

    def _evict_callers(self) -> None:
        times = sorted(self._success_times.copy().items(), key=lambda item: item[1])
        self._success_times = dict(times[-_MAX_CALLERS // 2 :])

    def is_serving_calls(self, now: float) -> bool:
        """Whether a call has just succeeded, or one of several callers did so recently."""
        times = self._success_times.copy().values()
        max_age = _CALLER_SUCCESS_SECONDS if len(times) > 1 else _DEFAULT_THRESHOLDS.ttl_seconds
        return now - max(times, default=-math.inf) <= max_age

    def assess_health(self, now: float, recovered_at: float) -> Assessment:
        samples = [each for each in self._samples.copy() if each.at > recovered_at]
        if any(each.cause for each in samples):
            samples = _select_samples(samples)
        if not (failures := [sample for sample in samples if sample.cause]):
            return Assessment("up")
        run = _get_failure_run(samples)
        is_outage = _is_outage(run)
        cause = _get_main_cause(run if is_outage else failures)
        thresholds, ratio = _get_thresholds(cause), len(failures) / len(samples)
        if is_outage or (ratio > 0.5 and len(failures) >= thresholds.majority_count):
            health: Health = "down"
        elif ratio > thresholds.degraded_ratio and len(failures) >= _MIN_DEGRADED_FAILURES:
            health = "degraded"
        else:
            return Assessment("up")
        detail = f"{len(failures)} of the last {len(samples)} calls failed"
        if is_outage:
            detail = f"The last {len(run)} calls failed"
        if self._is_caller_specific(failures, cause, now):
            health, detail = "degraded", f"{detail}, but other callers' calls succeed"
        if (age := now - failures[-1].at) > _compute_ttl(run, thresholds):
            if not run:
                return Assessment("up")
            # Only another call can show whether the upstream has recovered.
            health = "degraded" if cause is Cause.UNAUTHORIZED else "up"
            detail += f" {_format_age(age)} ago, and there has been no call since"
        message = next(each.message for each in reversed(failures) if each.cause is cause)
        return Assessment(health, cause, f"{detail}. {message}")

    def _is_caller_specific(self, failures: Sequence[_Sample], cause: Cause, now: float) -> bool:
        since = now - _CALLER_SUCCESS_SECONDS
        if cause is Cause.UNAUTHORIZED:
            # All callers share the credential, so a success before its rejection is irrelevant.
            since = max(since, self._rejected_since)
        failing_callers = {failure.caller for failure in failures}
        succeeding_callers = {c for c, at in self._success_times.copy().items() if at > since}
        return len(succeeding_callers - failing_callers) >= len(failing_callers)


def _select_samples(samples: Sequence[_Sample]) -> list[_Sample]:
    """Drops the failures from which the upstream has recovered, and outdated samples."""
    selected: list[_Sample] = []
    success_count = 0
    for sample in samples:
        success_count = 0 if sample.cause else success_count + 1
        if success_count == 1:
            run = _get_failure_run(selected)
            earlier = selected[: len(selected) - len(run)]
            # Among frequent random failures, a short run is not an outage that has ended.
            is_distinct = len(run) >= _LONG_RUN_LENGTH or not any(each.cause for each in earlier)
            if is_distinct and _is_outage(run) and sample.caller in {each.caller for each in run}:
                selected = earlier
        elif success_count == _RECOVERY_SUCCESS_COUNT:
            selected = [each for each in selected if not each.cause]
        selected.append(sample)
    run_start = len(selected) - len(_get_failure_run(selected))
    min_time = selected[-1].at - _MAX_SAMPLE_AGE_SECONDS
    return [each for i, each in enumerate(selected) if each.at >= min_time or i >= run_start]


def _get_failure_run(samples: Sequence[_Sample]) -> list[_Sample]:
    """Returns the consecutive failures at the end of `samples`, newest first."""
    return list(takewhile(lambda sample: sample.cause, reversed(samples)))


def _is_outage(run: Sequence[_Sample]) -> bool:
    return bool(run) and len(run) >= _get_thresholds(_get_main_cause(run)).run_length


def _get_main_cause(failures: Sequence[_Sample]) -> Cause:
    return Counter(each.cause for each in failures if each.cause).most_common(1)[0][0]


def _get_thresholds(cause: Cause) -> _Thresholds:
    return _THRESHOLDS_BY_CAUSE.get(cause, _DEFAULT_THRESHOLDS)


def _compute_ttl(run: Sequence[_Sample], thresholds: _Thresholds) -> float:
    """Covers the interval to the next call, so that infrequent failures keep an alert firing."""
    if not run:
        return _DEFAULT_THRESHOLDS.ttl_seconds
    return min(max(thresholds.ttl_seconds, 2 * run[0].max_interval), _MAX_TTL_SECONDS)


def _format_age(seconds: float) -> str:
    return f"{seconds:.0f} s" if seconds < 120 else f"{seconds / 60:,.0f} min"
