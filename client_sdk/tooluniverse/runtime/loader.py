"""Loads tools from every source into the overlay of an `InvokerRuntime`."""

import asyncio
import logging
import time
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import cast

from mesh_core.errors import ConfigError, format_suggestion
from mesh_core.model.tool import ToolConfig
from mesh_core.model.tool_errors import ToolError
from mesh_core.model.upstream import UpstreamSpec
from tooluniverse.authoring import declarations, tool_discovery
from tooluniverse.authoring.declarations import Declaration
from tooluniverse.runtime import event_loop
from tooluniverse.runtime.invoker_runtime import InvokerRuntime, Tools, Upstreams, get_tool_name
from tooluniverse.runtime.tool_filters import MATCH_ALL, Filter, ToolFilterSet
from tooluniverse.runtime.tool_view import ToolView
lazy from invoker_service import LocalTool
lazy from mesh_config import URL_KEYS, read_tools
lazy from tooluniverse.authoring.classes import build_class_tool, get_init_error, instantiate_tool

log = logging.getLogger(__name__)

# A discovery that takes longer continues in the background, for the next `status()`.
_REDISCOVERY_TIMEOUT_SECONDS = 2.0

Errors = dict[str, str]
_Source = Declaration | ToolConfig


@dataclass(eq=False, repr=False)
class Loader:
    _runtime: InvokerRuntime
    _view: ToolView
    # JSON files, by category.
    files: dict[str, Path]
    _directories: Sequence[Path]
    # Whether a load without `categories` includes categories that are not in `files`.
    _keeps_defaults: bool
    # True until the first tool is loaded or added, or `clear` is called.
    _needs_initial_load: bool = True
    # Load errors, by file, package or tool name.
    errors: Errors = field(default_factory=dict)
    # The source of each tool. A tool is rebuilt only when its source changes.
    _origins: dict[str, object] = field(default_factory=dict)
    _custom_names: set[str] = field(default_factory=set)
    # A snapshot of `declarations.tools` at the last load.
    _declarations: dict[str, Declaration] = field(default_factory=dict)
    # The config of every discovered tool, including those that a filter excludes.
    discovered_configs: dict[str, ToolConfig] = field(default_factory=dict)

    def load(self, filters: Filter | None = MATCH_ALL, python_files: Sequence[Path] = ()) -> None:
        """Loads tools with no upstream request. An invalid explicit file raises `ConfigError`."""
        if filters and filters.categories is None and not self._keeps_defaults:
            filters = replace(filters, categories=frozenset(self.files))
        discovery = tool_discovery.discover_tools(self._directories)
        file_tools = [entry for path in python_files for entry in tool_discovery.import_file(path)]
        snapshot = dict(declarations.tools)
        entries = [*declarations.list_visible_declarations(), *discovery.tools, *file_tools]
        configs, upstreams = self._read_json_files(discovery, filters or MATCH_ALL)
        with self._runtime.lock:
            # In-process tools work without the registry.
            if registry_error := self._runtime.sync_registry():
                discovery.errors["registry"] = registry_error
            self._view.exempt_names.update(entry.name for entry in entries)
            # Other threads route calls by `filter_set`, so update it after the tools are added.
            filter_set = self._view.filter_set.merge_filter(filters)
            self._add_tools([*entries, *configs], filter_set, upstreams, discovery.errors)
            self._view.filter_set = filter_set
            self._view.invalidate(remote=True)
            self._needs_initial_load, self._declarations = False, snapshot
        for name, error in discovery.errors.items():
            if self.errors.get(name) != error:
                log.warning("%s", error)
        self.errors = discovery.errors

    def ensure_loaded(self) -> None:
        if self._needs_initial_load:
            self.load()
            self.discover_all()

    def reload(self) -> None:
        self.load(None)
        self.discover_all()

    def load_configs(self) -> dict[str, ToolConfig]:
        self.ensure_loaded()
        return self._view.get_configs()

    def instantiate_tools(self, names: Iterable[str]) -> None:
        for name in names:
            if (tool := self._runtime.tools.get(name)) and isinstance(tool, LocalTool):
                with suppress(ToolError):
                    instantiate_tool(tool)

    def get_errors(self) -> Errors:
        """Returns the load errors, and the errors of tool classes' constructors."""
        errors = dict(self.errors)
        for name, tool in list(self._runtime.tools.items()):
            if isinstance(tool, LocalTool) and (error := get_init_error(tool)):
                errors[name] = error
        return errors

    def is_outdated(self, tool: str) -> bool:
        """Returns whether `tool` was declared after the last load, as in a rerun notebook cell."""
        return declarations.tools.get(tool) is not self._declarations.get(tool)

    def load_for_tool(self, name: str) -> None:
        """Loads tools if none are loaded, or if the tool `name` has a newer declaration."""
        config = self._runtime.find_local_config(name)
        if self._view.filter_set.is_empty:
            self.load()
        elif self.is_outdated(config["name"] if config else name):
            self.load(None)

    def _read_json_files(
        self, discovery: tool_discovery.DiscoveredTools, filters: Filter
    ) -> tuple[list[ToolConfig], list[UpstreamSpec]]:
        configs: list[ToolConfig] = []
        upstreams: list[UpstreamSpec] = []
        files = [*((None, path) for path in discovery.json_files), *self.files.items()]
        for category, path in files:
            try:
                bundle = read_tools(path)
            except ConfigError as error:
                if category is not None and path.exists():
                    del self.files[category]
                    raise
                discovery.errors[path.name] = str(error)
                continue
            for message in bundle.notes:
                log.log(logging.INFO if category is None else logging.WARNING, "%s", message)
            overrides = {"source_file": str(path)} | ({"category": category} if category else {})
            tools = [{"category": path.stem} | config | overrides for config in bundle.tools]
            configs += cast(list[ToolConfig], tools)
            if category is None:
                self._view.exempt_names.update(config["name"] for config in bundle.tools)
            if category is None or filters.categories is None or category in filters.categories:
                upstreams += bundle.upstreams
        return configs, upstreams

    def _add_tools(
        self, sources: list[_Source], filters: ToolFilterSet, upstreams: Upstreams, errors: Errors
    ) -> None:
        """Builds the new and changed tools. If two have the same name, the later one is used."""
        selected_sources: dict[str, _Source] = {}
        for source in sources:
            config = source.config if isinstance(source, Declaration) else source
            name = config["name"]
            self.discovered_configs[name] = config
            if name not in self._custom_names and self._view.is_included(config, filters):
                selected_sources[name] = source
        origins = {name: _get_origin(source) for name, source in selected_sources.items()}
        tools = []
        for name, source in selected_sources.items():
            if origins[name] != self._origins.get(name):
                try:
                    tools.append(_build_tool(source))
                except ConfigError as error:
                    errors[name] = str(error)
        self._apply_overlay(tools, upstreams, errors)
        self._origins |= {name: origins[name] for name in origins if name not in errors}

    def _apply_overlay(self, tools: Tools, upstreams: Upstreams, errors: Errors) -> None:
        """Applies the overlay, bisecting on `ConfigError` so that only invalid entries fail."""
        try:
            self._runtime.apply_overlay(tools, upstreams)
        except ConfigError as error:
            if len(tools) + len(upstreams) == 1:
                errors[get_tool_name(tools[0]) if tools else upstreams[0].name] = str(error)
                return
            tool_split, upstream_split = (len(tools) + 1) // 2, len(upstreams) // 2
            self._apply_overlay(tools[:tool_split], upstreams[:upstream_split], errors)
            self._apply_overlay(tools[tool_split:], upstreams[upstream_split:], errors)

    def add_custom_tool(self, tool: LocalTool) -> None:
        """Adds `tool`, which later loads do not replace. Raises `ConfigError`."""
        with self._runtime.lock:
            self._runtime.apply_overlay([tool])
            self._custom_names.add(get_tool_name(tool))
            self._pin_tools([get_tool_name(tool)])

    def add_upstreams(self, upstreams: Upstreams) -> tuple[dict[str, int], Errors]:
        """Returns the tool counts and the discovery errors, both by upstream name."""
        self._runtime.apply_overlay(upstreams=upstreams)
        tool_counts = dict.fromkeys((upstream.name for upstream in upstreams), 0)
        errors = self._discover_upstreams([*tool_counts]) if tool_counts else {}
        with self._runtime.lock:
            tools = self._runtime.get_embedded().snapshot.tools.values()
            added_specs = [tool.spec for tool in tools if tool.spec.upstream in tool_counts]
            self._pin_tools(spec.name for spec in added_specs)
        for spec in added_specs:
            tool_counts[spec.upstream] += 1
        return tool_counts, errors

    def _pin_tools(self, names: Iterable[str]) -> None:
        self._needs_initial_load = False
        self._view.filter_set.pinned_names.update(names)
        self._view.invalidate()

    def discover_all(self) -> None:
        if (embedded := self._runtime.embedded) and embedded.snapshot.needs_discovery:
            for error in filter(None, self._discover_upstreams(None).values()):
                log.warning("%s", error)

    def retry_failed_discoveries(self) -> None:
        """An embedded invoker has no background task that would clear a `discovery_error`."""
        upstreams = embedded.snapshot.upstreams if (embedded := self._runtime.embedded) else {}
        if names := [name for name, upstream in upstreams.items() if upstream.discovery_error]:
            with suppress(TimeoutError):
                self._discover_upstreams(names, time.monotonic() + _REDISCOVERY_TIMEOUT_SECONDS)

    def discover_tool(self, tool: str, deadline: float | None = None) -> None:
        """Rereads the registry, and runs discovery only on upstreams that may provide `tool`."""
        self._runtime.sync_registry()
        self._view.invalidate(remote=True)
        embedded = self._runtime.embedded
        if embedded is None or embedded.snapshot.find_tool(tool):
            return
        if names := embedded.find_upstreams_to_discover(tool):
            with suppress(TimeoutError):
                self._discover_upstreams(names, deadline)

    def _discover_upstreams(self, names: list[str] | None, deadline: float | None = None) -> Errors:
        """Lists the upstreams' tools. Returns errors by upstream name, empty on success."""

        async def discover_with_timeout() -> Errors:
            async with asyncio.timeout(None if deadline is None else deadline - time.monotonic()):
                return await self._runtime.get_embedded().service.discover(names)

        try:
            return event_loop.run_blocking(discover_with_timeout())
        finally:
            self._view.invalidate()

    def clear(self) -> None:
        self._needs_initial_load = False
        with self._runtime.lock:
            self._runtime.clear_overlay()
            self._view.filter_set = ToolFilterSet()
            self._view.exempt_names = set()
            self._view.invalidate(remote=True)
            self.errors, self._origins, self._custom_names = {}, {}, set()
            self.discovered_configs = {}


def _get_origin(source: _Source) -> object:
    if isinstance(source, Declaration):
        return source
    return source, declarations.types.get(str(source.get("type")))


def _build_tool(source: _Source) -> ToolConfig | LocalTool:
    if isinstance(source, Declaration):
        return source.build()
    type_name = str(source.get("type"))
    if type_name in declarations.types:
        return build_class_tool(declarations.types[type_name], source)
    if type_name in URL_KEYS:
        return source
    hint = format_suggestion(type_name, [*declarations.types, *URL_KEYS])
    raise ConfigError(
        f"{source['name']} in {source['source_file']} has the unknown type {type_name!r}.{hint} "
        "Import the module that registers it before loading."
    )
