"""The invoker's config snapshot: the registry's configs, overlaid with this process's own."""

import os
import threading
from collections.abc import Callable, Iterable, Sequence

import msgspec

from invoker_service.backends.base import Backend, LocalTool
from invoker_service.catalog import tool_factory
from invoker_service.catalog.tool import Tool
from invoker_service.catalog.tool_index import ToolIndex
from invoker_service.catalog.upstream import Endpoint, Upstream
from invoker_service.context import Clock
from mesh_core.errors import ConfigError
from mesh_core.interfaces.registry import ChangeSet, Kind
from mesh_core.model.policy import Policy
from mesh_core.model.tool import ToolConfig
from mesh_core.model.upstream import Lease, Manifest, UpstreamSpec


class ConfigSnapshot:
    """Thread-safe. A change rebuilds only the affected tools."""

    def __init__(
        self,
        open_backend: Callable[[Upstream, str], Backend],
        on_change: Callable[[list[Endpoint]], None],
        clock: Clock,
    ) -> None:
        """`on_change` receives the endpoints that were removed."""
        self.revision = 0
        # Differs between invokers, and after a restart.
        self.instance_id = os.urandom(8).hex()
        # Declared upstreams only, excluding those implied by a tool config.
        self.upstreams: dict[str, Upstream] = {}
        self._open_backend, self._on_change, self._clock = open_backend, on_change, clock
        self._lock = threading.RLock()
        self._records: dict[Kind, dict[str, bytes]] = {kind: {} for kind in Kind}
        self._overlay_upstreams: dict[str, UpstreamSpec] = {}
        self._discovered_tools: dict[str, dict[str, Tool]] = {}
        self._configured_tools: dict[str, Tool] = {}
        self._overlay_tools: dict[str, Tool] = {}
        self._request_targets: dict[Upstream, dict[str, Tool]] = {}
        self._implied_upstreams: dict[bytes, Upstream] = {}
        self._errors: dict[str, str] = {}
        # The tunnel URLs of each tunnel agent.
        self._tunnel_urls: dict[str, list[str]] = {}
        self._tool_filter: Callable[[ToolConfig], bool] | None = None
        self._removed_endpoints: list[Endpoint] = []
        self._tool_index: ToolIndex | None = None
        self._last_tool_index: ToolIndex | None = None

    @property
    def tool_index(self) -> ToolIndex:
        """Built lazily after a change, so that many small changes cost one merge."""
        if tool_index := self._tool_index:
            return tool_index
        with self._lock:
            self._tool_index = self._last_tool_index = tool_index = self._tool_index or ToolIndex(
                [(self.upstreams[name], tools) for name, tools in self._discovered_tools.items()],
                self._configured_tools | self._overlay_tools,
                self._records[Kind.PUBLICATION].values(),
                self._errors.values(),
                self._tool_filter,
                self._last_tool_index,
            )
            return tool_index

    @property
    def tools(self) -> dict[str, Tool]:
        return self.tool_index.tools

    @property
    def gated_tools(self) -> dict[str, Tool]:
        return self.tool_index.gated_tools

    def find_tool(self, name: str) -> Tool | None:
        return self.tool_index.find_tool(name)

    def get_request_target(self, upstream: Upstream, method: str) -> Tool:
        """Returns the pipeline's target for a resource, prompt or completion request."""
        targets = self._request_targets.setdefault(upstream, {})
        target = tool_factory.build_request_target(upstream, method)
        targets[method] = tool_factory.reuse_if_unchanged(target, targets.get(method))
        return targets[method]

    @property
    def needs_discovery(self) -> bool:
        """Whether `discover` has any upstream to query."""
        return any(u.should_discover for u in self.upstreams.values())

    def is_stored(self, upstream: Upstream) -> bool:
        name = upstream.spec.name
        return name in self._records[Kind.UPSTREAM] and name not in self._overlay_upstreams

    def list_upstreams(self) -> list[Upstream]:
        with self._lock:
            tools = (*self._configured_tools.values(), *self._overlay_tools.values())
            return [*self.upstreams.values(), *dict.fromkeys(tool.upstream for tool in tools)]

    def apply(self, changes: ChangeSet) -> None:
        with self._lock:
            changed_names = self._store_changes(changes)
            self.revision = changes.revision
            if changed_names[Kind.LEASE]:
                self._read_leases()
            for name in changed_names[Kind.TOOL]:
                self._read_tool(name)
            for name in changed_names[Kind.UPSTREAM] | changed_names[Kind.MANIFEST]:
                self._sync_upstream(name, read_manifest=name in changed_names[Kind.MANIFEST])
            if changed_names[Kind.LEASE]:
                for tunnel_agent in (u for u in self.upstreams.values() if u.spec.owner):
                    self._configure_upstream(tunnel_agent, tunnel_agent.spec)
            if changed_names[Kind.TOOL]:
                self._prune_implied_upstreams()
            if changed_names[Kind.TOOL] or changed_names[Kind.PUBLICATION]:
                self._tool_index = None
        self._notify_change()

    def update_overlay(
        self,
        *,
        tools: Iterable[ToolConfig] = (),
        upstreams: Iterable[UpstreamSpec] = (),
        local: Iterable[LocalTool] = (),
        remove: Iterable[str] = (),
        remove_upstreams: Iterable[str] = (),
    ) -> None:
        """Updates this process's own configs. Raises `ConfigError` before changing anything."""
        with self._lock:
            previous = self._overlay_tools
            batch = [self._build_tool(each, None, previous.get(each["name"])) for each in tools]
            batch += [self._build_tool(t.config, t, previous.get(t.config["name"])) for t in local]
            old_tools = [self._overlay_tools.pop(name, None) for name in remove]
            for tool in batch:
                old_tools.append(self._overlay_tools.get(tool.spec.name))
                self._overlay_tools[tool.spec.name] = tool
            for name in list(remove_upstreams):
                self._overlay_upstreams.pop(name, None)
                self._sync_upstream(name, read_manifest=True)
            for spec in upstreams:
                self._overlay_upstreams[spec.name] = spec
                self._sync_upstream(spec.name, read_manifest=False)
            if any(tool and not tool.local for tool in old_tools):
                self._prune_implied_upstreams()
            self._tool_index = None
        self._notify_change()

    def set_tool_filter(self, tool_filter: Callable[[ToolConfig], bool]) -> None:
        """Exposes only the tools whose config passes `tool_filter`."""
        with self._lock:
            self._tool_filter, self._tool_index = tool_filter, None

    def set_manifest(self, upstream: Upstream, manifest: Manifest) -> None:
        with self._lock:
            if self.upstreams.get(upstream.spec.name) is not upstream:
                return
            upstream.manifest = manifest
            self._rebuild_tools(upstream)
        self._notify_change()

    def _notify_change(self) -> None:
        with self._lock:
            removed_endpoints, self._removed_endpoints = self._removed_endpoints, []
        self._on_change(removed_endpoints)

    def _store_changes(self, changes: ChangeSet) -> dict[Kind, set[str]]:
        """Stores `changes` and returns, by kind, the names whose spec differs."""
        new_specs = {(record.kind, record.name): record.spec for record in changes.puts}
        deleted_keys = [(ref.kind, ref.name) for ref in changes.deletes]
        if changes.reset:
            deleted_keys = [(kind, name) for kind in Kind for name in self._records[kind]]
        changed_names: dict[Kind, set[str]] = {kind: set() for kind in Kind}
        for kind, name in deleted_keys:
            if (kind, name) not in new_specs and self._records[kind].pop(name, None) is not None:
                changed_names[kind].add(name)
        for (kind, name), spec in new_specs.items():
            if self._records[kind].get(name) != spec:
                self._records[kind][name] = spec
                changed_names[kind].add(name)
        return changed_names

    def _read_tool(self, name: str) -> None:
        self._errors.pop(f"tool {name}", None)
        try:
            if spec := self._records[Kind.TOOL].get(name):
                config, old = msgspec.json.decode(spec), self._configured_tools.get(name)
                self._configured_tools[name] = self._build_tool(config, None, old)
                return
        except ConfigError as error:
            self._errors[f"tool {name}"] = str(error)
        self._configured_tools.pop(name, None)

    def _build_tool(self, config: ToolConfig, local: LocalTool | None, old: Tool | None) -> Tool:
        name = config["name"]
        try:
            policy = tool_factory.parse_tool_policy(config)
            if local is None:
                upstream = self._get_implied_upstream(config)
            elif old and old.local is local:
                upstream = old.upstream
            else:
                upstream = Upstream(UpstreamSpec(name, transport="python"), self._clock)
                upstream.endpoints = (Endpoint("python", lambda: local.backend, self._clock),)
            spec = tool_factory.build_tool_spec(config, upstream.spec.name)
        except ValueError as error:
            raise ConfigError(f"Tool {name!r} has an invalid config. {error}") from None
        tool = Tool(spec, upstream, policy, Policy(), local=local)
        return tool_factory.reuse_if_unchanged(tool, old)

    def _get_implied_upstream(self, config: ToolConfig) -> Upstream:
        spec = tool_factory.build_upstream_spec(config)
        key = msgspec.json.encode(spec)
        if key not in self._implied_upstreams:
            self._implied_upstreams[key] = Upstream(spec, self._clock)
            self._configure_upstream(self._implied_upstreams[key], spec)
        return self._implied_upstreams[key]

    def _prune_implied_upstreams(self) -> None:
        used_upstreams = set(self.list_upstreams())
        for key, upstream in list(self._implied_upstreams.items()):
            if upstream not in used_upstreams:
                self._remove_endpoints(self._implied_upstreams.pop(key))

    def _sync_upstream(self, name: str, *, read_manifest: bool) -> None:
        spec, manifest = self._overlay_upstreams.get(name), None
        self._errors.pop(f"upstream {name}", None)
        try:
            if spec is None and (encoded := self._records[Kind.UPSTREAM].get(name)):
                spec = msgspec.json.decode(encoded, type=UpstreamSpec)
                if read_manifest and (encoded := self._records[Kind.MANIFEST].get(name)):
                    manifest = msgspec.json.decode(encoded, type=Manifest)
        except ValueError as error:
            # A newer replica may have written the record. The last valid version stays in use.
            self._errors[f"upstream {name}"] = f"Upstream {name!r} cannot be parsed: {error}"
            self._tool_index = None
            return
        if spec is None:
            if upstream := self.upstreams.get(name):
                # Copy-on-write, since other threads iterate over the dict without the lock.
                self.upstreams = {k: v for k, v in self.upstreams.items() if k != name}
                del self._discovered_tools[name]
                self._remove_endpoints(upstream)
                self._tool_index = None
            return
        if (upstream := self.upstreams.get(name)) is None:
            upstream = Upstream(spec, self._clock)
            self.upstreams = self.upstreams | {name: upstream}
        self._configure_upstream(upstream, spec)
        upstream.manifest = manifest or upstream.manifest
        self._rebuild_tools(upstream)

    def _rebuild_tools(self, upstream: Upstream) -> None:
        previous = self._discovered_tools.get(name := upstream.spec.name, {})
        self._discovered_tools[name] = tool_factory.build_discovered_tools(upstream, previous)
        self._tool_index = None

    def _configure_upstream(self, upstream: Upstream, spec: UpstreamSpec) -> None:
        def create_endpoint(address: str) -> Endpoint:
            return Endpoint(address, lambda: self._open_backend(upstream, address), self._clock)

        addresses: Sequence[str] = spec.urls or [f"stdio:{spec.name}"]
        if spec.owner:
            # Only bridges enforce lease expiry: a tunnel must outlive a registry outage.
            addresses = sorted(self._tunnel_urls.get(spec.name, ()))
        self._removed_endpoints += upstream.configure(spec, addresses, create_endpoint)

    def _read_leases(self) -> None:
        self._tunnel_urls = {}
        for spec in self._records[Kind.LEASE].values():
            lease = msgspec.json.decode(spec, type=Lease)
            self._tunnel_urls.setdefault(lease.upstream, []).append(lease.url)

    def _remove_endpoints(self, upstream: Upstream) -> None:
        self._removed_endpoints += upstream.endpoints
        upstream.endpoints, upstream.recovery_queue.is_closed = (), True
        self._request_targets.pop(upstream, None)
