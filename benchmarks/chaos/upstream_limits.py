"""Models of an upstream's quota, and of a processor that thrashes beyond its capacity."""

import asyncio
import math
import time
from collections import deque
from typing import Literal

# How an upstream reports its quota. The values also appear in the table's row titles.
QuotaSignal = Literal[
    "a bare 429",
    "429 with `Retry-After`",
    "503 with `Retry-After`",
    "`RateLimit`",
    "`X-RateLimit-*`",
]


class Quota:
    """Allows `limit` calls in any window of 1 s. Rejected calls do not count."""

    def __init__(self, limit, signal):
        self._limit, self._signal, self._call_times = limit, signal, deque()

    def try_acquire(self):
        if is_allowed := self._count_remaining() > 0:
            self._call_times.append(time.monotonic())
        return is_allowed

    def build_rejection(self):
        """Returns the status and headers for a call that exceeds the quota."""
        headers = {"Retry-After": "1"} if "Retry-After" in self._signal else {}
        return 503 if self._signal.startswith("503") else 429, headers

    def build_headers(self):
        """Returns the headers for every response, rejections included."""
        remaining = self._count_remaining()
        match self._signal:
            case "`RateLimit`":
                return {
                    "RateLimit-Policy": f'"default";q={self._limit};w=1',
                    "RateLimit": f'"default";r={remaining};t=1',
                }
            case "`X-RateLimit-*`":
                return {
                    "X-RateLimit-Limit": str(self._limit),
                    "X-RateLimit-Remaining": str(remaining),
                    "X-RateLimit-Reset": str(math.ceil(time.time() + 1)),
                }
        return {}

    def _count_remaining(self):
        while self._call_times and time.monotonic() - self._call_times[0] >= 1:
            self._call_times.popleft()
        return self._limit - len(self._call_times)


class ThrashingProcessor:
    """Shares `capacity` among all jobs. At 4 times the capacity, total throughput is halved."""

    def __init__(self, capacity):
        self._capacity, self._remaining_seconds = capacity, {}
        self._speed, self._update_time, self._timer = 1.0, 0.0, None

    async def run_job(self, seconds):
        """`seconds` is the job's duration at or below the capacity."""
        self._apply_progress()
        finished = asyncio.Event()
        self._remaining_seconds[finished] = seconds
        self._schedule_completion()
        await finished.wait()

    def _apply_progress(self):
        now = asyncio.get_running_loop().time()
        progress, self._update_time = self._speed * (now - self._update_time), now
        for finished in list(self._remaining_seconds):
            self._remaining_seconds[finished] -= progress
            if self._remaining_seconds[finished] < 1e-3:
                del self._remaining_seconds[finished]
                finished.set()

    def _schedule_completion(self):
        if self._timer:
            self._timer.cancel()
        if self._remaining_seconds:
            self._speed = min(self._capacity / len(self._remaining_seconds), 1) ** 1.5
            delay = min(self._remaining_seconds.values()) / self._speed
            self._timer = asyncio.get_running_loop().call_later(delay, self._complete_jobs)

    def _complete_jobs(self):
        self._apply_progress()
        self._schedule_completion()
