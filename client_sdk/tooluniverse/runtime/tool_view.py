"""The tools visible to one `ToolUniverse`: in-process tools, then the registry's or the mesh's."""

from collections import Counter
from collections.abc import Sequence

import msgspec

from mesh_core.encoding.jsonio import JsonObject
from mesh_core.interfaces.invoker import SearchResult
from mesh_core.limits import MAX_TOOLS
from mesh_core.model.principal import LOCAL
from mesh_core.model.tool import MCP_TOOL_TYPE, ToolConfig
from mesh_core.model.tool_names import build_alias_map
from tooluniverse.authoring.declarations import FUNCTION_TOOL_TYPE
from tooluniverse.runtime import event_loop
from tooluniverse.runtime.invoker_runtime import InvokerRuntime
from tooluniverse.runtime.tool_filters import ToolFilterSet

# A `categories` filter selects files and catalogs, so it never excludes tools of these types.
_EXEMPT_TYPES = (MCP_TOOL_TYPE, FUNCTION_TOOL_TYPE, "PlatformTool")


class ToolView:
    def __init__(self, runtime: InvokerRuntime) -> None:
        self._runtime = runtime
        self.filter_set = ToolFilterSet()
        # Tools from code, tool directories and plugins, which `categories` does not exclude either.
        self.exempt_names: set[str] = set()
        self._remote_configs: Sequence[ToolConfig] | None = None
        self._configs: dict[str, ToolConfig] | None = None
        self._aliases: dict[str, str] | None = None

    def invalidate(self, *, remote: bool = False) -> None:
        """Invalidates the cached tool list. With `remote`, also the list fetched from the mesh."""
        with self._runtime.lock:
            self._configs = self._aliases = None
            if remote:
                self._remote_configs = None

    def is_included(self, config: ToolConfig, filter_set: ToolFilterSet | None = None) -> bool:
        is_exempt = config["name"] in self.exempt_names or config.get("type") in _EXEMPT_TYPES
        return (filter_set or self.filter_set).matches_config(config, ignore_category=is_exempt)

    def get_configs(self) -> dict[str, ToolConfig]:
        """Returns the tool configs by name. Raises `MeshError` if the mesh is unreachable."""
        if (configs := self._configs) is not None:
            return configs
        remote_tools = self._get_remote_configs()
        with self._runtime.lock:
            embedded = self._runtime.embedded
            local_tools = embedded.service.get_tool_list(LOCAL).tools if embedded else ()
            configs = {c["name"]: c for c in [*remote_tools, *local_tools] if self.is_included(c)}
            self._configs = configs
        return configs

    def _get_remote_configs(self) -> Sequence[ToolConfig]:
        if not self._runtime.mesh_address or self.filter_set.is_empty:
            return ()
        if (configs := self._remote_configs) is None:
            tool_list = event_loop.run_blocking(self._runtime.get_client().list(LOCAL))
            configs = self._remote_configs = tool_list.tools
        return configs

    def is_listed(self, name: str) -> bool:
        """Checks the cached tool list, without a request to the mesh."""
        return name in (self._configs or ())

    def find_config(self, name: str) -> ToolConfig | None:
        """Returns the config for `name`, which may be an alias or a shortened name."""
        if config := self._runtime.find_local_config(name):
            return config if self.is_included(config) else None
        if not self._runtime.mesh_address:
            return None
        configs = self.get_configs()
        if name in configs:
            return configs[name]
        if (aliases := self._aliases) is None:
            aliases = self._aliases = build_alias_map(configs)
        return configs.get(aliases.get(name, name))

    def search(self, query: str, limit: int, offset: int, categories: list[str]) -> SearchResult:
        """Ranks in-process matches before the mesh's, because their scores are not comparable."""
        fetch_limit = offset + limit if self.filter_set.matches_all else MAX_TOOLS
        options: JsonObject = {"limit": fetch_limit, "categories": categories}
        embedded = self._runtime.embedded
        results = [embedded.service.find_matches(query, LOCAL, **options)] if embedded else []
        if self._runtime.mesh_address:
            request = self._runtime.get_client().search(query, LOCAL, **options)
            results.append(event_loop.run_blocking(request))
        matches: dict[str, ToolConfig] = {}
        for config in (config for result in results for config in result.tools):
            if self.is_included(config):
                matches.setdefault(config["name"], config)
        total = len(matches) + sum(result.total - len(result.tools) for result in results)
        return SearchResult(total, [*matches.values()][offset : offset + limit])

    def get_status(self) -> JsonObject:
        """Returns the mesh's status if there is one, with the embedded invoker's added to it."""
        statuses = []
        if self._runtime.mesh_address:
            statuses.append(event_loop.run_blocking(self._runtime.get_client().get_status(LOCAL)))
        if embedded := self._runtime.embedded:
            statuses.append(embedded.service.get_status_snapshot(LOCAL))
        status: JsonObject = msgspec.to_builtins(statuses[0])
        for local_status in msgspec.to_builtins(statuses[1:]):
            for key in ("gated_tools_count", "upstreams", "problems", "recent_failures"):
                status[key] += local_status[key]
        configs = self.get_configs().values()
        categories = Counter(config["category"] for config in configs)
        return status | {"total_tools": len(configs), "categories": dict(categories)}
