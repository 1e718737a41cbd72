"""The policy stores of an invoker without Redis."""

import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from invoker_service.context import Clock
from invoker_service.state import PolicyStores
from invoker_service.state.local_cache import LocalCache
from invoker_service.state.local_idempotency import LocalIdempotencyStore
from invoker_service.state.local_rate_limit import LocalLimiter, LocalRetryAfterStore
from mesh_core.runtime.data_directory import get_data_directory
lazy from invoker_service.state.local_tasks import LocalTaskStore


@dataclass
class LocalStores(PolicyStores[LocalCache]):
    def open_task_store(self, record_use: Callable[[], None]) -> LocalTaskStore:
        return LocalTaskStore(get_data_directory() / "tasks.db", record_use)

    async def close(self) -> None:
        await self.idempotency.close()
        if self.cache.database:
            self.cache.database.close()


def create_local_stores(
    cache_path: Path | None = None, max_entries: int | None = None, clock: Clock = time.monotonic
) -> LocalStores:
    """Opens no file until a call needs it."""
    cache, retry_after_store = LocalCache(cache_path, max_entries), LocalRetryAfterStore(clock)
    idempotency = LocalIdempotencyStore(get_data_directory() / "idempotency.db")
    return LocalStores(cache, idempotency, retry_after_store, lambda _, limit: LocalLimiter(limit))
