"""Detects rejections that depend on the requests in flight, which pacing would not prevent."""

_MIN_SCORE = -1.0
_MAX_SCORE = 3.0
_CONFIRMED_SCORE = 1.5


class ConcurrencyDetector:
    """A replacement is a request sent with fewer in flight than at the latest rejection.

    A concurrency limit accepts every replacement, and an exhausted quota rejects it.
    """

    def __init__(self) -> None:
        self._limit, self._score = 0, 1.0
        self._has_accepted_replacement = False

    @property
    def is_confirmed(self) -> bool:
        return self._score >= _CONFIRMED_SCORE

    def is_replacement(self, in_flight: int) -> bool:
        return in_flight < self._limit and self._score > 0

    def record_accepted_replacement(self) -> None:
        self._has_accepted_replacement = True

    def record_rejection(self, in_flight: int, *, is_replacement: bool) -> None:
        """`in_flight` counts the other requests when the rejection arrives."""
        if is_replacement:
            self._score = max(_MIN_SCORE, self._score / 2 - 0.75)
        elif self._score <= 0:
            # Replacements are tried again after several rejections.
            self._score += 0.05
        elif self._has_accepted_replacement:
            self._score = min(_MAX_SCORE, self._score + 0.5)
        self._limit, self._has_accepted_replacement = in_flight, False
