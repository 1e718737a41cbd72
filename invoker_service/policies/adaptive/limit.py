"""An endpoint's learned concurrency limit: turns attempts into evidence for `LimitSearch`."""

from invoker_service.context import CallContext, Clock
from invoker_service.policies.adaptive.measurement import LATENCY_FLOOR_SECONDS, Measurement
from invoker_service.policies.adaptive.rejections import RejectionWindow
from invoker_service.policies.adaptive.samples import Sample, SampleState, SampleTracker
from invoker_service.policies.adaptive.search import INITIAL_LIMIT, LimitSearch

# How long calls queue for evidence, on an endpoint that has shown no overload.
SLOW_START_SECONDS = 2.55
# The fraction of a measurement's attempts that must have ended. The rest count with their age.
_MIN_ENDED_FRACTION = 0.75
# If attempts hang, a measurement ends after this many others have, per sample.
_MAX_OTHERS_PER_SAMPLE = 16
# If a raised limit goes unused, any position is sampled after this many others, per sample.
_MAX_SKIPPED_PER_SAMPLE = 4
_MIN_OVERLOAD_CONCURRENCY = 1.5
# The factor by which each success lowers `_usual_seconds`, unless it took longer.
_USUAL_LATENCY_DECAY = 0.9
# An attempt that has taken this many times the usual latency is hung, or is another kind of work.
_STRAGGLER_FACTOR = 10
_MIN_STRAGGLER_SECONDS = 1.0
_MIN_EXPIRED_ATTEMPTS = 3
# After a cut, a latency below this fraction of the expired attempts' age confirms an overload.
_MAX_RECOVERED_FRACTION = 0.8


class AdaptiveLimit:
    def __init__(self, maximum: int, clock: Clock) -> None:
        self.search = LimitSearch(maximum)
        self._clock = clock
        self._tracker, self._rejections = SampleTracker(clock), RejectionWindow()
        self._measured_limit = self.search.limit
        self._start_measurement()
        # The latest successes' highest latency.
        self._usual_seconds = 0.0
        self._stragglers: set[Sample] = set()
        # Consecutive attempts that were abandoned as the oldest in flight.
        self._expired_count = 0
        # The age of those attempts once they have cut the limit, until a response tells why.
        self._expired_seconds = self._cut_at = self._last_success_at = 0.0

    @property
    def permit_count(self) -> int:
        """Stragglers do not count against the limit, unless the endpoint counts them too."""
        search = self.search
        if not self._stragglers or search.rejects_excess:
            return search.limit
        return min(search.maximum, search.limit + len(self._stragglers))

    def record_start(self, tool: str) -> Sample:
        sample, measurement = self._tracker.start_sample(tool), self._measurement
        self._rejections.samples.append(sample)
        # Just after an increase, an attempt with a low position may not meet the added load.
        is_typical = (
            sample.position >= self._min_position
            or self._other_count > _MAX_SKIPPED_PER_SAMPLE * measurement.size
        )
        if is_typical and len(measurement.samples) < measurement.size:
            measurement.samples[sample] = None
        return sample

    def record_end(
        self, sample: Sample, state: SampleState, context: CallContext, *, has_waiters: bool
    ) -> None:
        is_expired = state == "abandoned" and sample is self._tracker.get_oldest()
        self._tracker.end_sample(sample, state)
        self._stragglers.discard(sample)
        self._measurement.is_saturated |= has_waiters
        if state == "succeeded":
            self._record_success(sample)
        elif state == "rejected":
            self._record_rejection(sample, context.repeatable)
            is_excess = self.search.rejects_excess and sample.position > self.search.limit
            context.stats.exceeded_capacity = is_excess
        elif is_expired and sample.seconds > context.stats.wait_seconds:
            self._record_expiry(sample)
        self._update_measurement(sample)

    def get_max_wait(self, expected_seconds: float) -> float:
        """Returns the seconds for which calls may queue before `record_long_wait` is due."""
        if not self.search.is_slow_start:
            return self._get_straggler_age()
        if self._expired_seconds:
            return SLOW_START_SECONDS
        seconds = max(expected_seconds, self._get_oldest_age(0))
        # No evidence can arrive in time from so slow a tool.
        return 0 if seconds > SLOW_START_SECONDS else SLOW_START_SECONDS

    def record_long_wait(self, demand: int) -> None:
        """Adds permits, up to `demand`, if nothing suggests that the limit is needed."""
        search = self.search
        if self._usual_seconds:
            sent_before = self._clock() - self._get_straggler_age()
            self._stragglers = {s for s in self._tracker.in_flight if s.sent_at <= sent_before}
        is_limited = search.limit < min(demand, search.maximum)
        if is_limited and search.is_slow_start and not self._has_pending_evidence():
            self._expired_seconds = 0
            search.increase_to(min(demand, 2 * search.limit))
            self._measurement.size = self._measured_limit = search.limit

    def _get_straggler_age(self) -> float:
        return max(_MIN_STRAGGLER_SECONDS, _STRAGGLER_FACTOR * self._usual_seconds)

    def _has_pending_evidence(self) -> bool:
        if self._get_oldest_age(self._cut_at) < _MAX_RECOVERED_FRACTION * self._expired_seconds:
            return True
        if not self.search.is_increasing:
            return False
        return self._detect_overload() or self.search.is_late(self._measurement)

    def _get_oldest_age(self, sent_after: float) -> float:
        times = (each.sent_at for each in self._tracker.in_flight if each.sent_at >= sent_after)
        return (now := self._clock()) - next(times, now)

    def _record_success(self, sample: Sample) -> None:
        self._usual_seconds = max(sample.seconds, _USUAL_LATENCY_DECAY * self._usual_seconds)
        self._expired_count, self._last_success_at = 0, self._tracker.updated_at
        if sample.position > self._rejections.max_served:
            self._rejections.max_served, self.search.rejects_excess = sample.position, False
        if self._expired_seconds and sample in self._measurement.samples:
            if sample.seconds < _MAX_RECOVERED_FRACTION * self._expired_seconds:
                self.search.confirm_overload()
            self._expired_seconds = 0

    def _record_rejection(self, sample: Sample, is_retriable: bool) -> None:
        capacity = self._rejections.estimate_capacity(sample)
        if capacity is not None and capacity < self.permit_count:
            self.search.apply_capacity(capacity, is_retriable=is_retriable)
            self._start_measurement()

    def _record_expiry(self, sample: Sample) -> None:
        """If every attempt expires, all concurrencies look alike, so the search starts again."""
        search = self.search
        if (
            sample.sent_at < self._cut_at
            or self._last_success_at > sample.sent_at + sample.seconds / 2
        ):
            return
        self._expired_count += 1
        if self._expired_count >= max(_MIN_EXPIRED_ATTEMPTS, sample.concurrency / 4):
            limit = min(INITIAL_LIMIT, round(sample.concurrency / 2))
            # An endpoint that has served a higher concurrency gets a smaller cut.
            limit = max(limit, min(round(sample.concurrency / 3), self._rejections.max_served))
            if 1 <= limit < search.limit:
                # One cut may be due to a cancelled batch.
                search.has_overloaded |= self._cut_at > 0
                search.restart_at(limit)
                self._expired_count, self._expired_seconds = 0, sample.seconds
                self._cut_at = self._clock()
                self._start_measurement()

    def _update_measurement(self, sample: Sample) -> None:
        measurement, search = self._measurement, self.search
        if sample not in measurement.samples:
            self._other_count += 1
        elif sample.state in ("rejected", "ignored"):
            del measurement.samples[sample]
        else:
            self._ended_count += 1
            # Checks at each power of two, to stop an increase before its attempts have all ended.
            if (
                search.is_increasing
                and self._ended_count.bit_count() == 1
                and self._detect_overload()
            ):
                return
        is_overdue = self._other_count > _MAX_OTHERS_PER_SAMPLE * measurement.size
        if self._ended_count >= _MIN_ENDED_FRACTION * measurement.size or (
            is_overdue and measurement.samples
        ):
            self._update_summaries()
            # A comparison would find no overload, so its CPU time is saved.
            is_light_load = (
                measurement.concurrency < _MIN_OVERLOAD_CONCURRENCY
                or self._usual_seconds < LATENCY_FLOOR_SECONDS
            )
            if is_light_load and not measurement.is_saturated:
                search.history.measurements.append(measurement)
            else:
                search.record_measurement(measurement)
            self._start_measurement()

    def _detect_overload(self) -> bool:
        self._update_summaries()
        if is_overloaded := self.search.detect_overload(self._measurement):
            self.search.history.measurements.append(self._measurement)
            self._start_measurement()
        return is_overloaded

    def _update_summaries(self) -> None:
        self._tracker.update_pending()
        for measurement in self.search.history.measurements:
            measurement.revise_pending_samples()
        self._measurement.summarize_samples()

    def _start_measurement(self) -> None:
        search, previous_limit = self.search, self._measured_limit
        self._measured_limit = size = search.limit
        self._min_position = previous_limit + 1 if search.limit > previous_limit else 0
        if self._min_position and search.is_slow_start:
            # The added attempts alone, which take one round trip.
            size -= previous_limit
        self._measurement = Measurement(max(INITIAL_LIMIT, size))
        self._ended_count = self._other_count = 0
