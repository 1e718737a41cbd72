"""The revisioned store, on SQLite or PostgreSQL. Every method is blocking and thread-safe."""

import time
import zlib
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import AbstractContextManager
from enum import Enum, auto

import sqlalchemy as sa
from sqlalchemy import Connection

from mesh_core.errors import ConflictError, NotFoundError, StaleStoreError, TooLargeError
from mesh_core.interfaces.idempotency_lease import NAME_PREFIX, is_idempotency_lease
from mesh_core.interfaces.registry import ApplyResult, ChangeSet, Kind, Record, Ref, WatchPosition
from mesh_core.limits import MAX_TOOLS
from registry_service import schema, validation
from registry_service.database import RESTORE_HINT, Database
from registry_service.permissions import is_service_change
from registry_service.schema import config_writes, head, objects
from registry_service.validation import DELETED, Write

# The number of deletions retained for watches. A watch that has missed more is reset.
MAX_TOMBSTONES = 10_000
# Below every database's limit on the number of parameters in one statement.
_MAX_IN_PARAMS = 200

# Receives each object of a write with its stored and new specs, and raises to reject the write.
WriteAuthorizer = Callable[[Ref, bytes | None, bytes | None], None] | None

_Specs = dict[Ref, bytes | None]

_KINDS = {kind.value: kind for kind in Kind}
_SELECT_RECORDS = sa.select(*objects.c["kind", "name", "spec", "revision", "checksum"])
_IS_LIVE = objects.c.spec.is_not(None)
_IS_IDEMPOTENCY_LEASE = (objects.c.kind == Kind.LEASE) & objects.c.name.startswith(NAME_PREFIX)


class Writer(Enum):
    """Determines whether a write makes watchers adopt a database that is blank or was restored."""

    # Sets the config timestamp to now, unless a service could have made the same change.
    ADMIN = auto()
    # Config files that a server applies at each start, even unattended. Adds 1 to the timestamp.
    STARTUP = auto()
    # Leaves the timestamp unchanged.
    SERVICE = auto()


class Store:
    def __init__(self, database: Database) -> None:
        self.database = database
        self.created_database = False
        self._is_open = False

    def open(self) -> None:
        """Creates or migrates the database if necessary. Safe to call from concurrent processes."""
        if self._is_open:
            return
        self.database.create()
        with self.database.begin_transaction() as connection:
            version = self._check_schema_version(connection)
        if version != schema.VERSION:
            with self.database.begin_transaction(write=True) as connection:
                version = self._check_schema_version(connection)
                if not version:
                    schema.create_tables(connection)
                elif version != schema.VERSION:
                    schema.upgrade_schema(connection)
            self.created_database |= not version
        self._is_open = True

    def get_position(self) -> WatchPosition:
        with self._begin_transaction() as connection:
            return self._read_position(connection)

    def get(self, kind: Kind, name: str) -> Record | None:
        if not validation.is_valid_name(name):
            return None
        query = _SELECT_RECORDS.where(objects.c.kind == kind, objects.c.name == name, _IS_LIVE)
        with self._begin_transaction() as connection:
            return next(iter(self._read_records(connection, query)), None)

    def list(self, kind: Kind, after: str = "", limit: int | None = None) -> Sequence[Record]:
        query = _SELECT_RECORDS.where(objects.c.kind == kind, objects.c.name > after, _IS_LIVE)
        with self._begin_transaction() as connection:
            return self._read_records(connection, query.order_by(objects.c.name).limit(limit))

    def get_changes_since(self, revision: int, store_id: str, timestamp: int | None) -> ChangeSet:
        with self._begin_transaction() as connection:
            position = self._read_position(connection)
            is_same_store = store_id == position.store_id if store_id else revision > 0
            if timestamp is not None:
                if position.config_timestamp < timestamp:
                    condition = "is blank or older than the config in use"
                    raise self.database.build_stale_error(condition)
                # A restored database reuses revision numbers for different writes.
                last_revision = min(revision, position.revision)
                is_same_store &= _read_config_timestamp(connection, last_revision) == timestamp
            purged_revision = connection.execute(sa.select(head.c.horizon)).scalar_one()
            reset = not (is_same_store and purged_revision <= revision <= position.revision)
            query = _SELECT_RECORDS.where(_IS_LIVE if reset else objects.c.revision > revision)
            rows = self._read_records(connection, query)
        puts = sorted((row for row in rows if row.spec), key=lambda row: (row.revision, row.name))
        deletes = [Ref(row.kind, row.name) for row in rows if not row.spec]
        revision, store_id, timestamp = position
        return ChangeSet(revision, store_id, reset, puts, deletes, timestamp)

    def accept(self, min_timestamp: int) -> ApplyResult:
        """Creates a revision whose config timestamp is above `min_timestamp`."""
        self._create_if_blank()
        with self._begin_transaction(write=True) as connection:
            self._check_schema_version(connection)
            position = self._read_position(connection)
            _save_rows(connection, {}, set(), position.revision + 1)
            timestamp = max(time.time_ns() // 1000, min_timestamp + 1)
            _record_config_write(connection, position, timestamp)
            return ApplyResult(position.revision + 1)

    def apply(
        self, write: Write, if_revision: int | None, authorizer: WriteAuthorizer, writer: Writer
    ) -> ApplyResult:
        if writer is Writer.ADMIN and (not write or _is_config_change(write, {})):
            self._create_if_blank()
        with self._begin_transaction(write=True) as connection:
            # A newer release may have migrated the database since this one opened it.
            self._check_schema_version(connection)
            position = self._read_position(connection)
            revision = position.revision
            if if_revision is not None and if_revision != revision:
                change = f"from revision {if_revision} to {revision}"
                raise ConflictError(f"The registry changed concurrently, {change}. Try again.")
            stored_specs = _read_stored_specs(connection, write)
            if authorizer:
                for ref, entry in write.items():
                    authorizer(ref, stored_specs.get(ref), entry.spec)
            changes = {ref: new for ref, new in write.items() if new.spec != stored_specs.get(ref)}
            if not changes:
                return ApplyResult(revision)
            orphans = _find_orphans(connection, write, stored_specs)
            changes |= dict.fromkeys(orphans, DELETED)
            _save_rows(connection, changes, {*stored_specs, *orphans}, revision + 1)
            if writer is not Writer.SERVICE and _is_config_change(changes, stored_specs):
                timestamp = time.time_ns() // 1000 if writer is Writer.ADMIN else 0
                _record_config_write(connection, position, timestamp)
            # Validate the state after the write; an exception rolls back the transaction.
            self._check_constraints(connection, write)
            if DELETED in changes.values():
                _purge_old_tombstones(connection)
            return ApplyResult(revision + 1, tuple(changes))

    def _create_if_blank(self) -> None:
        """For admin writes only: new tables would make a restore in progress fail."""
        try:
            self.get_position()
        except StaleStoreError:
            self._is_open = False
            self.open()

    def _begin_transaction(self, *, write: bool = False) -> AbstractContextManager[Connection]:
        self.open()
        return self.database.begin_transaction(write=write)

    def _check_schema_version(self, connection: Connection) -> str:
        version = schema.read_stored_version(connection)
        if version > schema.VERSION:
            versions = f"schema {version}; this one supports {schema.VERSION}"
            cause = f"a newer release wrote it ({versions}). Upgrade tooluniverse-mesh."
            raise self.database.build_unavailable_error(cause)
        return version

    def _read_position(self, connection: Connection) -> WatchPosition:
        # A dump loads its tables by name, so the version arrives after all other rows.
        if schema.read_version_row(connection) < schema.VERSION:
            raise self.database.build_stale_error("is partly restored, or from an older release")
        store_id, revision, _ = connection.execute(sa.select(head)).one()
        return WatchPosition(revision, store_id, _read_config_timestamp(connection, revision))

    def _read_records(self, connection: Connection, query: sa.Executable) -> Sequence[Record]:
        """A tombstone is a record with an empty spec."""
        records = []
        for kind, name, spec, revision, checksum in connection.execute(query).all():
            has_valid_type = isinstance(spec, bytes | None)
            if not has_valid_type or checksum != _compute_checksum(kind, name, spec):
                cause = f"a stored object is corrupt. {RESTORE_HINT}"
                raise self.database.build_unavailable_error(cause)
            records.append(Record(_KINDS[kind], name, spec or b"", revision))
        return records

    def _check_constraints(self, connection: Connection, write: Write) -> None:
        """Checks the constraints that involve several objects."""

        def read_specs(condition: sa.ColumnElement[bool]) -> Iterator[bytes]:
            query = _SELECT_RECORDS.where(condition, _IS_LIVE)
            return (record.spec for record in self._read_records(connection, query))

        kinds = {ref.kind for ref, entry in write.items() if entry.spec}
        if Kind.UPSTREAM in kinds:
            validation.check_upstreams(read_specs(objects.c.kind == Kind.UPSTREAM))
        if Kind.KEY in kinds:
            validation.check_keys(read_specs(objects.c.kind == Kind.KEY))
        for ref, entry in write.items():
            if entry.spec and is_idempotency_lease(ref.kind, ref.name):
                validation.check_idempotency_lease(entry.spec, read_specs(_IS_IDEMPOTENCY_LEASE))
        _check_parents(connection, write)
        if any(entry.tools for entry in write.values()):
            _check_tool_limit(connection)


def _read_config_timestamp(connection: Connection, revision: int) -> int:
    query = sa.select(config_writes.c.timestamp).where(config_writes.c.revision <= revision)
    return connection.scalar(query.order_by(config_writes.c.revision.desc()).limit(1)) or 0


def _is_config_change(write: Write, specs: _Specs) -> bool:
    return not all(is_service_change(ref, specs.get(ref), new.spec) for ref, new in write.items())


def _record_config_write(connection: Connection, previous: WatchPosition, timestamp: int) -> None:
    timestamp = max(timestamp, previous.config_timestamp + 1)
    insert = config_writes.insert().values(revision=previous.revision + 1, timestamp=timestamp)
    connection.execute(insert)


def _compute_checksum(kind: str, name: str, spec: bytes | None) -> int:
    return zlib.crc32(spec or b"", zlib.crc32(f"{kind}/{name}".encode()))


def _build_name_filter(column: sa.Column[str], names: Collection[str]) -> sa.ColumnElement[bool]:
    """Filters `column` by `names`. Above `_MAX_IN_PARAMS`, one full scan is faster."""
    return column.in_(names) if len(names) <= _MAX_IN_PARAMS else column.is_not(None)


def _read_stored_specs(connection: Connection, refs: Collection[Ref]) -> _Specs:
    """Maps a tombstone to None, and omits an object that has no row."""
    stored_specs: _Specs = {}
    for kind in {ref.kind for ref in refs}:
        names = {ref.name for ref in refs if ref.kind is kind}
        query = sa.select(objects.c.name, objects.c.spec).where(objects.c.kind == kind)
        rows = connection.execute(query.where(_build_name_filter(objects.c.name, names)))
        stored_specs |= {Ref(kind, name): spec for name, spec in rows if name in names}
    return stored_specs


def _find_orphans(connection: Connection, write: Write, stored_specs: _Specs) -> list[Ref]:
    """Returns the dependents of upstreams that `write` deletes or assigns to another owner."""

    def get_owner(spec: bytes | None) -> str | None:
        return validation.decode_upstream(spec).owner if spec else None

    owners = {ref: get_owner(s) for ref, s in stored_specs.items() if ref.kind is Kind.UPSTREAM}
    upstreams = {ref.name for ref, owner in owners.items() if owner != get_owner(write[ref].spec)}
    if not upstreams:
        return []
    query = sa.select(objects.c.kind, objects.c.name, objects.c.upstream)
    rows = connection.execute(query.where(_build_name_filter(objects.c.upstream, upstreams)))
    children = (Ref(_KINDS[kind], name) for kind, name, upstream in rows if upstream in upstreams)
    return [ref for ref in children if ref not in write]


def _save_rows(connection: Connection, write: Write, old_refs: set[Ref], revision: int) -> None:
    inserts, updates = [], []
    for ref, entry in write.items():
        checksum = _compute_checksum(ref.kind, ref.name, entry.spec)
        row = entry._asdict() | {"revision": revision, "checksum": checksum}
        if ref in old_refs:
            updates.append(row | {"match_kind": ref.kind.value, "match_name": ref.name})
        else:
            inserts.append(row | {"kind": ref.kind.value, "name": ref.name})
    if inserts:
        connection.execute(objects.insert(), inserts)
    if updates:
        update = objects.update().where(objects.c.kind == sa.bindparam("match_kind"))
        connection.execute(update.where(objects.c.name == sa.bindparam("match_name")), updates)
    connection.execute(head.update().values(revision=revision))


def _check_parents(connection: Connection, write: Write) -> None:
    parents = {Ref(Kind.UPSTREAM, e.upstream): ref for ref, e in write.items() if e.upstream}
    stored_specs = _read_stored_specs(connection, parents)
    for parent, child in parents.items():
        if not stored_specs.get(parent):
            message = f"There is no upstream {parent.name!r} for this {child.kind}. Add it first."
            raise NotFoundError(message)


def _check_tool_limit(connection: Connection) -> None:
    tool_count = connection.scalar(sa.select(sa.func.sum(objects.c.tools))) or 0
    if tool_count > MAX_TOOLS:
        message = f"The mesh would have {tool_count:,} tools; the limit is {MAX_TOOLS:,}."
        raise TooLargeError(f"{message} Delete unused tools or upstreams.")


def _purge_old_tombstones(connection: Connection) -> None:
    query = sa.select(objects.c.revision).where(~_IS_LIVE).order_by(objects.c.revision.desc())
    if cutoff := connection.scalar(query.offset(MAX_TOMBSTONES).limit(1)):
        connection.execute(objects.delete().where(~_IS_LIVE, objects.c.revision <= cutoff))
        connection.execute(head.update().values(horizon=cutoff))
