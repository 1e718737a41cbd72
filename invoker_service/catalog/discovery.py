"""Discovers upstreams' tools, refreshes the manifests, and stores them in the registry."""

import asyncio
import logging
from collections.abc import Callable

from msgspec.structs import replace

from invoker_service.catalog.manifest_reader import read_manifest
from invoker_service.catalog.snapshot import ConfigSnapshot
from invoker_service.catalog.upstream import Endpoint, Upstream
from invoker_service.schemas.validator import SchemaValidator
from mesh_core.encoding.jsonio import JsonObject, encode
from mesh_core.errors import ConfigError, MeshError, UnavailableError
from mesh_core.interfaces.registry import Kind, Record, Registry
from mesh_core.model.upstream import Manifest
from mesh_core.runtime.asyncio_tasks import cancel_tasks, wait_for_event
from mesh_core.runtime.backoff import compute_backoff

log = logging.getLogger(__name__)

# Polling interval, for upstreams that send no change notifications.
_REFRESH_INTERVAL_SECONDS = 60.0
_INITIAL_BACKOFF_SECONDS = 0.5
_MAX_BACKOFF_SECONDS = 5.0
# Minimum interval between two discoveries, so that a notification flood cannot saturate the CPU.
_MIN_INTERVAL_SECONDS = 0.1
_INTERVAL_PER_TOOL_SECONDS = 0.0002


class Discovery:
    """Runs one task per upstream, so that a slow upstream does not block the others."""

    def __init__(
        self, snapshot: ConfigSnapshot, get_registry: Callable[[], Registry | None]
    ) -> None:
        self._snapshot, self._get_registry = snapshot, get_registry
        self._tasks: dict[Upstream, asyncio.Task[str]] = {}
        self._watchers: dict[Upstream, asyncio.Task[None]] = {}
        self._refresh_events: dict[Upstream, asyncio.Event] = {}
        self._last_endpoints: dict[Upstream, tuple[Endpoint, ...]] = {}
        self._unsaved_upstreams: set[Upstream] = set()

    async def discover(self, upstream: Upstream) -> str:
        """Runs one discovery, shared by concurrent callers. Returns the error message, or ""."""
        if upstream not in self._tasks:
            task = self._tasks[upstream] = asyncio.create_task(self._refresh_manifest(upstream))
            task.add_done_callback(lambda _: self._tasks.pop(upstream))
        return await asyncio.shield(self._tasks[upstream])

    def request_refresh(self, upstream: Upstream) -> None:
        if refresh_event := self._refresh_events.get(upstream):
            refresh_event.set()

    def sync_watchers(self) -> None:
        """Starts and cancels watcher tasks to match the snapshot's upstreams."""
        current_upstreams = set(self._snapshot.upstreams.values())
        for upstream in self._watchers.keys() - current_upstreams:
            self._watchers.pop(upstream).cancel()
            del self._refresh_events[upstream], self._last_endpoints[upstream]
            self._unsaved_upstreams.discard(upstream)
        for upstream in current_upstreams:
            if upstream not in self._watchers:
                self._refresh_events[upstream] = asyncio.Event()
                self._watchers[upstream] = asyncio.create_task(self._watch_upstream(upstream))
            elif upstream.endpoints and upstream.endpoints != self._last_endpoints[upstream]:
                self.request_refresh(upstream)
            self._last_endpoints[upstream] = upstream.endpoints

    async def close(self) -> None:
        await cancel_tasks([*self._watchers.values(), *self._tasks.values()])

    async def _watch_upstream(self, upstream: Upstream) -> None:
        refresh_event, failure_count = self._refresh_events[upstream], 0
        if not upstream.should_discover:
            await refresh_event.wait()
        while True:
            refresh_event.clear()
            # Polling a subprocess would prevent it from reaching its idle timeout.
            interval = None if upstream.spec.command else _REFRESH_INTERVAL_SECONDS
            has_failed = await self.discover(upstream) or upstream in self._unsaved_upstreams
            # A page or an optional list may fail permanently while the tools still work.
            if has_failed or (upstream.manifest and upstream.manifest.interrupted):
                maximum = _MAX_BACKOFF_SECONDS if has_failed else _REFRESH_INTERVAL_SECONDS
                interval = compute_backoff(failure_count, _INITIAL_BACKOFF_SECONDS, maximum)
                failure_count += 1
            else:
                failure_count = 0
            tool_count = len(upstream.manifest.tools) if upstream.manifest else 0
            await asyncio.sleep(_MIN_INTERVAL_SECONDS + tool_count * _INTERVAL_PER_TOOL_SECONDS)
            await wait_for_event(refresh_event, interval)

    async def _refresh_manifest(self, upstream: Upstream) -> str:
        source = upstream.spec.source
        try:
            listing = await read_manifest(upstream)
        except MeshError as error:
            if (message := str(error)) != upstream.discovery_error:
                log.info("%s", message)
            upstream.discovery_error = message
            return message
        manifest = await asyncio.to_thread(_validate_manifest, listing, source, upstream.manifest)
        if manifest != upstream.manifest:
            self._snapshot.set_manifest(upstream, manifest)
            self._unsaved_upstreams.add(upstream)
        # Cleared after `set_manifest`, or a concurrent call would fail with `unknown_tool`.
        upstream.discovery_error = ""
        if upstream in self._unsaved_upstreams:
            await self._save_manifest(upstream, manifest)
        return ""

    async def _save_manifest(self, upstream: Upstream, manifest: Manifest) -> None:
        name = upstream.spec.name
        try:
            if (registry := self._get_registry()) and self._snapshot.is_stored(upstream):
                await registry.apply([Record(Kind.MANIFEST, name, encode(manifest))])
        except MeshError as error:
            log.info("The manifest of upstream %r was not stored. %s", name, error)
            if isinstance(error, UnavailableError):
                return
        self._unsaved_upstreams.discard(upstream)


def _validate_manifest(manifest: Manifest, source: str, previous: Manifest | None) -> Manifest:
    """Drops each invalid tool, which could make a client reject the whole list."""
    if previous and previous.source == source:
        manifest = _restore_unread_entries(manifest, previous)
    previous_tools = {tool.get("name"): tool for tool in previous.tools} if previous else {}
    tools: dict[str, JsonObject] = {}
    errors = list(manifest.problems)
    for tool in manifest.tools:
        name = tool.get("name")
        try:
            if not (isinstance(name, str) and name and name.isprintable()):
                raise ConfigError("`name` must be a non-empty, printable string.")
            if name in tools:
                raise ConfigError("An earlier tool has the same name.")
            if previous_tools.get(name) != tool:
                _validate_tool(tool)
            tools[name] = tool
        except ConfigError as error:
            errors.append(f"Tool {name!r:.100} is excluded. {error}")
    return replace(manifest, source=source, tools=list(tools.values()), problems=errors[:100])


def _restore_unread_entries(manifest: Manifest, previous: Manifest) -> Manifest:
    """Restores the entries of `previous` that an interrupted list lacks: they likely exist."""
    restored_fields = {}
    for field in manifest.interrupted:
        entries = getattr(manifest, field)
        identities = set(map(_get_identity, entries))
        unread = [e for e in getattr(previous, field) if _get_identity(e) not in identities]
        restored_fields[field] = [*entries, *unread]
    return replace(manifest, **restored_fields)


def _get_identity(entry: JsonObject) -> str:
    return str(entry.get("uri") or entry.get("uriTemplate") or entry.get("name"))


def _validate_tool(tool: JsonObject) -> None:
    schema = tool.get("inputSchema")
    if not isinstance(schema, dict) or schema.get("type", "object") != "object":
        raise ConfigError("`inputSchema` must be a schema of type `object`.")
    expected_types = {"description": str, "title": str, "annotations": dict, "outputSchema": dict}
    for key, expected_type in expected_types.items():
        if not isinstance(tool.get(key), expected_type | None):
            raise ConfigError(f"`{key}` must be of type {expected_type.__name__}.")
    SchemaValidator(schema)
