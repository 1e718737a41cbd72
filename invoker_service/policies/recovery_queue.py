"""Stores the calls that wait for an upstream to recover, and releases them gradually."""

import asyncio
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from itertools import chain, islice

from invoker_service.policies.fair_semaphore import MAX_QUEUED_BATCH_CALLS
from mesh_core.limits import MAX_QUEUED_CALLS

_TICK_SECONDS = 0.1
# The calls released on the first tick. Each consecutive tick releases twice as many.
_INITIAL_BATCH_SIZE = 4
# Bounds a tick's CPU time. The other calls of batches are polled on later ticks.
_MAX_POLLED_BATCH_CALLS = 512

type _Waiters = dict[asyncio.Future[None], Callable[[], bool]]


class RecoveryQueue:
    """One per upstream. It polls, since readiness depends on the call and on breakers' timers."""

    def __init__(self) -> None:
        # Set, from any thread, when the upstream is removed or the invoker closes.
        self.is_closed = False
        self._waiters: _Waiters = {}
        # Bounded separately, and released after `_waiters`.
        self._batch_waiters: _Waiters = {}
        self._counts_by_caller: Counter[str] = Counter()
        self._timer: asyncio.TimerHandle | None = None
        self._batch_size = _INITIAL_BATCH_SIZE

    @property
    def waiting_count(self) -> int:
        return len(self._waiters) + len(self._batch_waiters)

    def is_full(self, caller: str, *, is_batch: bool = False) -> bool:
        """A caller may use half of the space that the others leave, so that none is locked out."""
        limit = MAX_QUEUED_BATCH_CALLS if is_batch else MAX_QUEUED_CALLS
        waiters = self._batch_waiters if is_batch else self._waiters
        return self._counts_by_caller[caller] >= 2 * limit - len(waiters)

    @contextmanager
    def enqueue(
        self, caller: str, is_ready: Callable[[], bool], *, is_batch: bool = False
    ) -> Iterator[asyncio.Future[None]]:
        """Yields a future that completes when the call is released."""
        loop = asyncio.get_running_loop()
        waiter = loop.create_future()
        waiters = self._batch_waiters if is_batch else self._waiters
        waiters[waiter] = is_ready
        self._counts_by_caller[caller] += 1
        self._timer = self._timer or loop.call_later(_TICK_SECONDS, self._release_batch)
        try:
            yield waiter
        finally:
            del waiters[waiter]
            self._counts_by_caller[caller] -= 1
            if not self._counts_by_caller[caller]:
                del self._counts_by_caller[caller]

    def _release_batch(self) -> None:
        polled = list(islice(self._batch_waiters.items(), _MAX_POLLED_BATCH_CALLS))
        for waiter, _ in polled:
            self._batch_waiters[waiter] = self._batch_waiters.pop(waiter)
        candidates = chain(self._waiters.items(), polled)
        ready = (w for w, is_ready in candidates if not w.done() and is_ready())
        batch = list(islice(ready, self._batch_size))
        for waiter in batch:
            waiter.set_result(None)
        is_batch_full = len(batch) == self._batch_size
        self._batch_size = 2 * self._batch_size if is_batch_full else _INITIAL_BATCH_SIZE
        loop = asyncio.get_running_loop()
        self._timer = (
            loop.call_later(_TICK_SECONDS, self._release_batch) if self.waiting_count else None
        )
