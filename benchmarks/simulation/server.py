"""How one replica spends its capacity. The model is event-driven, with a single timer."""

import asyncio
import heapq
import itertools
from collections import deque


class Server:
    """Runs jobs in virtual time: the seconds of work that a running job has received.

    With n jobs above `capacity`, they share the processors, and total throughput is
    `(capacity / n) ** thrash_exponent` of the maximum. With `queues`, the excess waits in FIFO
    order instead.
    """

    def __init__(self, capacity, *, queues=False, thrash_exponent=0.0, ignores_cancellation=False):
        self.capacity = capacity
        self._queues, self._thrash_exponent = queues, thrash_exponent
        self._ignores_cancellation = ignores_cancellation
        self._loop = asyncio.get_running_loop()
        self._running = []  # a heap of (virtual finish time, sequence number, future)
        self._waiting = deque()  # (work, future)
        self._sequence = itertools.count()
        self._virtual_time, self._speed, self._updated_at = 0.0, 1.0, self._loop.time()
        self._timer = None

    @property
    def job_count(self):
        return len(self._running) + len(self._waiting)

    async def run_job(self, work):
        """Returns True after `work` seconds of processor time, or False if the job is dropped."""
        job = (work, future := self._loop.create_future())
        self._waiting.append(job)
        self._reschedule()
        try:
            return await future
        except asyncio.CancelledError:
            if not self._ignores_cancellation:
                self._remove_job(job)
            raise

    def set_capacity(self, capacity):
        self.capacity = capacity
        self._reschedule()

    def drop_jobs(self):
        for *_, future in (*self._running, *self._waiting):
            if not future.done():
                future.set_result(False)
        self._running.clear()
        self._waiting.clear()
        self._reschedule()

    def _remove_job(self, job):
        if job in self._waiting:
            self._waiting.remove(job)
            return
        self._running = [entry for entry in self._running if entry[-1] is not job[-1]]
        heapq.heapify(self._running)
        self._reschedule()

    def _finish_job(self):
        future = heapq.heappop(self._running)[-1]
        if not future.done():
            future.set_result(True)
        self._reschedule()

    def _reschedule(self):
        now, running = self._loop.time(), self._running
        self._virtual_time += (now - self._updated_at) * self._speed
        self._updated_at = now
        while self._waiting and (not self._queues or len(running) < self.capacity):
            work, future = self._waiting.popleft()
            heapq.heappush(running, (self._virtual_time + work, next(self._sequence), future))
        self._speed = 1.0
        if len(running) > self.capacity and not self._queues:
            self._speed = (self.capacity / len(running)) ** (1 + self._thrash_exponent)
        if self._timer:
            self._timer.cancel()
        if running:
            delay = (running[0][0] - self._virtual_time) / self._speed
            self._timer = self._loop.call_at(now + delay, self._finish_job)
