"""Methods that load, filter and unload tools."""

import logging
from collections.abc import Iterable, Mapping
from os import PathLike
from pathlib import Path
from typing import Any

import msgspec

from mesh_core.encoding.jsonio import JsonObject
from mesh_core.errors import ConfigError, format_suggestion
from mesh_core.model.upstream import UpstreamSpec
from tooluniverse.authoring import declarations
from tooluniverse.runtime.invoker_runtime import InvokerRuntime
from tooluniverse.runtime.loader import Loader
from tooluniverse.runtime.tool_filters import Filter
from tooluniverse.runtime.tool_view import ToolView
lazy from mesh_config import normalize_mcp_url
lazy from tooluniverse.authoring import classes

log = logging.getLogger(__name__)

FileName = str | PathLike[str]
Names = Iterable[str] | None

_NO_NAMES: frozenset[str] = frozenset()


class LoadingMethods:
    _runtime: InvokerRuntime
    _view: ToolView
    _loader: Loader

    def load_tools(
        self,
        categories: Names = None,
        tool_type: Names = None,
        exclude_tools: Names = None,
        exclude_categories: Names = None,
        include_tools: Names | FileName = None,
        tool_config_files: Mapping[str, FileName] | None = None,
        tools_file: FileName | None = None,
        include_tool_types: Names = None,
        exclude_tool_types: Names = None,
        python_files: Iterable[FileName] | None = None,
        quiet: bool = True,
        *,
        discover: bool = True,
    ) -> None:
        """Adds the tools that match the filters to those already loaded.

        `exclude_tools` also unloads tools. `tools_file`, or `include_tools` as a path, lists one
        name per line. With `discover=False`, upstreams are not contacted and their cached tool
        lists are used.
        """
        if isinstance(include_tools, str | PathLike):
            tools_file, include_tools = include_tools, None
        if tools_file is not None:
            include_tools = [*(include_tools or ()), *_read_tool_names(Path(tools_file))]
        filters = Filter(
            names=_parse_names("include_tools", include_tools),
            categories=_parse_names("categories", tool_type if categories is None else categories),
            types=_parse_names("include_tool_types", include_tool_types),
            excluded_names=_parse_names("exclude_tools", exclude_tools) or _NO_NAMES,
            excluded_categories=_parse_names("exclude_categories", exclude_categories) or _NO_NAMES,
            excluded_types=_parse_names("exclude_tool_types", exclude_tool_types) or _NO_NAMES,
        )
        if isinstance(python_files, str | PathLike):
            python_files = [python_files]
        self._loader.files |= resolve_category_files("tool_config_files", tool_config_files)
        self._loader.load(filters, [Path(path) for path in python_files or ()])
        if discover:
            self._loader.discover_all()
        self._warn_of_unmatched_inclusions(filters)
        if discover and not self._runtime.mesh_address:
            self._warn_of_unmatched_exclusions(filters)

    def _warn_of_unmatched_inclusions(self, filters: Filter) -> None:
        for name in filters.names or ():
            if not self._view.find_config(name):
                log.warning("No tool named %r was loaded.", name)
        if filters.categories:
            loaded_categories = {config["category"] for config in self._view.get_configs().values()}
            for name in filters.categories - loaded_categories - self._loader.files.keys():
                hint = format_suggestion(name, self._loader.files)
                log.warning("No tool of the category %r was loaded.%s", name, hint)

    def _warn_of_unmatched_exclusions(self, filters: Filter) -> None:
        """Warns of each exclusion that matches no tool, since a typo leaves the tool available."""
        if not (filters.excluded_names or filters.excluded_categories or filters.excluded_types):
            return
        snapshot = self._runtime.get_embedded().snapshot
        tools = [*snapshot.tools.values(), *snapshot.gated_tools.values()]
        configs = [*(tool.full_config for tool in tools), *self._loader.discovered_configs.values()]
        for option, key, names in (
            ("exclude_tools", "name", filters.excluded_names),
            ("exclude_categories", "category", filters.excluded_categories),
            ("exclude_tool_types", "type", filters.excluded_types),
        ):
            valid_names = {str(config.get(key)) for config in configs}
            for name in sorted(names - valid_names):
                hint = format_suggestion(name, valid_names)
                log.warning("%s names %r, which matches no tool.%s", option, name, hint)

    def refresh_tools(self) -> None:
        """Reloads files, the registry and upstream tool lists, with the current filters."""
        self._loader.reload()

    def clear_tools(self, clear_cache: bool = False) -> None:
        self._loader.clear()
        if clear_cache:
            self._runtime.get_embedded().cache.clear()

    def register_custom_tool(
        self,
        tool_class: type | None,
        tool_name: str | None = None,
        tool_config: JsonObject | None = None,
        instantiate: bool = False,
        tool_instance: object = None,
    ) -> str:
        """Registers a class under the type name `tool_name`, and returns that name.

        With `tool_config`, it is also added to this instance as a tool. With `instantiate`, the
        constructor runs immediately, and its failure is raised as a `ToolError`.
        """
        cls: Any = tool_class if tool_instance is None else type(tool_instance)
        classes.check_class(cls)
        type_name: str = tool_name or cls.__name__
        if tool_config is not None:
            config = classes.complete_config(tool_config, type_name)
            tool = classes.build_class_tool(cls, config, tool_instance)
            if instantiate:
                classes.instantiate_tool(tool)
            self._loader.add_custom_tool(tool)
        declarations.types[type_name] = cls
        return type_name

    def load_mcp_tools(
        self,
        server_urls: Iterable[str] | str | None = None,
        tool_prefix: str = "mcp_",
        timeout: float = 30,
        selected_tools: Names = None,
        *,
        auth_env: str = "",
        policy: JsonObject | None = None,
    ) -> JsonObject:
        """Adds the tools of MCP servers to this instance, and returns a report for each server.

        `server_urls` defaults to the servers configured by `register_mcp_tool`. `timeout` limits
        discovery, in seconds; `policy` applies to calls.
        """
        if server_urls is None:
            server_urls = declarations.server_urls
        urls = [server_urls] if isinstance(server_urls, str) else list(server_urls)
        selected_names = _parse_names("selected_tools", selected_tools)
        options = {
            "prefix": tool_prefix,
            "handshake_timeout": timeout,
            "only": None if selected_names is None else sorted(selected_names),
            "auth_env": auth_env,
            "policy": policy or {},
        }
        upstreams = {url: _build_upstream_spec(url, options) for url in urls}
        specs = [*upstreams.values()]
        if selected_names and len(specs) > 1:
            specs = self._split_names(specs, selected_names)
        tool_counts, errors = self._loader.add_upstreams(specs)
        servers = {
            url: {
                "success": not errors.get(spec.name),
                "tools_loaded": tool_counts[spec.name],
                "loader_name": spec.name,
                "server_url": url,
                "discovery_error": errors.get(spec.name) or None,
            }
            for url, spec in upstreams.items()
        }
        return {
            "total_tools": sum(tool_counts.values()),
            "servers_connected": sum(not errors.get(name) for name in tool_counts),
            "servers": servers,
            "errors": [*filter(None, errors.values())],
        }

    def _split_names(self, specs: list[UpstreamSpec], names: frozenset[str]) -> list[UpstreamSpec]:
        """Removes `names` that only other servers list from each `only`, to avoid config errors."""
        self._loader.add_upstreams([msgspec.structs.replace(spec, only=()) for spec in specs])
        upstreams = self._runtime.get_embedded().snapshot.upstreams
        listed_names = {
            spec.name: {str(tool.get("name")) for tool in manifest.tools}
            for spec in specs
            if (manifest := upstreams[spec.name].manifest)
        }
        unknown_names = names.difference(*listed_names.values())
        split_specs = []
        for spec in specs:
            selection = (names & listed_names.get(spec.name, names)) | unknown_names
            split_specs.append(msgspec.structs.replace(spec, only=tuple(sorted(selection))))
        return split_specs


def resolve_category_files(option: str, files: Mapping[str, FileName] | None) -> dict[str, Path]:
    if not isinstance(files, Mapping | None):
        raise TypeError(f"{option} must map categories to JSON files: {{'mine': 'tools.json'}}.")
    return {name: Path(path).expanduser().absolute() for name, path in (files or {}).items()}


def _parse_names(option: str, names: Names) -> frozenset[str] | None:
    if isinstance(names, str) or not isinstance(names, Iterable | None):
        raise TypeError(f"{option} must be a list of names, like [{names!r}].")
    return None if names is None else frozenset(names)


def _read_tool_names(path: Path) -> list[str]:
    try:
        lines = path.expanduser().read_text(encoding="utf-8-sig").splitlines()
    except FileNotFoundError:
        log.warning("tools_file %s does not exist. For a single tool name, pass a list.", path)
        return []
    except (OSError, UnicodeError) as error:
        raise ConfigError(f"Cannot read the tool names in {path}: {error}.") from None
    return [name for name in map(str.strip, lines) if name and not name.startswith("#")]


def _build_upstream_spec(url: str, options: JsonObject) -> UpstreamSpec:
    url = normalize_mcp_url(url)
    name = f"{options['prefix']}{url.partition('://')[2].removesuffix('/mcp')}"
    try:
        return msgspec.convert({"name": name, "urls": [url]} | options, UpstreamSpec)
    except msgspec.ValidationError as error:
        raise ConfigError(f"Cannot load the tools of {url}: {error}.") from None
