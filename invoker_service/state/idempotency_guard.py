"""Restricts a mesh to one idempotency store, so that no idempotency key runs once per store.

An invoker claims keys only while it has a lease on its store in the registry, which grants none
while a lease on another store exists. A store that loses records gets a new id, and so counts as
another store: each invoker restores its own claims there before it releases its old lease. Registry
writes run in the background. A call waits for one only after such a loss.
"""

import asyncio
import contextlib
import itertools
import logging
import secrets
import time
from datetime import UTC, datetime

from msgspec.structs import replace

from invoker_service.context import Clock
from invoker_service.state import (
    KEY_TTL_SECONDS,
    IdempotencyRecord,
    IdentifiedIdempotencyStore,
    RestoringError,
    StoreIdentity,
)
from invoker_service.state.claim_journal import ClaimJournal
from mesh_core.encoding.jsonio import encode
from mesh_core.errors import MeshError, UnavailableError
from mesh_core.interfaces import idempotency_lease
from mesh_core.interfaces.idempotency_lease import IdempotencyLease, decode_idempotency_lease
from mesh_core.interfaces.registry import ChangeSet, Kind, Record, Ref, Registry
from mesh_core.runtime.asyncio_tasks import cancel_tasks, wait_for_event

log = logging.getLogger(__name__)

RENEWAL_SECONDS = 600
# How long running invokers have to restore their claims after a loss of records.
RESTORE_SECONDS = 5.0
# How long calls wait for the restore before they are rejected.
_RESTORE_TIMEOUT_SECONDS = RESTORE_SECONDS + 3
_RESTORE_BATCH_SIZE = 16
_POLL_SECONDS = 0.2
_REGISTRY_TIMEOUT_SECONDS = 3.0
_RETRY_SECONDS = 2.0
_MAX_CLOCK_SKEW_SECONDS = 60

_CONFLICT_MESSAGE = (
    "This mesh's idempotency records are in a store that this invoker does not use, or were lost. "
    "An admin must start every invoker with the same --redis URL, or accept the loss with "
    "`tu accept idempotency-store`."
)
_TASK_CONFLICT_MESSAGE = f"Tasks are stored beside the idempotency records. {_CONFLICT_MESSAGE}"


class IdempotencyGuard:
    """Implements `IdempotencyStore` over `store`. `apply` must receive the registry's changes."""

    def __init__(
        self, store: IdentifiedIdempotencyStore, registry: Registry, wall_clock: Clock = time.time
    ) -> None:
        self._store, self._registry, self._wall_clock = store, registry, wall_clock
        self._name_prefix = f"{idempotency_lease.NAME_PREFIX}{secrets.token_hex(8)}-"
        self._journal = ClaimJournal()
        self._leases: dict[str, IdempotencyLease] = {}
        self._identity: StoreIdentity | None = None
        # This process's lease on `_identity`, as last written.
        self._active_lease: IdempotencyLease | None = None
        self._conflicts: list[IdempotencyLease] = []
        self._error = "This invoker has not yet registered its idempotency store."
        # The Unix time at which each replaced store at this process's address was detected.
        self._lost_at: dict[str, float] = {}
        self._next_write_at = self._restoring_until = self._last_task_use = 0.0
        self._sync_requested = asyncio.Event()
        self._write_lock = asyncio.Lock()
        self._tasks: list[asyncio.Task[None]] = []

    async def claim(self, key: str, arguments: str) -> IdempotencyRecord | None:
        if not (active_lease := self._active_lease):
            if self._wall_clock() < self._restoring_until:
                raise RestoringError
            raise UnavailableError(_CONFLICT_MESSAGE if self._conflicts else self._error)
        existing_record = await self._store.claim(key, arguments, active_lease.store_id)
        if existing_record is None:
            self._journal.add(key, arguments, self._wall_clock())
            if not self._active_lease or self._active_lease.store_id != active_lease.store_id:
                # The journal may already have been restored to a new store, without this claim.
                await self.release(key)
                raise RestoringError
            if not active_lease.has_records:
                self._sync_requested.set()
        return existing_record

    async def renew(self, key: str) -> None:
        self._journal.touch(key, self._wall_clock())
        await self._store.renew(key)

    async def finish(self, key: str, outcome: bytes) -> None:
        self._journal.touch(key, self._wall_clock())
        await self._store.finish(key, outcome)

    async def release(self, key: str) -> None:
        self._journal.remove(key)
        await self._store.release(key)

    def check_lease(self) -> None:
        """Raises `UnavailableError` unless this invoker uses the mesh's stores."""
        if not self._active_lease:
            raise UnavailableError(_TASK_CONFLICT_MESSAGE if self._conflicts else self._error)

    def record_use(self) -> None:
        """Retains the lease for as long as a record that is written now, such as a task's."""
        self._last_task_use = self._wall_clock()
        if self._active_lease and not self._active_lease.has_records:
            self._sync_requested.set()

    @property
    def _last_use(self) -> float:
        return max(self._journal.last_use, self._last_task_use)

    def get_alert(self) -> str:
        """Returns why calls with an idempotency key are rejected. Its details are for admins."""
        message = self._error
        if self._conflicts and self._identity:
            lease = max(self._conflicts, key=lambda lease: lease.expires)
            expiry = datetime.fromtimestamp(lease.expires, UTC)
            message = (
                f"{_CONFLICT_MESSAGE} This invoker uses {self._identity.location}, and the records "
                f"were written to {lease.url}, where they expire by {expiry:%Y-%m-%d %H:%M} UTC."
            )
            if lease.store_id == self._identity.store_id:
                message += (
                    " This file is a copy of the original. It is complete if it was copied after "
                    "the last invoker that used the original had stopped or been killed."
                )
        return message and f"Calls with an idempotency key are rejected. {message}"

    def apply(self, changes: ChangeSet) -> None:
        """A `RegistryWatcher` listener."""
        leases = {} if changes.reset else dict(self._leases)
        for ref in changes.deletes:
            if ref.kind is Kind.LEASE:
                leases.pop(ref.name, None)
        for record in changes.puts:
            if idempotency_lease.is_idempotency_lease(record.kind, record.name):
                lease = leases[record.name] = decode_idempotency_lease(record.spec)
                counts = self._store.claim_counts
                counts[lease.store_id] = max(counts[lease.store_id], lease.claim_count)
        if leases != self._leases:
            self._leases, self._next_write_at = leases, 0.0
            self._find_conflicts()
            self._sync_requested.set()

    async def start(self) -> None:
        """Returns after the first attempt to get a lease."""
        await self._synchronize()
        self._tasks.append(asyncio.create_task(self._run_sync_loop()))

    async def close(self) -> None:
        # A cancelled write could still commit, after the release below.
        async with self._write_lock:
            await cancel_tasks(self._tasks)
        active_lease, self._active_lease, self._tasks = self._active_lease, None, []
        if active_lease:
            with contextlib.suppress(MeshError):
                await self._release_lease(active_lease, self._last_use)
        await self._store.close()

    async def _run_sync_loop(self) -> None:
        logged_alert = ""
        while True:
            if (alert := self.get_alert()) != logged_alert:
                log.warning("%s", alert or "Calls with an idempotency key are accepted again.")
                logged_alert = alert
            await wait_for_event(self._sync_requested, _POLL_SECONDS)
            self._sync_requested.clear()
            await self._synchronize()

    async def _synchronize(self) -> None:
        try:
            identity = await self._store.read_identity()
            if identity != self._identity:
                await self._switch_store(identity)
        except UnavailableError as error:
            self._error = str(error)
            return
        self._find_conflicts()
        try:
            if self._wall_clock() >= self._next_write_at:
                await self._update_leases(identity)
        except MeshError as error:
            self._error = f"This invoker cannot register its idempotency store. {error}"
        if self._active_lease:
            self._error = ""

    async def _switch_store(self, identity: StoreIdentity) -> None:
        """Restores claims without their outcomes, so a retry gets `outcome_unknown`."""
        if self._identity:
            now = self._wall_clock()
            # Only progress extends the timeout, since each poll retries a failed restore.
            if self._active_lease:
                self._restoring_until = now + _RESTORE_TIMEOUT_SECONDS
            self._active_lease, self._error = None, str(RestoringError())
            since = max(now - KEY_TTL_SECONDS, identity.intact_until - _MAX_CLOCK_SKEW_SECONDS)
            claims = self._journal.list_claims(since)
            for batch in itertools.batched(claims, _RESTORE_BATCH_SIZE, strict=False):
                await asyncio.gather(*(self._store.claim(*c, identity.store_id) for c in batch))
                self._restoring_until = self._wall_clock() + _RESTORE_TIMEOUT_SECONDS
            self._lost_at[self._identity.store_id] = now
            message = "%s lost idempotency records. This invoker restored its %d keys."
            log.warning(message, identity.location, len(claims))
        self._lost_at.pop(identity.store_id, None)
        self._identity, self._next_write_at = identity, 0.0

    def _find_conflicts(self) -> None:
        if self._identity:
            now, own_lease = self._wall_clock(), self._build_lease(self._identity)
            own_name = self._name_prefix + own_lease.store_id
            self._conflicts = [
                lease
                for name, lease in self._leases.items()
                if name != own_name and lease.expires > now and lease.conflicts_with(own_lease)
            ]
            if self._conflicts:
                self._active_lease = None

    async def _update_leases(self, identity: StoreIdentity) -> None:
        """Performs at most one pending write. Its change event triggers the next update."""
        now, own_lease = self._wall_clock(), self._build_lease(identity)
        name = self._name_prefix + identity.store_id
        for other_name, lease in self._leases.items():
            if other_name.startswith(self._name_prefix) and other_name != name:
                last_use = self._journal.last_evicted_use
                if lease.expires > last_use + KEY_TTL_SECONDS:
                    return await self._release_lease(lease, last_use)
        obsolete_names = [n for n, lease in self._leases.items() if self._is_obsolete(lease, now)]
        active_lease = self._active_lease
        is_current = (
            active_lease is not None
            and name in self._leases
            and self._leases[name].file_id == own_lease.file_id
            and active_lease.has_records == own_lease.has_records
            and own_lease.expires - active_lease.expires < RENEWAL_SECONDS
        )
        if not (is_current or self._conflicts):
            # A killed invoker's `file_id` would reject the file after a later move, so a starting
            # invoker clears it in the other leases. A running invoker then rewrites its own.
            puts = {
                other_name: replace(lease, file_id="")
                for other_name, lease in self._leases.items()
                if not active_lease and lease.file_id and other_name not in obsolete_names
            }
            deletes = [other_name for other_name in obsolete_names if other_name != name]
            await self._write_leases(puts | {name: own_lease}, *deletes)
            self._active_lease = own_lease
            self._find_conflicts()
        elif obsolete_names:
            await self._write_leases({}, *obsolete_names)
        return None

    def _is_obsolete(self, lease: IdempotencyLease, now: float) -> bool:
        """Whether `lease` has expired, or is for a lost store and covers no lost record."""
        if self._identity and now > self._lost_at.get(lease.store_id, now) + RESTORE_SECONDS:
            last_use = lease.expires - KEY_TTL_SECONDS
            if not lease.has_records or last_use < self._identity.intact_until:
                return True
        return lease.expires <= now

    def _build_lease(self, identity: StoreIdentity) -> IdempotencyLease:
        now = self._wall_clock()
        return IdempotencyLease(
            upstream="",
            url=identity.location,
            expires=now + 2 * RENEWAL_SECONDS + KEY_TTL_SECONDS,
            store_id=identity.store_id,
            file_id=identity.file_id,
            has_records=self._last_use + KEY_TTL_SECONDS > now,
            claim_count=self._store.claim_counts[identity.store_id],
        )

    async def _release_lease(self, lease: IdempotencyLease, last_use: float) -> None:
        """Shortens `lease` to the TTL of a record last used at the Unix time `last_use`."""
        name, expires = self._name_prefix + lease.store_id, last_use + KEY_TTL_SECONDS
        if expires > self._wall_clock():
            count = self._store.claim_counts[lease.store_id]
            lease = replace(lease, expires=expires, file_id="", has_records=True, claim_count=count)
            await self._write_leases({name: lease})
        else:
            await self._write_leases({}, name)

    async def _write_leases(self, leases: dict[str, IdempotencyLease], *deletes: str) -> None:
        self._next_write_at = self._wall_clock() + _RETRY_SECONDS
        puts = [Record(Kind.LEASE, name, encode(lease)) for name, lease in leases.items()]
        try:
            async with self._write_lock, asyncio.timeout(_REGISTRY_TIMEOUT_SECONDS):
                await self._registry.apply(puts, [Ref(Kind.LEASE, name) for name in deletes])
        except TimeoutError:
            message = f"The registry did not respond within {_REGISTRY_TIMEOUT_SECONDS:g} s."
            raise UnavailableError(message) from None
