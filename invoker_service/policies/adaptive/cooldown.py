"""Delays the reuse of a rejected call's permit.

A rejection takes no time, so one excess permit would otherwise fail every queued call in turn.
"""

import asyncio
from collections import deque

from invoker_service.policies.fair_semaphore import FairSemaphore
from mesh_core.runtime.backoff import compute_backoff

_INITIAL_SECONDS = 0.25
_MAX_SECONDS = 8.0


class PermitCooldown:
    def __init__(self, semaphore: FairSemaphore) -> None:
        self._semaphore = semaphore
        # The caller and tool of each permit, which still counts as theirs.
        self.permits: deque[tuple[str, str]] = deque()
        self._timer: asyncio.TimerHandle | None = None
        self._timeout_count = 0

    def release_permit(self, caller: str, tool: str, *, is_rejected: bool) -> None:
        # With no other call in flight, the cause was not the concurrency.
        if is_rejected and self._semaphore.acquired_count > len(self.permits) + 1:
            self.permits.append((caller, tool))
            if self._timer is None:
                delay = compute_backoff(self._timeout_count, _INITIAL_SECONDS, _MAX_SECONDS)
                self._timer = asyncio.get_running_loop().call_later(delay, self._on_timeout)
            return
        is_last = self._semaphore.acquired_count == len(self.permits) + 1
        self._semaphore.release(caller, tool)
        self._timeout_count = 0
        if self.permits:
            # The call that ended has made room, though perhaps only for one other.
            self._release_permits(len(self.permits) if is_last else (len(self.permits) + 1) // 2)

    def _on_timeout(self) -> None:
        self._timeout_count += 1
        self._release_permits(len(self.permits))

    def _release_permits(self, count: int) -> None:
        for _ in range(count):
            self._semaphore.release(*self.permits.popleft())
        if self._timer and not self.permits:
            self._timer.cancel()
            self._timer = None
