"""The `get_tool_info` and `execute_tool` meta-tools, which take tool names."""

from collections.abc import Sequence
from typing import Annotated, Literal

from msgspec import Meta

from mesh_core.encoding import jsonio
from mesh_core.encoding.jsonio import JsonObject
from mesh_core.errors import ConfigError, NotFoundError, format_suggestion
from mesh_core.meta_tools.arguments import Arguments
from mesh_core.meta_tools.projections import build_full_view, build_short_view
from mesh_core.model.tool import ToolConfig
from mesh_core.model.tool_names import build_alias_map


class GetToolInfo(Arguments, frozen=True):
    """Describes one tool or several. Read a tool's `parameter` schema here before running it."""

    tool_names: Annotated[str | list[str], Meta(description="A name, or a list of names.")]
    detail_level: Literal["description", "full"] = "full"

    def run(self, tools: Sequence[ToolConfig]) -> JsonObject:
        """Raises `NotFoundError` for one unknown name; in a list it is an entry with `error`."""
        names = [self.tool_names] if isinstance(self.tool_names, str) else self.tool_names
        configs = {tool["name"]: tool for tool in tools}
        if not configs.keys() >= set(names):
            aliases = build_alias_map(configs)
            configs = {alias: configs[name] for alias, name in aliases.items()} | configs
        project = build_full_view if self.detail_level == "full" else build_short_view
        if isinstance(self.tool_names, list):
            entries = [
                project(configs[name]) if name in configs else {"name": name, "error": "not found"}
                for name in names
            ]
            found_count = sum(name in configs for name in names)
            return {"total_requested": len(names), "total_found": found_count, "tools": entries}
        if self.tool_names not in configs:
            hint = format_suggestion(self.tool_names, (tool["name"] for tool in tools))
            raise NotFoundError(f"Tool {self.tool_names[:200]!r} not found.{hint}")
        return project(configs[self.tool_names])


class ExecuteTool(Arguments, frozen=True):
    """Runs any tool by its name."""

    tool_name: Annotated[str, Meta(min_length=1)]
    arguments: Annotated[
        JsonObject | str, Meta(description="The tool's arguments: an object, or its JSON text.")
    ] = {}

    def parse_arguments(self) -> JsonObject:
        if isinstance(self.arguments, dict):
            return self.arguments
        try:
            arguments = jsonio.decode(self.arguments.encode().strip() or b"{}")
        except ValueError:
            arguments = None
        if not isinstance(arguments, dict):
            raise ConfigError('`arguments` must be a JSON object, such as {"query": "BRCA1"}.')
        return arguments
