"""Decides when the next request may be sent on a route, from the upstream's earlier responses.

A rejection starts a stall, during which one probe at a time is sent: after the pause that the
upstream asked for, or else with back-off. An accepted probe ends it, and calls are then paced.
"""

import math
from dataclasses import dataclass

from invoker_service.policies.pacing.concurrency_detector import ConcurrencyDetector
from invoker_service.policies.pacing.learned_rate import LearnedRate
from invoker_service.policies.pacing.quota_budget import QuotaBudget
from invoker_service.policies.pacing.rejection_filter import TRIAL_RATE_FACTOR, RejectionFilter
from invoker_service.policies.pacing.request_history import RequestHistory, SentRequest
from invoker_service.policies.pacing.route_pauses import MAX_PAUSE_SECONDS

FORGET_SECONDS = 120.0
_MIN_BACKOFF_SECONDS = 0.05
_MAX_BACKOFF_SECONDS = 5.0
# The back-off as a fraction of the stall's duration, which bounds the share of the quota lost.
_BACKOFF_FRACTION = 0.25
_ADMISSION_MARGIN_SECONDS = 0.02
# Where rejections take longer than this, paced calls resume without waiting for the probe.
_MAX_ROUTINE_WAIT_SECONDS = 0.25
# After a long pause, the probe may need a new connection, so its rejection may take longer.
_MAX_PROBE_WAIT_SECONDS = 3.0
# A probe that is sent this much later than allowed shows that the route was idle.
_MAX_PROBE_DELAY_SECONDS = 2.0
# A longer pause applies to the whole route, even if rejections seem random or due to concurrency.
SHORT_PAUSE_SECONDS = 5.0
# Bounds the effect of a header that states a tiny quota.
_MAX_HEADER_INTERVAL_SECONDS = 1.0


@dataclass(slots=True)
class Stall:
    started_at: float
    # When the latest rejection arrived. That of a request sent earlier adds no evidence.
    rejected_at: float
    next_probe_at: float
    # The longest pause that the upstream asked for, or 0.
    pause_seconds: float = 0.0
    rejection_count: int = 1
    probe: SentRequest | None = None
    # False if it began with the rejection of a call that was not paced.
    measures_rate: bool = True


class Throttle:
    def __init__(self) -> None:
        self.history = RequestHistory()
        self.budget, self._filter = QuotaBudget(self.history), RejectionFilter()
        # The end of the pause, and the end that the upstream asked for, which may be later.
        self.paused_until = self.announced_until = -math.inf
        self._rejection_latency = 0.05
        self._last_rejected_at = -math.inf
        self.reset()

    def reset(self) -> None:
        self.stall: Stall | None = None
        self._concurrency, self._learned = ConcurrencyDetector(), LearnedRate(self.history)
        self._forget_at = -math.inf
        # Whether the quota's headers, and not rejections, set the rate.
        self._follows_headers = False
        # The requests of a trial that have been neither rejected nor counted as accepted.
        self._trial_requests: list[SentRequest] = []
        self._filter.reset_trials()

    @property
    def admission_seconds(self) -> float:
        """A request that has not been rejected after this long counts as accepted."""
        return 2 * self._rejection_latency + _ADMISSION_MARGIN_SECONDS

    def allows_replacements(self, pause: float) -> bool:
        """Whether a request that ends frees capacity even during a `pause` of this many seconds."""
        return self._concurrency.is_confirmed and pause <= SHORT_PAUSE_SECONDS

    def has_random_rejections(self, now: float) -> bool:
        return self._filter.has_random_rejections(now)

    def get_rate(self, now: float) -> float:
        """Returns the rate in calls per second at which calls are paced, or 0."""
        if now >= self._forget_at:
            return 0
        return self.budget.rate if self._follows_headers else self._learned.rate

    def get_max_rate(self, now: float) -> float:
        """Like `get_rate`, but not limited to this route's share, which is low after idle time."""
        rate = self.get_rate(now)
        return self.budget.full_rate if rate and self._follows_headers else rate

    def is_active(self, now: float) -> bool:
        """Also forgets a limit that has not been reached for a while."""
        if -math.inf < self._forget_at <= now:
            self.reset()
        return now < self._forget_at or now < self.budget.reset_at

    def get_delay(self, now: float, in_flight: int) -> float:
        """Returns the seconds until a request may be sent, unless a response arrives first."""
        if self._filter.is_in_trial and (delay := self._get_trial_delay(now)) is not None:
            return delay
        is_replacement = self._concurrency.is_replacement(in_flight)
        if (seconds := self.paused_until - now) > 0:
            return 0 if is_replacement and self.allows_replacements(seconds) else seconds
        if self.stall and (delay := self._get_stall_delay(self.stall, now)) is not None:
            return 0 if is_replacement else delay
        if (remaining := self.budget.get_remaining(now)) == 0:
            self._follows_headers, self._forget_at = True, now + FORGET_SECONDS
            probe_seconds = self.history.last_sent_at + MAX_PAUSE_SECONDS - now
            return max(0, min(self.budget.get_delay(now), probe_seconds))
        self._follows_headers &= self.budget.is_trusted(now)
        if self._follows_headers:
            # After a reset, the quota's own rate applies until a response reports the new count.
            interval = min(1 / self.budget.rate, _MAX_HEADER_INTERVAL_SECONDS)
            return 0 if remaining else max(0, self.history.last_sent_at + interval - now)
        return 0 if is_replacement else self._learned.get_delay(now)

    def _get_stall_delay(self, stall: Stall, now: float) -> float | None:
        """Returns None if the stall has ended."""
        if stall.probe is None:
            return max(0, stall.next_probe_at - now)
        is_routine = stall.rejection_count == 1 and stall.pause_seconds <= SHORT_PAUSE_SECONDS
        timeout = min((stall.pause_seconds - SHORT_PAUSE_SECONDS) / 20, _MAX_PROBE_WAIT_SECONDS)
        delay = stall.probe.sent_at + max(self.admission_seconds, timeout) - now
        if delay > 0 and not (
            is_routine and self._learned.estimate and delay > _MAX_ROUTINE_WAIT_SECONDS
        ):
            return delay
        self._end_stall(stall, stall.probe)
        return None

    def _get_trial_delay(self, now: float) -> float | None:
        """Returns None if the trial has ended."""
        for request in self._trial_requests.copy():
            if now - request.sent_at >= self.admission_seconds:
                self._record_trial_result(request, now, is_accepted=True)
        if not self._filter.is_in_trial:
            return None
        interval = 1 / (TRIAL_RATE_FACTOR * self._learned.estimate)
        return max(0, self.history.last_sent_at + interval - now)

    def record_send(self, now: float, in_flight: int) -> SentRequest:
        if self._learned.estimate and not (self.stall or self._filter.is_in_trial):
            self._learned.consume_token(now)
        request = self.history.record_send(now)
        request.is_replacement = is_replacement = self._concurrency.is_replacement(in_flight)
        self.budget.pending.add(request)
        if self._filter.is_in_trial:
            self._trial_requests.append(request)
        elif self.stall and self.stall.probe is None:
            is_probe = not (
                is_replacement and (self._concurrency.is_confirmed or now < self.paused_until)
            )
            self.stall.probe = request if is_probe else None
        return request

    def record_acceptance(self, request: SentRequest, now: float) -> None:
        self._filter.record_acceptance()
        if request.is_replacement:
            self._concurrency.record_accepted_replacement()
        if request in self._trial_requests:
            self._record_trial_result(request, now, is_accepted=True)
        elif self.stall and self.stall.probe is request:
            self._end_stall(self.stall, request)

    def record_rejection(
        self, request: SentRequest, pause: float, now: float, in_flight: int, *, is_strict: bool
    ) -> bool:
        """Returns False if the rejection may be random.

        `pause` is 0 if the upstream asked for none. With `is_strict`, it applies even if random.
        """
        self.history.record_rejection(request)
        latency = now - request.sent_at
        self._rejection_latency = max(latency, (self._rejection_latency + latency) / 2)
        is_frequent = self._filter.record_rejection(now)
        if pause > SHORT_PAUSE_SECONDS:
            self._filter.reset_trials()
        elif is_strict:
            if self.stall and self.stall.probe is request:
                # A quota accepts the first request after the pause that it asked for.
                self._filter.record_pause(is_irregular=True)
            if self._filter.update_pause_verdict(now, self.history.accepted_count):
                self.reset()
        elif self._continue_trial(request, pause, now):
            return False
        else:
            is_announced = pause and not self._filter.has_random_rejections(now)
            if not (is_announced or is_frequent or self.stall or self._learned.estimate):
                return False
        self._concurrency.record_rejection(in_flight, is_replacement=request.is_replacement)
        # Headers that did not predict this rejection must not override the learned rate.
        self._follows_headers &= pause > 0 and self.budget.get_remaining(now) == 0
        if pause or request.sent_at >= self._last_rejected_at:
            self._extend_stall(request, now)
        if pause:
            self.pause(pause, now)
        if is_strict and self.stall and self._filter.has_random_rejections(now):
            self.stall.measures_rate = False
        return True

    def pause(self, seconds: float, now: float) -> None:
        self.announced_until = max(self.announced_until, now + seconds)
        seconds = min(seconds, MAX_PAUSE_SECONDS)
        self.paused_until = max(self.paused_until, now + seconds)
        if self._filter.is_in_trial:
            self._filter.reset_trials()
        stall = self.stall = self.stall or Stall(now, now, now)
        stall.pause_seconds = max(stall.pause_seconds, seconds)
        stall.next_probe_at, stall.probe = self.paused_until, None
        self._forget_at = max(self._forget_at, self.announced_until + FORGET_SECONDS)

    def _continue_trial(self, request: SentRequest, pause: float, now: float) -> bool:
        """Returns whether a trial is running after the rejection of `request`."""
        if self._filter.is_in_trial:
            self._record_trial_result(request, now, is_accepted=False)
            return self._filter.is_in_trial
        if self.stall or self._follows_headers or not self._learned.estimate:
            return False
        self._trial_requests = []
        return self._filter.try_start_trial(has_pause=pause > 0)

    def _record_trial_result(self, request: SentRequest, now: float, *, is_accepted: bool) -> None:
        if request in self._trial_requests:
            self._trial_requests.remove(request)
            if self._filter.record_trial_result(now, is_accepted=is_accepted):
                self.reset()

    def _extend_stall(self, request: SentRequest, now: float) -> None:
        if (stall := self.stall) is None:
            stall = self.stall = Stall(request.sent_at, now, now)
            stall.measures_rate = not (request.is_replacement and self._learned.estimate)
        elif request is stall.probe or request.sent_at >= stall.rejected_at:
            stall.rejected_at, stall.probe = now, None
            stall.rejection_count += 1
        else:
            return
        interval = 1 / self._learned.estimate if self._learned.estimate else _MIN_BACKOFF_SECONDS
        backoff = max(interval, _BACKOFF_FRACTION * (now - stall.started_at))
        stall.next_probe_at = request.sent_at + min(backoff, _MAX_BACKOFF_SECONDS)
        self._forget_at = max(self._forget_at, now + FORGET_SECONDS)

    def _end_stall(self, stall: Stall, probe: SentRequest) -> None:
        self.stall, self.announced_until = None, -math.inf
        self._forget_at = probe.sent_at + FORGET_SECONDS
        self._last_rejected_at = stall.rejected_at
        if not stall.measures_rate:
            if stall.pause_seconds:
                self._learned.discard_tokens()
            return
        # The time for which no call was waiting to probe does not measure the quota.
        is_idle = probe.sent_at - stall.next_probe_at > _MAX_PROBE_DELAY_SECONDS
        recovered_at = stall.next_probe_at if is_idle else probe.sent_at
        was_below_measurement = self._learned.is_below_measurement
        self._learned.record_recovery(stall.started_at, recovered_at, stall.pause_seconds)
        if is_idle:
            self._learned.discard_cycles()
        if self._learned.is_contradicted:
            self._filter.record_contradiction()
        if stall.pause_seconds:
            is_irregular = was_below_measurement or self._learned.is_contradicted
            self._filter.record_pause(is_irregular=is_irregular)
