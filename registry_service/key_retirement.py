"""Revokes a replaced service key once the rollout that replaces it has reached every service.

Each replica writes a heartbeat to the key's record while it, or a service that watches it, uses
that key. Any replica revokes a key whose heartbeat has stopped.
"""

import asyncio
import logging
import time
from collections import Counter
from collections.abc import Callable

from msgspec.structs import replace

from mesh_core.errors import ConflictError, MeshError
from mesh_core.interfaces.registry import ChangeSet, Kind
from mesh_core.model.principal import Role
from registry_service.bootstrap import StoredKey, list_keys
from registry_service.service import RegistryService
from registry_service.store import Writer

log = logging.getLogger(__name__)

CHECK_INTERVAL_SECONDS = 1.0
# Checks are counted instead of seconds, so that a database outage revokes nothing.
MAX_UNUSED_CHECKS = 10


class KeyRetirement:
    def __init__(self, registry: RegistryService, is_in_use: Callable[[str], bool]) -> None:
        """`is_in_use` takes an API key's digest."""
        self._registry = registry.bind_writer(Writer.SERVICE)
        self._is_in_use = is_in_use
        self._unused_checks: Counter[tuple[str, float]] = Counter()
        self._keys_changed = asyncio.Event()

    def apply(self, changes: ChangeSet) -> None:
        """A `RegistryWatcher` listener."""
        if any(record.kind is Kind.KEY for record in changes.puts):
            self._keys_changed.set()

    async def run(self) -> None:
        """Runs until cancelled."""
        while True:
            await self._keys_changed.wait()
            self._keys_changed.clear()
            try:
                if not await self._check_keys():
                    continue
            except ConflictError:
                pass
            except MeshError:
                self._unused_checks.clear()
            self._keys_changed.set()
            await asyncio.sleep(CHECK_INTERVAL_SECONDS)

    async def _check_keys(self) -> bool:
        """Returns whether any key is retiring."""
        revision = await self._registry.get_revision()
        keys = [key for key in await list_keys(self._registry) if key.role is Role.SERVICE]
        valid_keys = [key for key in keys if key.is_bootstrap and not key.revoked]
        retiring_keys = [key for key in valid_keys if key.retiring_heartbeat]
        # If the successor is revoked, the rotation was abandoned.
        if len(retiring_keys) in (0, len(valid_keys)):
            self._unused_checks.clear()
            return False
        if updated_keys := [update for key in retiring_keys if (update := self._get_update(key))]:
            puts = [key.to_record() for key in updated_keys]
            await self._registry.apply(puts, if_revision=revision)
        for key in updated_keys:
            if key.revoked:
                log.info("Revoked the replaced service key %r, which no service uses.", key.name)
        return True

    def _get_update(self, key: StoredKey) -> StoredKey | None:
        if self._is_in_use(key.digest):
            return replace(key, retiring_heartbeat=time.time())
        self._unused_checks[key.digest, key.retiring_heartbeat] += 1
        if self._unused_checks[key.digest, key.retiring_heartbeat] >= MAX_UNUSED_CHECKS:
            return replace(key, revoked=True)
        return None
