"""Records each attempt on an endpoint with the load that it met."""

from typing import Literal

import msgspec

from invoker_service.context import Clock

# `rejected` is a failure that overload can cause, and `abandoned` a timeout or a cancellation.
type SampleState = Literal["pending", "succeeded", "rejected", "abandoned", "ignored"]


class Sample(msgspec.Struct, eq=False, gc=False):
    tool: str
    sent_at: float
    # 1, plus the attempts that were in flight at its start and have not been rejected since.
    position: int
    # The tracker's integral of attempts in flight over time, at `sent_at`.
    initial_load: float
    state: SampleState = "pending"
    # Whether it was rejected with a status that a quota could also have caused.
    is_throttled: bool = False
    # Its duration, and the mean number of attempts in flight meanwhile. Lower bounds if pending.
    seconds: float = 0.0
    concurrency: float = 1.0


class SampleTracker:
    def __init__(self, clock: Clock) -> None:
        self._clock = clock
        # In send order.
        self.in_flight: dict[Sample, None] = {}
        self._load = 0.0
        self.updated_at = clock()

    def start_sample(self, tool: str) -> Sample:
        self._integrate_load()
        sample = Sample(tool, self.updated_at, len(self.in_flight) + 1, self._load)
        self.in_flight[sample] = None
        return sample

    def end_sample(self, sample: Sample, state: SampleState) -> None:
        self._integrate_load()
        self._update_sample(sample)
        sample.state = state
        if state == "rejected":
            for later_sample in reversed(self.in_flight):
                if later_sample is sample:
                    break
                later_sample.position -= 1
        del self.in_flight[sample]

    def get_oldest(self) -> Sample | None:
        return next(iter(self.in_flight), None)

    def update_pending(self) -> None:
        self._integrate_load()
        for sample in self.in_flight:
            self._update_sample(sample)

    def _integrate_load(self) -> None:
        now = self._clock()
        self._load += (now - self.updated_at) * len(self.in_flight)
        self.updated_at = now

    def _update_sample(self, sample: Sample) -> None:
        sample.seconds = seconds = self.updated_at - sample.sent_at
        # Below a microsecond, the rounding error of `_load` would dominate.
        load = self._load - sample.initial_load
        sample.concurrency = max(1, load / seconds) if seconds > 1e-6 else sample.position
