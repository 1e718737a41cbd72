"""The lease that identifies an invoker's idempotency store. The registry allows one store."""

import msgspec

from mesh_core.interfaces.registry import Kind
from mesh_core.model.upstream import Lease

NAME_PREFIX = "idempotency-"


class IdempotencyLease(Lease, frozen=True, kw_only=True):
    """A lease with no upstream. `url` locates the store; `expires` is after its records expire."""

    store_id: str
    # Distinguishes a file from its copies. Empty once the invoker may have stopped using it.
    file_id: str = ""
    # Set asynchronously after the first record, so False does not imply that the store is empty.
    has_records: bool = False
    # A lower bound on the store's claim count. A lower count indicates a rollback.
    claim_count: int = 0

    def conflicts_with(self, other: IdempotencyLease) -> bool:
        is_copy = bool(self.file_id and other.file_id) and self.file_id != other.file_id
        return self.store_id != other.store_id or is_copy


def is_idempotency_lease(kind: Kind, name: str) -> bool:
    return kind is Kind.LEASE and name.startswith(NAME_PREFIX)


decode_idempotency_lease = msgspec.json.Decoder(IdempotencyLease).decode
