"""This invoker's lease on its tasks, and what it may conclude from the store's timestamps."""

import asyncio
import math
import secrets
import time

from invoker_service.state.tasks import LEASE_SECONDS, TaskStore


class TaskLease:
    """Uses the wall clock, which unlike the monotonic one also advances during a system suspend."""

    def __init__(self, store: TaskStore, seconds: float = LEASE_SECONDS) -> None:
        self.runner = secrets.token_hex(8)
        self.seconds = seconds
        self.renewal_seconds = seconds / 10
        # The store's epoch, as last read. Empty before the first read.
        self.epoch = ""
        # Whether the last poll of the store succeeded.
        self.is_store_up = False
        self._store = store
        self._term = 0
        self._renewed_at = self._polled_at = -math.inf
        self._polling_since = math.inf
        self._renewal_lock = asyncio.Lock()

    def get_term(self) -> int | None:
        """Returns None if the lease has expired. No other invoker takes a task within one term."""
        return self._term if 0 <= time.time() - self._renewed_at < self.seconds else None

    @property
    def is_expiry_trusted(self) -> bool:
        """An outage of the store expires every lease, so live runners need time to renew."""
        now, grace_seconds = time.time(), 3 * self.renewal_seconds
        return self._polling_since + grace_seconds < now < self._polled_at + grace_seconds

    def record_poll(self, epoch: str) -> None:
        is_recent = 0 <= (now := time.time()) - self._polled_at < self.seconds / 2
        if not (self.is_store_up and is_recent and epoch == self.epoch):
            self._polling_since = now
        self.epoch, self.is_store_up, self._polled_at = epoch, True, now

    async def renew(self) -> None:
        """Does nothing just after a renewal. Raises `UnavailableError`."""
        async with self._renewal_lock:
            if not 0 <= (now := time.time()) - self._renewed_at < self.renewal_seconds:
                await self._store.renew_lease(self.runner, self.seconds)
                self._term += self.get_term() is None
                self._renewed_at = now
