"""Methods that list and search the loaded tools and report their health."""

import re
from collections.abc import Iterable, Sequence
from copy import deepcopy
from typing import Any, cast

from mesh_core.encoding.jsonio import JsonObject
from mesh_core.interfaces.invoker import SearchResult
from tooluniverse import tool_formats
from tooluniverse.runtime.loader import Loader
from tooluniverse.runtime.tool_view import ToolView
lazy from tooluniverse.base_tool import BaseTool

_SEARCH_FIELDS = {"name": ["name"], "description": ["description"], "both": ["name", "description"]}


class InspectingMethods:
    """These methods raise `MeshError` if the configured mesh is unreachable."""

    _view: ToolView
    _loader: Loader

    @property
    def all_tool_dict(self) -> dict[str, JsonObject]:
        """The loaded configs, by name. Treat them as read-only: they are shared."""
        return cast(dict[str, JsonObject], self._view.get_configs())

    @property
    def all_tools(self) -> list[JsonObject]:
        return list(self.all_tool_dict.values())

    def list_tools(self) -> list[str]:
        """Returns the tool names. On a new instance, loads the tools first."""
        return list(self._loader.load_configs())

    def find_tools(
        self, query: str, limit: int = 10, offset: int = 0, categories: Sequence[str] = ()
    ) -> list[JsonObject]:
        """Returns the configs that match the keywords in `query`, in order of relevance."""
        return list(self.search_tools(query, limit, offset, categories).tools)

    def search_tools(
        self, query: str, limit: int = 10, offset: int = 0, categories: Sequence[str] = ()
    ) -> SearchResult[JsonObject]:
        """Like `find_tools`, but also returns the total match count."""
        self._loader.ensure_loaded()
        result = deepcopy(self._view.search(query, limit, offset, list(categories or ())))
        return cast("SearchResult[JsonObject]", result)

    def status(self) -> JsonObject:
        """Returns tool counts, each upstream's health, and recent failures."""
        self._loader.retry_failed_discoveries()
        self._loader.ensure_loaded()
        status = self._view.get_status()
        return status | {"problems": [*status["problems"], *self._loader.get_errors().values()]}

    def tool_specification(
        self, tool_name: str, return_prompt: bool = False, format: str = "default"
    ) -> JsonObject | None:
        """Returns a copy of the config, or with `format="openai"` a function definition."""
        if format not in ("default", "openai"):
            raise ValueError(f'format must be "default" or "openai", not {format!r}.')
        self._loader.ensure_loaded()
        if (config := self._view.find_config(tool_name)) is None:
            return None
        if return_prompt:
            return tool_formats.to_prompt_format(config)
        if format == "openai":
            return tool_formats.to_openai_format(config)
        return tool_formats.to_default_format(config)

    def get_tool_specification_by_names(
        self, tool_names: Iterable[str], format: str = "default"
    ) -> list[JsonObject]:
        """Returns the specification of each tool in `tool_names`, skipping unknown names."""
        return [*filter(None, (self.tool_specification(n, format=format) for n in tool_names))]

    def get_required_parameters(self, tool_name: str) -> list[str]:
        config = cast(JsonObject | None, self._view.find_config(tool_name))
        return BaseTool(config).get_required_parameters()

    def get_available_tools(
        self, category_filter: Iterable[str] | str | None = None, name_only: bool = True
    ) -> list[Any]:
        """Returns tool names or configs. `category_filter` matches a category or a type."""
        filters = [category_filter] if isinstance(category_filter, str) else category_filter
        filters = set(filters or ())
        return [
            config["name"] if name_only else config
            for config in self.all_tools
            if not filters or config["category"] in filters or str(config.get("type")) in filters
        ]

    def get_tool_types(self) -> list[str]:
        """Returns the category names, which ToolUniverse 1.5.7 calls tool types."""
        self._loader.ensure_loaded()
        return sorted({*self._loader.files, *(config["category"] for config in self.all_tools)})

    def find_tools_by_pattern(
        self, pattern: str, search_in: str = "name", case_sensitive: bool = False
    ) -> list[JsonObject]:
        """Returns the configs whose `name`, `description` or `both` match the regex `pattern`."""
        if search_in not in _SEARCH_FIELDS:
            choices = ", ".join(_SEARCH_FIELDS)
            raise ValueError(f"search_in must be one of {choices}, not {search_in!r}.")
        search = re.compile(pattern or "", 0 if case_sensitive else re.IGNORECASE).search
        keys = _SEARCH_FIELDS[search_in]
        return [c for c in self.all_tools if any(search(str(c.get(key) or "")) for key in keys)]

    def list_built_in_tools(self, mode: str = "config", scan_all: bool = False) -> Any:
        """Returns tools by category (`config`) or `type`, or as a `list_name` or `list_spec`."""
        names = self.list_tools()
        if mode in ("list_name", "list_spec"):
            return sorted(names) if mode == "list_name" else self.all_tools
        if mode not in ("config", "type"):
            raise ValueError(f"mode must be config, type, list_name or list_spec, not {mode!r}.")
        groups: dict[str, list[str]] = {}
        for name, config in sorted(self.all_tool_dict.items()):
            key = config.get("type") if mode == "type" else config["category"]
            groups.setdefault(str(key), []).append(name)
        return {
            "categories": {k: {"count": len(group), "tools": group} for k, group in groups.items()},
            "total_categories": len(groups),
            "total_tools": len(names),
            "mode": mode,
            "summary": "\n".join(f"{key}: {len(groups[key])}" for key in sorted(groups)),
        }

    def get_tool_health(self, tool_name: str | None = None) -> JsonObject:
        """Returns the tools and files that failed to load or start. For upstreams, see `status`."""
        errors = self._loader.get_errors()
        details = {name: {"available": False, "error": error} for name, error in errors.items()}
        if tool_name is not None:
            is_loaded = self._view.find_config(tool_name) is not None
            not_found = {"available": False, "error": "Not found"}
            return details.get(tool_name, {"available": True} if is_loaded else not_found)
        total = len(self.all_tool_dict.keys() | details.keys())
        return {
            "status": "success",
            "total": total,
            "available": total - len(details),
            "unavailable": len(details),
            "unavailable_list": list(details),
            "details": details,
        }
