"""Watches a registry as a service does, and records what it receives."""

import asyncio

from mesh_core.auth.api_keys import ApiKeyStore
from mesh_core.interfaces.registry import Kind
from mesh_core.interfaces.registry_watcher import RegistryWatcher


class ChangeRecorder:
    """`history` has every change set, and `tools` the current tool records by name."""

    def __init__(self, registry):
        self.history, self.tools, self.key_store = [], {}, ApiKeyStore()
        self.watcher = RegistryWatcher(registry, self._record_changes, self.key_store.apply)

    async def __aenter__(self):
        self._task = asyncio.create_task(self.watcher.run())
        await self.watcher.ready.wait()
        return self

    async def __aexit__(self, *_):
        self._task.cancel()

    def _record_changes(self, changes):
        self.history.append(changes)
        deleted_names = self.tools if changes.reset else {ref.name for ref in changes.deletes}
        self.tools = {name: r for name, r in self.tools.items() if name not in deleted_names}
        self.tools |= {r.name: r for r in changes.puts if r.kind is Kind.TOOL}
