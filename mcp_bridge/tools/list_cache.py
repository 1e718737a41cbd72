"""Caches each principal's tool list until the invoker's version changes."""

import asyncio
import contextlib
import logging
import time
from collections.abc import AsyncIterator
from dataclasses import dataclass, field
from weakref import WeakValueDictionary

from cachetools import LRUCache

from mcp_bridge.tools.definitions import ToolDefinition
from mesh_core.encoding import jsonio
from mesh_core.errors import MeshError, UnavailableError
from mesh_core.interfaces.invoker import Invoker
from mesh_core.limits import MAX_TOOLS
from mesh_core.model.call import Call
from mesh_core.model.principal import Principal
from mesh_core.model.tool import ToolConfig
from mesh_core.model.tool_names import get_portable_name
from mesh_core.telemetry import metrics

log = logging.getLogger(__name__)

_RETRY_DELAY_SECONDS = 0.5
_FETCH_TIMEOUT_SECONDS = 30.0
# The maximum wait for the invoker when a fallback, such as a stale list, is available.
_LOOKUP_TIMEOUT_SECONDS = 2.0


def _get_refetch_time() -> float:
    return time.monotonic() + _RETRY_DELAY_SECONDS


@dataclass(slots=True)
class CachedToolList:
    # None until the first fetch completes.
    version: str | None
    # By portable name.
    tools: dict[str, ToolDefinition]
    refetch_at: float = field(default_factory=_get_refetch_time)


class ToolListCache:
    def __init__(self, invoker: Invoker, *, portable: bool) -> None:
        self._invoker = invoker
        self._portable = portable
        self._tool_lists = LRUCache[Principal, CachedToolList](
            10 * MAX_TOOLS, lambda entry: len(entry.tools) + 100
        )
        self._fetch_tasks: dict[Principal, asyncio.Task[CachedToolList | MeshError]] = {}
        # Lists share `ToolDefinition` objects across principals and versions.
        self._definitions = WeakValueDictionary[str, ToolDefinition]()
        self._is_watching = False
        self.version = ""
        # Set, and replaced, when the version changes.
        self.change_event = asyncio.Event()

    @contextlib.asynccontextmanager
    async def watch_versions(self) -> AsyncIterator[None]:
        self.change_event = asyncio.Event()
        metrics.register_dependency("bridge", "invoker", lambda: self._is_watching)
        task = asyncio.create_task(self._run_watcher())
        try:
            # Lets an in-process invoker yield its version before any client subscribes.
            await asyncio.sleep(0)
            yield
        finally:
            self._is_watching = False
            for pending_task in (task, *self._fetch_tasks.values()):
                pending_task.cancel()
            await asyncio.wait([task])
            self._fetch_tasks.clear()

    async def get_tool_list(self, principal: Principal) -> CachedToolList:
        """Returns the current list, or a stale one if the invoker is down. Raises `MeshError`."""
        entry = self._tool_lists.get(principal)
        if entry and entry.version is None:
            entry = None
        if entry and self._is_watching and entry.version == self.version:
            return entry
        # A fetch that is already in flight may return a list from before the latest change.
        for _ in range(2):
            version = self.version
            was_in_flight = principal in self._fetch_tasks
            fetch_task = self._start_fetch(principal)
            await asyncio.wait([fetch_task], timeout=_LOOKUP_TIMEOUT_SECONDS if entry else None)
            result = fetch_task.result() if fetch_task.done() else None
            is_outdated = isinstance(result, CachedToolList) and result.version != version
            if not (was_in_flight and is_outdated):
                break
        if isinstance(result, CachedToolList):
            return result
        if entry and (result is None or isinstance(result, UnavailableError)):
            return entry
        raise result or UnavailableError("The invoker did not respond. Try again.")

    async def find_tool(self, call: Call) -> ToolDefinition | None:
        """Waits only for the first fetch for `call.principal`."""
        principal = call.principal
        if (entry := self._tool_lists.get(principal)) is None:
            await asyncio.wait([self._start_fetch(principal)], timeout=get_lookup_timeout(call))
            entry = self._tool_lists.setdefault(principal, CachedToolList(None, {}))
        elif entry.version != self.version and time.monotonic() > entry.refetch_at:
            entry.refetch_at = _get_refetch_time()
            self._start_fetch(principal)
        return entry.tools.get(call.tool) or entry.tools.get(get_portable_name(call.tool))

    async def _run_watcher(self) -> None:
        while True:
            try:
                async for version in self._invoker.watch_versions():
                    self._is_watching = True
                    if version != self.version:
                        self.change_event.set()
                        self.version, self.change_event = version, asyncio.Event()
            except MeshError as error:
                if self._is_watching:
                    log.warning("Cannot watch the invoker's version; retrying. %s", error)
            self._is_watching = False
            await asyncio.sleep(_RETRY_DELAY_SECONDS)

    def _start_fetch(self, principal: Principal) -> asyncio.Task[CachedToolList | MeshError]:
        if principal not in self._fetch_tasks:
            self._fetch_tasks[principal] = asyncio.create_task(self._fetch_tool_list(principal))
        return self._fetch_tasks[principal]

    async def _fetch_tool_list(self, principal: Principal) -> CachedToolList | MeshError:
        try:
            async with asyncio.timeout(_FETCH_TIMEOUT_SECONDS):
                response = await self._invoker.list(principal)
            tools = {tool.name: tool for tool in map(self._get_definition, response.tools)}
            tool_list = self._tool_lists[principal] = CachedToolList(response.version, tools)
            return tool_list
        except TimeoutError:
            return UnavailableError("Listing the invoker's tools timed out. Try again.")
        except MeshError as error:
            return error
        finally:
            self._fetch_tasks.pop(principal, None)

    def _get_definition(self, config: ToolConfig) -> ToolDefinition:
        definition = self._definitions.get(config["name"])
        if definition is None or not _is_same_json(definition.config, config):
            definition = ToolDefinition(config, portable=self._portable)
            self._definitions[config["name"]] = definition
        return definition


def get_lookup_timeout(call: Call) -> float:
    """Returns the lookup timeout in seconds: at most half of the time until `call.deadline`."""
    if call.deadline is None:
        return _LOOKUP_TIMEOUT_SECONDS
    return min((call.deadline - time.monotonic()) / 2, _LOOKUP_TIMEOUT_SECONDS)


def _is_same_json(left: ToolConfig, right: ToolConfig) -> bool:
    # `==` treats 1, 1.0 and True as equal.
    return left is right or jsonio.encode(left) == jsonio.encode(right)
