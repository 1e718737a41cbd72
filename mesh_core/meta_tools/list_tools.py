"""The `list_tools` meta-tool."""

from collections import Counter
from collections.abc import Sequence
from typing import Annotated, Literal

from msgspec import UNSET, Meta, UnsetType

from mesh_core.encoding.jsonio import JsonObject
from mesh_core.errors import ConfigError
from mesh_core.meta_tools import projections
from mesh_core.meta_tools.arguments import Arguments, Categories, Limit, Offset, select_page
from mesh_core.meta_tools.projections import get_category, get_string, get_tool_type
from mesh_core.model.tool import ToolConfig

_MAX_BRIEF_LENGTH = 100


class ListTools(Arguments, frozen=True):
    """Lists the available tools. Start with mode "categories", then list one category."""

    mode: Annotated[
        Literal["names", "basic", "categories", "by_category", "summary", "custom"],
        Meta(
            description="names; basic adds descriptions; summary adds types; categories counts"
            " tools; by_category groups names; custom returns `fields`."
        ),
    ] = "names"
    categories: Categories = []
    fields: Annotated[list[str] | str, Meta(description="The keys for mode custom.")] = []
    group_by_category: bool = False
    brief: Annotated[bool, Meta(description="Shorten descriptions.")] = False
    limit: Limit | UnsetType = UNSET
    offset: Offset = 0

    def run(self, tools: Sequence[ToolConfig]) -> JsonObject:
        tools = projections.filter_by_category(tools, self.categories)
        total = len(tools)
        if self.mode == "categories":
            counts = dict(Counter(map(get_category, tools)))
            return {"total_categories": len(counts), "total_tools": total, "categories": counts}
        page, page_info = select_page(total, self.limit, self.offset)
        if self.mode == "custom":
            return {"total_tools": total, **page_info, **self._select_fields(tools, page)}
        if self.mode == "by_category" or self.group_by_category:
            return self._group_tools(tools)
        return {"total_tools": total, **page_info, "tools": [*map(self._build_item, tools[page])]}

    def _build_item(self, tool: ToolConfig) -> object:
        if self.mode in ("names", "by_category"):
            return tool["name"]
        description = get_string(tool, "description")
        if self.brief:
            description = _shorten_description(description)
        item = {"name": tool["name"], "description": description}
        if self.mode == "basic":
            return item
        return item | {"type": get_tool_type(tool), "has_parameters": bool(tool.get("parameter"))}

    def _group_tools(self, tools: Sequence[ToolConfig]) -> JsonObject:
        """Groups `tools` by category. Each category is paginated separately."""
        groups: dict[str, list[ToolConfig]] = {}
        for tool in tools:
            groups.setdefault(get_category(tool), []).append(tool)
        max_size = max(map(len, groups.values()), default=0)
        page, page_info = select_page(max_size, self.limit, self.offset)
        items = {name: [*map(self._build_item, group[page])] for name, group in groups.items()}
        return {"tools_by_category": items, "total_tools": len(tools), **page_info}

    def _select_fields(self, tools: Sequence[ToolConfig], page: slice) -> JsonObject:
        field_list = self.fields if isinstance(self.fields, str) else ",".join(self.fields)
        fields = dict.fromkeys(filter(None, map(str.strip, field_list.split(","))))
        if not fields:
            raise ConfigError('The mode "custom" needs `fields`, such as ["name", "category"].')
        views = [projections.build_full_view(tool) for tool in tools]
        available_fields = {key for view in views for key in view}
        unknown_fields = [key for key in fields if key not in available_fields]
        items = [{key: view[key] for key in fields if key in view} for view in views[page]]
        return {"tools": items, "unknown_fields": unknown_fields or None}


def _shorten_description(description: str) -> str:
    if len(description) <= _MAX_BRIEF_LENGTH:
        return description
    sentence, separator, _ = description[: _MAX_BRIEF_LENGTH + 2].partition(". ")
    return f"{sentence}." if separator and sentence else f"{description[:_MAX_BRIEF_LENGTH]}..."
