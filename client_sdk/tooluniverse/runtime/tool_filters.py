"""The filters accumulated from calls to `load_tools`."""

from collections.abc import Iterable
from dataclasses import dataclass

from mesh_core.model.tool import ToolConfig


@dataclass(frozen=True, slots=True)
class Filter:
    """The filters of one `load_tools` call. A field that is None matches every tool."""

    names: frozenset[str] | None = None
    categories: frozenset[str] | None = None
    types: frozenset[str] | None = None
    excluded_names: frozenset[str] = frozenset()
    excluded_categories: frozenset[str] = frozenset()
    excluded_types: frozenset[str] = frozenset()

    def matches_config(self, config: ToolConfig, *, ignore_category: bool) -> bool:
        name = config["name"]
        category, type_name = str(config.get("category")), str(config.get("type"))
        if self.names is not None:
            is_selected = name in self.names
        else:
            is_selected = self.categories is None or ignore_category or category in self.categories
        return (
            is_selected
            and (self.types is None or type_name in self.types)
            and name not in self.excluded_names
            and category not in self.excluded_categories
            and type_name not in self.excluded_types
        )


MATCH_ALL = Filter()


class ToolFilterSet:
    """The union of several filters. Only `excluded_names` overrides an earlier filter."""

    def __init__(self, filters: tuple[Filter, ...] = (), pinned_names: Iterable[str] = ()) -> None:
        self._filters = filters
        # Explicitly added tools, which match regardless of the filters.
        self.pinned_names = set(pinned_names)
        # True until the first `load_tools` call.
        self.is_empty = not filters
        has_exclusions = any(tool_filter.excluded_names for tool_filter in filters)
        self.matches_all = filters[:1] == (MATCH_ALL,) and not has_exclusions

    def merge_filter(self, new_filter: Filter | None) -> ToolFilterSet:
        if new_filter is None:
            return self
        filters = [item for item in self._filters if new_filter not in (MATCH_ALL, item)]
        return ToolFilterSet((*filters, new_filter), self.pinned_names - new_filter.excluded_names)

    def matches_config(self, config: ToolConfig, *, ignore_category: bool) -> bool:
        if config["name"] in self.pinned_names:
            return True
        for tool_filter in reversed(self._filters):
            if config["name"] in tool_filter.excluded_names:
                return False
            if tool_filter.matches_config(config, ignore_category=ignore_category):
                return True
        return False
