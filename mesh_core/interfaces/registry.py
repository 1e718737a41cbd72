"""The registry's protocol: a revisioned store of JSON objects that can be watched."""

from collections.abc import AsyncIterator, Callable, Sequence
from enum import StrEnum
from typing import NamedTuple, Protocol

import msgspec


class Kind(StrEnum):
    UPSTREAM = "upstream"  # an `UpstreamSpec`
    TOOL = "tool"  # a ToolUniverse tool config
    KEY = "key"  # an `ApiKey`
    MANIFEST = "manifest"  # a `Manifest`, under its upstream's name and deleted with it
    LEASE = "lease"  # a `Lease`
    PUBLICATION = "publication"  # a published tool, under its UUID


class Ref(msgspec.Struct, frozen=True):
    kind: Kind
    name: str


class Record(msgspec.Struct, frozen=True):
    kind: Kind
    name: str
    # JSON.
    spec: bytes
    # The revision of the last write that changed the record. Ignored in `apply`.
    revision: int = 0


class ApplyResult(msgspec.Struct, frozen=True):
    revision: int
    # The records that changed. A no-op write does not create a revision.
    changed: Sequence[Ref] = ()


class WatchPosition(NamedTuple):
    """The arguments with which `Registry.watch` resumes. See `ChangeSet` for the fields."""

    revision: int = 0
    store_id: str = ""
    config_timestamp: int = 0


class ChangeSet(msgspec.Struct, frozen=True):
    """The changes between two revisions. With `reset`, `puts` is a full snapshot."""

    revision: int
    # Revisions of different stores cannot be compared.
    store_id: str = ""
    reset: bool = False
    puts: Sequence[Record] = ()
    deletes: Sequence[Ref] = ()
    # Time of the last admin write, in Unix microseconds, or 0. Comparable across stores.
    config_timestamp: int = 0

    @property
    def position(self) -> WatchPosition:
        return WatchPosition(self.revision, self.store_id, self.config_timestamp)

    def apply_to[T](
        self, table: dict[str, T], kind: Kind, parse: Callable[[Record], T | None]
    ) -> None:
        """Updates `table` with the records of `kind`, omitting those that `parse` maps to None."""
        if self.reset:
            table.clear()
        for ref in self.deletes:
            if ref.kind is kind:
                table.pop(ref.name, None)
        for record in self.puts:
            if record.kind is kind:
                if (value := parse(record)) is None:
                    table.pop(record.name, None)
                else:
                    table[record.name] = value


class Registry(Protocol):
    """Implemented by the service and by its gRPC client. Failures are `MeshError`s."""

    async def apply(
        self,
        puts: Sequence[Record] = (),
        deletes: Sequence[Ref] = (),
        *,
        if_revision: int | None = None,
    ) -> ApplyResult:
        """Writes atomically. Raises `ConflictError` if the revision exceeds `if_revision`."""

    async def accept(self) -> ApplyResult:
        """Records an admin write, so that watchers accept the store's current state."""

    async def get(self, kind: Kind, name: str) -> Record | None: ...

    async def list(self, kind: Kind) -> Sequence[Record]:
        """Returns all records of `kind`, sorted by name."""

    def watch(
        self, revision: int = 0, store_id: str = "", config_timestamp: int | None = None
    ) -> AsyncIterator[ChangeSet]:
        """Immediately yields the changes after `revision`, even if empty, then each later change.

        The first item is a reset if the watch cannot resume from `revision`. Raises
        `StaleStoreError` if the store's config is older than `config_timestamp`.
        """

    async def close(self) -> None: ...
