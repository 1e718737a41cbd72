"""Projections of a tool config for meta-tool results. Any key but `name` may be missing."""

from collections.abc import Sequence

from mesh_core.encoding.jsonio import JsonObject
from mesh_core.model.tool import ToolConfig, strip_connection_settings


def get_string(tool: ToolConfig, key: str) -> str:
    return str(tool.get(key) or "")


def get_category(tool: ToolConfig) -> str:
    return get_string(tool, "category") or "unknown"


def filter_by_category(tools: Sequence[ToolConfig], categories: list[str]) -> Sequence[ToolConfig]:
    names = set(categories)
    return [tool for tool in tools if get_category(tool) in names] if names else tools


def get_tool_type(tool: ToolConfig) -> str:
    return get_string(tool, "type") or "Unknown"


def build_full_view(tool: ToolConfig) -> JsonObject:
    view: JsonObject = {**strip_connection_settings(tool), "category": get_category(tool)}
    if "execution" in (mcp_fields := view.get("mcp") or {}):
        # It would tell a model that the tool requires a task, which the mesh runs for it.
        view["mcp"] = {key: value for key, value in mcp_fields.items() if key != "execution"}
    return view


def build_short_view(tool: ToolConfig) -> JsonObject:
    description = get_string(tool, "description")
    return {"name": tool["name"], "category": get_category(tool), "description": description}
