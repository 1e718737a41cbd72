"""The stores, clocks and limiters that every policy chain is built from."""

from dataclasses import dataclass
from random import Random

from cachetools import LRUCache

from invoker_service.catalog.snapshot import ConfigSnapshot
from invoker_service.context import Clock
from invoker_service.observer import Observer
from invoker_service.pipeline.rate_limit_builder import RateLimitBuilder
from invoker_service.policies.quota import QuotaQueue
from invoker_service.policies.single_flight import SingleFlight
from invoker_service.state import CacheStore, PolicyStores
from mesh_core.model.policy import RateLimit


@dataclass
class PipelineResources:
    """State that all policy chains of one invoker share."""

    stores: PolicyStores[CacheStore]
    observer: Observer
    # For `use_cache` on a tool with no cache policy. None means no expiry.
    default_ttl: float | None
    snapshot: ConfigSnapshot
    clock: Clock
    wall_clock: Clock
    random: Random

    def __post_init__(self) -> None:
        self.single_flight = SingleFlight()
        # These outlive the policy chains, so that a config change does not reset a rate limit.
        self.rate_limits = RateLimitBuilder(self.stores, self.snapshot, self.observer, self.clock)
        self._quota_queues = LRUCache[tuple[str, RateLimit], QuotaQueue](100_000)

    def get_quota_queue(self, caller_id: str, limit: RateLimit) -> QuotaQueue:
        if (key := (caller_id, limit)) not in self._quota_queues:
            limiter = self.stores.create_limiter(f"key:{caller_id}", limit)
            self._quota_queues[key] = QuotaQueue(limiter)
        return self._quota_queues[key]
