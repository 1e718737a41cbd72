"""Stores for the policies' state: per process (`local`) or shared by replicas (`redis`)."""

from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Generic, NamedTuple, Protocol, TypeVar

from mesh_core.errors import UnavailableError
from mesh_core.model.policy import RateLimit
lazy from invoker_service.state.tasks import TaskStore

# How long an idempotency record is retained after its call ends.
KEY_TTL_SECONDS = 24 * 3600
# The owner of a pending record is considered failed after this long without a renewal.
OWNER_TIMEOUT_SECONDS = 5.0


class RestoringError(UnavailableError):
    """The claim failed, and can be retried within seconds."""

    def __init__(self) -> None:
        super().__init__("The idempotency store lost records, which the invokers are restoring.")


class Limiter(Protocol):
    async def try_acquire(self) -> bool: ...

    async def acquire(self) -> None: ...


class RetryAfterStore(Protocol):
    def is_empty(self) -> bool: ...

    def get_remaining_seconds(self, scopes: Sequence[str]) -> float:
        """Returns the longest remaining `Retry-After` delay of any of `scopes`."""

    def extend(self, scopes: Sequence[str], seconds: float) -> None: ...


class CacheStore(Protocol):
    """Never raises: a storage error counts as a cache miss."""

    async def get(self, key: str) -> bytes | None: ...

    async def put(self, key: str, data: bytes, retention_seconds: float | None) -> None: ...


class IdempotencyRecord(NamedTuple):
    """An earlier call's claim on an idempotency key. `arguments` is their digest."""

    arguments: str
    # None while the call is pending.
    outcome: bytes | None
    # The time since the owner's last renewal.
    idle_seconds: float

    @property
    def is_owner_alive(self) -> bool:
        return self.idle_seconds < OWNER_TIMEOUT_SECONDS


class IdempotencyStore(Protocol):
    """Stores idempotency records. Each method raises `UnavailableError` if its write fails."""

    async def claim(self, key: str, arguments: str) -> IdempotencyRecord | None:
        """Returns the existing record for `key`, or stores a pending one and returns None."""

    async def renew(self, key: str) -> None:
        """Renews a claim, or takes over one whose owner has failed."""

    async def finish(self, key: str, outcome: bytes) -> None: ...

    async def release(self, key: str) -> None: ...

    async def close(self) -> None: ...


class StoreIdentity(NamedTuple):
    # Random. Regenerated whenever a loss of records is detected.
    store_id: str
    # For error messages. Contains no password.
    location: str
    # Distinguishes a copy of a file from the original.
    file_id: str = ""
    # Records from before this Unix time survived the loss that led to `store_id`.
    intact_until: float = 0.0


class IdentifiedIdempotencyStore(IdempotencyStore, Protocol):
    # The highest known claim count, by store id. A store with a lower count gets a new id.
    claim_counts: Counter[str]

    async def read_identity(self) -> StoreIdentity: ...

    async def claim(self, key: str, arguments: str, store_id: str = "") -> IdempotencyRecord | None:
        """Raises `RestoringError` if `store_id` is set and is not this store's id."""


# Only `idempotency` is ever reassigned, which inferred variance cannot express.
CacheT = TypeVar("CacheT", bound=CacheStore, covariant=True)


@dataclass
class PolicyStores(ABC, Generic[CacheT]):  # noqa: UP046
    cache: CacheT
    idempotency: IdempotencyStore
    retry_after_store: RetryAfterStore
    create_limiter: Callable[[str, RateLimit], Limiter]

    @abstractmethod
    def open_task_store(self, record_use: Callable[[], None]) -> TaskStore:
        """A store that other invokers may not share calls `record_use` on each write."""

    def start(self) -> None:
        """Runs on the event loop before a server accepts calls."""

    async def close(self) -> None: ...
