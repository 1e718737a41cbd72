"""Counts a route's recent requests, from which a rate is estimated once one is rejected."""

from collections import deque
from dataclasses import dataclass
from itertools import takewhile

BUCKET_SECONDS = 0.02
_MAX_BUCKETS = 256


@dataclass(slots=True, eq=False)
class _Bucket:
    started_at: float
    accepted_count: int = 0


@dataclass(slots=True, eq=False)
class SentRequest:
    sent_at: float
    bucket: _Bucket | None = None
    # See `ConcurrencyDetector`.
    is_replacement: bool = False


class RequestHistory:
    """A request counts as accepted until it is rejected, since a success may take much longer."""

    def __init__(self) -> None:
        self.accepted_count = 0
        self.last_sent_at = 0.0
        self._buckets: deque[_Bucket] = deque(maxlen=_MAX_BUCKETS)

    def record_send(self, now: float) -> SentRequest:
        if not self._buckets or now - self._buckets[-1].started_at >= BUCKET_SECONDS:
            self._buckets.append(_Bucket(now))
        bucket, self.last_sent_at = self._buckets[-1], now
        bucket.accepted_count += 1
        self.accepted_count += 1
        return SentRequest(now, bucket)

    def record_rejection(self, request: SentRequest) -> None:
        if request.bucket:
            request.bucket.accepted_count -= 1
            self.accepted_count -= 1

    def merge(self, other: RequestHistory) -> None:
        buckets = sorted({*self._buckets, *other._buckets}, key=lambda bucket: bucket.started_at)
        self._buckets = deque(buckets, _MAX_BUCKETS)

    def count_accepted(self, start: float, end: float) -> int:
        buckets = takewhile(lambda bucket: bucket.started_at >= start, reversed(self._buckets))
        return sum(bucket.accepted_count for bucket in buckets if bucket.started_at < end)
