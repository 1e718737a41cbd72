"""Limits one stream's reader to half of the event loop's time, however fast the peer writes."""

from time import perf_counter

# The read size. A chunk is processed without yielding to the event loop.
CHUNK_BYTES = 64 * 1024
_MAX_BUSY_SECONDS = 0.002
_MAX_DELAY_SECONDS = 0.1


class ReadThrottle:
    """Enter it while processing each chunk, then pause reading for `delay` seconds."""

    __slots__ = ("_busy_seconds", "_updated_at")

    def __init__(self) -> None:
        # Processing time minus the idle time that followed it.
        self._busy_seconds = self._updated_at = 0.0

    def __enter__(self) -> None:
        now = perf_counter()
        self._busy_seconds = max(0, self._busy_seconds - (now - self._updated_at))
        self._updated_at = now

    def __exit__(self, *_: object) -> None:
        now = perf_counter()
        self._busy_seconds = min(self._busy_seconds + now - self._updated_at, _MAX_DELAY_SECONDS)
        self._updated_at = now

    @property
    def delay(self) -> float:
        return self._busy_seconds if self._busy_seconds > _MAX_BUSY_SECONDS else 0
