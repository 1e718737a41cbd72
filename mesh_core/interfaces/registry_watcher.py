"""Watches the registry for a service, and reconnects after an outage."""

import asyncio
import logging
from collections.abc import Callable

from mesh_core.errors import MeshError, StaleStoreError
from mesh_core.interfaces.registry import ChangeSet, Registry, WatchPosition

log = logging.getLogger(__name__)

Listener = Callable[[ChangeSet], None]
_RETRY_DELAY_SECONDS = 0.5


class RegistryWatcher:
    """Delivers each `ChangeSet` to `listeners`, in order and exactly once."""

    def __init__(self, registry: Registry, *listeners: Listener) -> None:
        self._registry = registry
        self._listeners = listeners
        self._position = WatchPosition()
        self.connected = False
        # The `StaleStoreError` message while the last valid config is retained, or empty.
        self.alert = ""
        # Set by the first snapshot and never cleared: the last valid config stays in use.
        self.ready = asyncio.Event()

    @property
    def revision(self) -> int:
        return self._position.revision

    async def run(self) -> None:
        """Runs until cancelled."""
        last_logged_error = ""
        while True:
            try:
                async for changes in self._registry.watch(*self._position):
                    self._deliver_changes(changes)
                    last_logged_error = ""
            except MeshError as error:
                if isinstance(error, StaleStoreError):
                    self.alert = str(error)
                if str(error) != last_logged_error:
                    last_logged_error = str(error)
                    log.warning("Cannot watch the registry; retrying. %s", error)
            self.connected = False
            await asyncio.sleep(_RETRY_DELAY_SECONDS)

    def _deliver_changes(self, changes: ChangeSet) -> None:
        for listener in self._listeners:
            listener(changes)
        self._position = changes.position
        if self.alert:
            log.warning("Resumed watching the registry from revision %d.", self.revision)
        self.connected, self.alert = True, ""
        self.ready.set()
