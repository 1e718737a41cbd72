"""Attributes a subprocess's crashes to the call that causes them.

Every call in flight at a crash is a suspect until it gets a response. A suspect is the culprit if
it is in flight at a second crash, and no other call explains one of the two.
"""

import math
from collections import deque
from collections.abc import Mapping
from dataclasses import dataclass
from itertools import takewhile
from typing import NamedTuple

from invoker_service.context import Clock
from mesh_core.runtime.backoff import compute_backoff

# The suspects of one crash share this time, for which each is the only call that is sent.
# One that was in flight for long gets up to twice its share.
ISOLATION_SECONDS = 4.0
# Other calls wait at most this long, so a longer isolation would delay them without isolating.
MAX_ISOLATION_SECONDS = 10.0
# A suspect is isolated for its whole crash window if that is short or the suspects are few.
_MAX_SMALL_GROUP_SIZE = 8
_MAX_SHORT_WINDOW_SECONDS = 0.5
_TIMING_TOLERANCE_SECONDS = 0.1
# Applies until another call gets a response: the subprocess may be crashing on every call.
_UNCONFIRMED_QUARANTINE_SECONDS = 5.0
_INITIAL_QUARANTINE_SECONDS = 30.0
_MAX_QUARANTINE_SECONDS = 300.0
_RETENTION_SECONDS = 600.0
_MAX_CRASHES = 8
_MAX_CULPRITS = 256

# A digest of a call's tool and arguments.
type CallKey = bytes


class _Crash(NamedTuple):
    time: float
    # The seconds for which each remaining suspect had been in flight.
    ages: dict[CallKey, float]
    suspect_count: int


@dataclass(slots=True)
class Culprit:
    crash_count: int
    crashed_at: float
    # How the process ended, without its output.
    exit_cause: str
    # The end of the subprocess's output, as a sentence.
    stderr_tail: str
    # New calls with the same key are rejected until then.
    quarantine_end: float

    def confirm(self) -> None:
        self.quarantine_end = self.crashed_at + compute_backoff(
            self.crash_count - 2, _INITIAL_QUARANTINE_SECONDS, _MAX_QUARANTINE_SECONDS
        )


class CrashHistory:
    def __init__(self, clock: Clock) -> None:
        self._clock = clock
        self._crashes: deque[_Crash] = deque(maxlen=_MAX_CRASHES)
        # Ordered by their latest crash.
        self.culprits: dict[CallKey, Culprit] = {}
        self._responded_at = -math.inf

    def is_empty(self) -> bool:
        """Also deletes expired records."""
        cutoff = self._clock() - _RETENTION_SECONDS
        while self._crashes and self._crashes[0].time < cutoff:
            self._crashes.popleft()
        while self.culprits and self.culprits[key := next(iter(self.culprits))].crashed_at < cutoff:
            del self.culprits[key]
        return not (self.culprits or any(crash.ages for crash in self._crashes))

    def record_crash(self, ages: Mapping[CallKey, float], exit_cause: str, tail: str) -> None:
        """`ages` has the seconds for which each call had been in flight."""
        now = self._clock()
        if (key := self._find_culprit(ages)) is None:
            self._crashes.append(_Crash(now, dict(ages), len(ages)))
            return
        crashes, previous = self._find_crashes(key), self.culprits.pop(key, None)
        for crash in crashes:
            crash.ages.clear()
        crash_count = previous.crash_count + 1 if previous else 2
        culprit = Culprit(crash_count, now, exit_cause, tail, now + _UNCONFIRMED_QUARANTINE_SECONDS)
        if self._responded_at > (previous.crashed_at if previous else crashes[-1].time):
            culprit.confirm()
        self.culprits[key] = culprit
        if len(self.culprits) > _MAX_CULPRITS:
            del self.culprits[next(iter(self.culprits))]

    def record_response(self, key: CallKey) -> None:
        latest_first = reversed(self.culprits.values())
        new_culprits = list(takewhile(lambda c: c.crashed_at > self._responded_at, latest_first))
        self._responded_at = self._clock()
        for culprit in new_culprits:
            # Several culprits in a row suggest a transient cause other than their arguments.
            if len(new_culprits) == 1:
                culprit.confirm()
            else:
                culprit.quarantine_end = -math.inf
        for crash in self._crashes:
            crash.ages.pop(key, None)
        self.culprits.pop(key, None)

    def get_isolation_seconds(self, key: CallKey) -> float:
        """Returns how long other calls wait after this one is sent, or 0 if it is no suspect."""
        if key in self.culprits:
            return ISOLATION_SECONDS
        if not (crashes := self._find_crashes(key)):
            return 0
        share = ISOLATION_SECONDS / crashes[-1].suspect_count
        if (age := crashes[-1].ages[key]) > MAX_ISOLATION_SECONDS:
            return share
        window = min(_get_crash_window(age), MAX_ISOLATION_SECONDS)
        is_small_group = crashes[-1].suspect_count <= _MAX_SMALL_GROUP_SIZE
        if not (is_small_group or window <= _MAX_SHORT_WINDOW_SECONDS):
            window = min(window, 2 * share)
        return max(share, window)

    def get_priority(self, key: CallKey) -> tuple[float, float]:
        """Highest for the likeliest culprit: the one in the most crashes, then the newest."""
        if key in self.culprits:
            return math.inf, 0
        crashes = self._find_crashes(key)
        return len(crashes), -crashes[-1].ages[key] if crashes else 0

    def _find_crashes(self, key: CallKey) -> list[_Crash]:
        return [crash for crash in self._crashes if key in crash.ages]

    def _find_culprit(self, ages: Mapping[CallKey, float]) -> CallKey | None:
        keys = sorted(ages, key=ages.__getitem__)
        if known_key := next((key for key in keys if key in self.culprits), None):
            return known_key
        if self._find_crashes(keys[0]) and self._is_isolated(keys[0], ages):
            return keys[0]
        sole_suspects = {
            key for crash in self._crashes if len(crash.ages) == 1 for key in crash.ages
        }
        return next((key for key in keys if key in sole_suspects), None)

    def _is_isolated(self, key: CallKey, ages: Mapping[CallKey, float]) -> bool:
        """Whether `key` was alone, or the other calls were past the age for causing a crash."""
        default_age = self._find_crashes(key)[-1].ages[key]

        def is_in_crash_window(each: CallKey) -> bool:
            crashes = self._find_crashes(each)
            previous_age = crashes[-1].ages[each] if crashes else default_age
            return ages[each] <= _get_crash_window(previous_age)

        return len(ages) == 1 or list(filter(is_in_crash_window, ages)) == [key]


def _get_crash_window(age: float) -> float:
    """Returns the time within which a call that caused a crash at `age` would cause another."""
    return 2 * age + _TIMING_TOLERANCE_SECONDS
