"""The task store's protocol. A store holds opaque records, and replaces them by compare-and-swap.

Each unfinished task names its runner: the invoker process that runs it, under one lease for all of
its tasks.
"""

from collections.abc import Mapping, Sequence
from typing import NamedTuple, Protocol

from mesh_core.errors import MeshError, UnavailableError

# Another invoker recovers a runner's tasks after this long without a renewal.
LEASE_SECONDS = 10.0
# The `runner` of a task that was handed over.
NO_RUNNER = ""
# The most tasks that one `collect_orphans` returns, and the most that it deletes.
COLLECTION_BATCH_SIZE = 500


class TaskUsage(NamedTuple):
    unfinished_count: int
    task_count: int
    byte_count: int


class TaskLimits(NamedTuple):
    per_principal: TaskUsage
    total: TaskUsage


class TaskLimitError(MeshError):
    """A write would exceed a limit, and nothing was written."""

    def __init__(self, index: int, cause: str = "") -> None:
        """`index` is into the concatenation of `per_principal` and `total`."""
        super().__init__("The task store is full.")
        # Set if the limit is the store's own, and not one of `TaskLimits`.
        self.cause = cause
        self.is_total, self.field_index = divmod(index, len(TaskUsage._fields))


class EpochChangedError(UnavailableError):
    def __init__(self) -> None:
        super().__init__("The task store was restarted or replaced. Try again.")


class TaskWrite(NamedTuple):
    task_id: str
    principal_id: str
    # The record to replace. Empty if the task must not exist.
    expected: bytes
    record: bytes
    runner: str
    # The Unix time at which to delete the task. 0 while it is unfinished.
    expires_at: float
    # The call, or once the task has ended its outcome. None keeps the stored payload.
    payload: bytes | None
    # Applies only to the parts of the usage that this write increases.
    limits: TaskLimits | None


class TaskChanges(NamedTuple):
    # Changes whenever the store may have lost writes.
    epoch: str
    # Increases with each write, within an epoch.
    sequence: int
    task_ids: Sequence[str]


class TaskStore(Protocol):
    """Each method raises `UnavailableError` if the store cannot be used."""

    async def write(self, write: TaskWrite, epoch: str) -> bytes:
        """Returns the record that is stored afterwards, which is empty if there is none.

        Raises `TaskLimitError`, or `EpochChangedError` unless `epoch` is current or empty.
        """

    async def read_record(self, task_id: str) -> bytes:
        """Returns `b""` for an unknown `task_id`."""

    async def read_payload(self, task_id: str) -> bytes: ...

    async def list_records(self, principal_id: str) -> Sequence[bytes]: ...

    async def read_changes(self, since: int | None) -> TaskChanges:
        """Lists the tasks written after the sequence number `since`, or none for None."""

    async def renew_lease(self, runner: str, seconds: float) -> None: ...

    async def collect_orphans(self, runner: str, *, is_expiry_trusted: bool) -> Mapping[str, str]:
        """Deletes expired tasks, and returns the unfinished ones that `runner` should take over.

        These are the tasks with `NO_RUNNER`, and if `is_expiry_trusted` those of other runners
        with no current lease. The result maps each task's id to its runner.
        """

    async def list_unfinished(self, runner: str) -> Sequence[str]: ...

    async def close(self) -> None: ...
