"""A semaphore with a bounded queue, served round-robin by caller and then by tool."""

import asyncio
import math
from collections import OrderedDict

from invoker_service.policies.permit_reserve import PermitReserve
from mesh_core.limits import MAX_QUEUED_CALLS

type _Waiter = asyncio.Future[bool]

# The waiters that are served newest first after a queued call is abandoned.
_LIFO_COUNT = 16
# The calls of one caller's batches in a queue. Those of all callers may be twice as many.
MAX_QUEUED_BATCH_CALLS = 16 * MAX_QUEUED_CALLS


class _CallerQueue:
    def __init__(self, is_batch: bool) -> None:
        self.is_batch = is_batch
        # In round-robin order.
        self.by_tool: dict[str, OrderedDict[_Waiter, None]] = {}
        self.size = 0
        self.lifo_count = 0


class FairSemaphore:
    """With a `reserve`, `release` needs the `caller` and `tool` that acquired the permit."""

    def __init__(self, size: int, reserve: PermitReserve | None = None) -> None:
        # Any thread may set it. Queued waiters are woken at the next `acquire` or `release`.
        self.size = size
        self.reserve = reserve
        self.acquired_count = 0
        self.queued_count = 0
        # The part of `queued_count` that has its own bound, and is never evicted.
        self.batch_count = 0
        # When a holder last made progress. Set by the policy that knows what progress is.
        self.progressed_at = -math.inf
        # By caller, in round-robin order.
        self._queues: dict[str, _CallerQueue] = {}

    def try_acquire(self, caller: str = "", tool: str = "") -> bool:
        if self.queued_count or not self._has_free_permit():
            return False
        self._record_acquire(caller, tool)
        return True

    def count_waiters_ahead(self, caller: str) -> int:
        """Returns the number of waiters that would be served before a new one from `caller`."""
        round_count = self.count_waiters(caller) + 1
        return sum(min(queue.size, round_count) for queue in self._queues.values())

    async def acquire(self, caller: str, tool: str = "", *, is_batch: bool = False) -> bool:
        """Waits for a permit. Returns False if the queue is full for `caller` and `tool`."""
        if self.try_acquire(caller, tool):
            return True
        if not self._try_reserve_space(caller, tool, is_batch):
            return False
        waiter: _Waiter = asyncio.get_running_loop().create_future()
        queue = self._queues.get(caller) or self._queues.setdefault(caller, _CallerQueue(is_batch))
        queue.by_tool.setdefault(tool, OrderedDict())[waiter] = None
        queue.size += 1
        self.queued_count += 1
        self.batch_count += queue.is_batch
        self.wake_waiters()
        self._lend_permits(caller, tool)
        try:
            return await waiter
        except asyncio.CancelledError:
            self._remove_waiter(caller, tool, waiter)
            if waiter.done() and not waiter.cancelled() and waiter.result():
                self.release(caller, tool)
            raise

    def release(self, caller: str = "", tool: str = "") -> None:
        self.acquired_count -= 1
        reserve = self.reserve
        borrowed_count = reserve.borrowed_count if reserve else 0
        if reserve:
            reserve.record_release(caller, tool)
        if not self._queues:
            return
        self.wake_waiters()
        if reserve and reserve.borrowed_count < borrowed_count:
            for key in [(c, t) for c, queue in self._queues.items() for t in queue.by_tool]:
                self._lend_permits(*key)

    def prefer_newest(self, caller: str) -> None:
        """For when calls expire in the queue: its oldest would expire while they run, too."""
        if queue := self._queues.get(caller):
            queue.lifo_count = _LIFO_COUNT

    def wake_waiters(self) -> None:
        while self._queues and self._has_free_permit():
            caller = next(iter(self._queues))
            queue = self._queues[caller] = self._queues.pop(caller)
            tool = next(iter(queue.by_tool))
            queue.by_tool[tool] = queue.by_tool.pop(tool)
            if waiter := self._pop_waiter(caller, tool):
                self._record_acquire(caller, tool)
                waiter.set_result(True)

    def _lend_permits(self, caller: str, tool: str) -> None:
        while self.reserve and (queue := self._queues.get(caller)) and tool in queue.by_tool:
            if not self.reserve.try_borrow(caller, tool):
                return
            self._record_acquire(caller, tool)
            if waiter := self._pop_waiter(caller, tool):
                waiter.set_result(True)
            else:
                self.acquired_count -= 1
                self.reserve.record_release(caller, tool)

    def _has_free_permit(self) -> bool:
        return (
            self.acquired_count - (self.reserve.borrowed_count if self.reserve else 0) < self.size
        )

    def _record_acquire(self, caller: str, tool: str) -> None:
        self.acquired_count += 1
        if self.reserve:
            self.reserve.record_acquire(caller, tool)

    def _pop_waiter(self, caller: str, tool: str) -> _Waiter | None:
        """Returns None for a waiter that was cancelled."""
        queue = self._queues[caller]
        waiters = queue.by_tool[tool]
        waiter = next(reversed(waiters) if queue.lifo_count > 0 else iter(waiters))
        queue.lifo_count -= 1
        self._remove_waiter(caller, tool, waiter)
        return None if waiter.done() else waiter

    def count_waiters(self, caller: str) -> int:
        return queue.size if (queue := self._queues.get(caller)) else 0

    def _try_reserve_space(self, caller: str, tool: str, is_batch: bool) -> bool:
        if is_batch:
            return self.count_waiters(caller) < 2 * MAX_QUEUED_BATCH_CALLS - self.batch_count
        has_space = self.queued_count - self.batch_count < MAX_QUEUED_CALLS
        return has_space or self._evict_waiter(caller, tool)

    def _evict_waiter(self, caller: str, tool: str) -> bool:
        """Rejects the newest waiter of the longest queue, unless the new one's own is as long."""
        callers = (name for name, queue in self._queues.items() if not queue.is_batch)
        victim = max(callers, key=self.count_waiters)
        if self.count_waiters(victim) <= self.count_waiters(caller) + 1:
            victim = caller
        by_tool = self._queues[victim].by_tool if victim in self._queues else {}
        victim_tool = max(by_tool, key=lambda name: len(by_tool[name]), default=tool)
        waiters = by_tool.get(victim_tool, OrderedDict())
        if victim == caller and len(waiters) <= len(by_tool.get(tool, ())) + 1:
            return False
        waiter = next(reversed(waiters))
        self._remove_waiter(victim, victim_tool, waiter)
        if not waiter.done():
            waiter.set_result(False)
        return True

    def _remove_waiter(self, caller: str, tool: str, waiter: _Waiter) -> None:
        queue = self._queues.get(caller)
        if queue is None or waiter not in (waiters := queue.by_tool.get(tool, OrderedDict())):
            return
        del waiters[waiter]
        queue.size -= 1
        self.queued_count -= 1
        self.batch_count -= queue.is_batch
        if not waiters:
            del queue.by_tool[tool]
        if not queue.size:
            del self._queues[caller]
