"""Registers this bridge's tunnels as leases for invokers, and deletes expired leases."""

import asyncio
import contextlib
import logging
import time

import msgspec

from mesh_core.encoding.jsonio import encode
from mesh_core.errors import MeshError
from mesh_core.interfaces.registry import ChangeSet, Kind, Record, Ref, Registry
from mesh_core.model.upstream import Lease
from mesh_core.runtime.asyncio_tasks import wait_for_event
from mesh_core.sharing.index import SharingIndex

log = logging.getLogger(__name__)

LEASE_SECONDS = 30.0
_RETRY_DELAY_SECONDS = 1.0


class LeaseRenewer:
    """Writes in the background, so a slow or failed registry neither blocks nor closes tunnels."""

    def __init__(self, registry: Registry, index: SharingIndex, site: str, ttl: float) -> None:
        self._registry = registry
        self._sharing_index = index
        # A tunnel's endpoint is this URL plus its id. Empty if this bridge accepts no tunnels.
        self.base_url = ""
        self._site = site
        self._ttl_seconds = ttl
        # Computer names by tunnel id, which is also the name of the lease.
        self._computers: dict[str, str] = {}
        self._dirty_ids: set[str] = set()
        self._wakeup = asyncio.Event()
        self._write_lock = asyncio.Lock()
        self._last_expired_ids: set[str] = set()

    def acquire(self, tunnel_id: str, computer: str) -> None:
        self._computers[tunnel_id] = computer
        self._schedule_write({tunnel_id})

    def release(self, tunnel_id: str) -> None:
        if self._computers.pop(tunnel_id, None):
            self._schedule_write({tunnel_id})

    def apply(self, changes: ChangeSet) -> None:
        """Restores wrongly deleted leases, and deletes those of this URL's previous process."""
        deleted_ids = {ref.name for ref in changes.deletes if ref.kind is Kind.LEASE}
        self._schedule_write(deleted_ids & self._computers.keys())
        if changes.reset and self.base_url:
            leases = self._sharing_index.leases.items()
            local_ids = {name for name, lease in leases if lease.url.startswith(self.base_url)}
            self._schedule_write(local_ids ^ self._computers.keys())

    async def flush(self) -> None:
        """Writes the pending changes, with a short timeout. Ignores errors."""
        with contextlib.suppress(MeshError, TimeoutError):
            async with asyncio.timeout(2 * _RETRY_DELAY_SECONDS):
                await self._write_leases()

    async def run(self) -> None:
        """Runs until cancelled."""
        renew_at, is_failing = 0.0, False
        while True:
            self._wakeup.clear()
            try:
                if time.monotonic() >= renew_at:
                    abandoned_ids = await self._find_abandoned_leases()
                    self._dirty_ids |= abandoned_ids | self._computers.keys()
                    renew_at = time.monotonic() + self._ttl_seconds / 3
                await self._write_leases()
            except MeshError as error:
                if not is_failing:
                    log.warning("Cannot write tunnel leases; the tunnels stay open. %s", error)
                is_failing, self._last_expired_ids = True, set()
                await asyncio.sleep(_RETRY_DELAY_SECONDS)
                continue
            is_failing = False
            await wait_for_event(self._wakeup, renew_at - time.monotonic())

    def _schedule_write(self, tunnel_ids: set[str]) -> None:
        if tunnel_ids:
            self._dirty_ids |= tunnel_ids
            self._wakeup.set()

    async def _write_leases(self) -> None:
        async with self._write_lock:
            names, self._dirty_ids = self._dirty_ids, set()
            if not names:
                return
            puts = [self._build_record(name) for name in names if name in self._computers]
            deletes = [Ref(Kind.LEASE, name) for name in names if name not in self._computers]
            try:
                await self._registry.apply(puts, deletes)
            except MeshError, asyncio.CancelledError:
                self._schedule_write(names)
                raise

    def _build_record(self, tunnel_id: str) -> Record:
        url, expires = self.base_url + tunnel_id, time.time() + self._ttl_seconds
        lease = Lease(self._computers[tunnel_id], url, expires, self._site)
        return Record(Kind.LEASE, tunnel_id, encode(lease))

    async def _find_abandoned_leases(self) -> set[str]:
        """Returns the leases that were expired in two consecutive successful checks.

        After a registry outage every lease has expired, and its owner needs time to renew it.
        """
        now, expired_ids = time.time(), set()
        if any(lease.expires < now for lease in self._sharing_index.leases.values()):
            for record in await self._registry.list(Kind.LEASE):
                if msgspec.json.decode(record.spec, type=Lease).expires < now:
                    expired_ids.add(record.name)
        abandoned_ids, self._last_expired_ids = expired_ids & self._last_expired_ids, expired_ids
        return abandoned_ids
