"""`tu list`, `grep`, `find` and `info`, implemented with the meta-tools."""

from collections.abc import Sequence
from typing import Annotated, Literal, cast

from cyclopts import Parameter
from cyclopts.validators import Number

from mesh_core import meta_tools
from mesh_core.encoding import jsonio
from mesh_core.encoding.jsonio import JsonObject
from mesh_core.errors import NotFoundError, UnavailableError, format_suggestion
from mesh_core.json_schema import get_array, get_properties, list_alternatives, list_types
from mesh_core.model.tool import ToolConfig, strip_connection_settings
from tooluniverse.cli.error_handling import ExitCode
from tooluniverse.cli.output import TEXT_FORMAT, OutputFormat, OutputWriter
from tooluniverse.cli.sdk_factory import MeshAddress, open_universe, print_running_node_hint
from tooluniverse.cli.terminal import format_count, format_one_line, print_stderr
lazy from tooluniverse import ToolUniverse

_COUNT_RANGE = Parameter(validator=Number(gte=0, lte=1_000_000))
Names = Annotated[list[str] | None, Parameter(consume_multiple=True)]
Categories = Annotated[Names, Parameter(help="Include only these categories.")]
Limit = Annotated[int, _COUNT_RANGE, Parameter(help="The maximum number of tools to show.")]
Offset = Annotated[int, _COUNT_RANGE, Parameter(help="The number of tools to skip.")]
_MAX_CELL_LENGTH = 160


def list_tools(
    *,
    mode: Literal["names", "categories", "basic", "by_category", "summary", "custom"] | None = None,
    categories: Categories = None,
    fields: Names = None,
    group_by_category: bool = False,
    limit: Limit | None = None,
    offset: Offset = 0,
    mesh: MeshAddress = "",
    output: OutputFormat = TEXT_FORMAT,
) -> None:
    """List tools or their categories.

    Args:
        mode: By default, names; on a terminal, descriptions, or categories if there are many tools.
        fields: The config keys to show, for the mode custom.
        group_by_category: Group the tools by category.
    """
    with output.open_writer() as writer:
        tools = _fetch_tools(mesh)
        categories = _resolve_categories(categories, tools)
        if mode is None and fields:
            mode = "custom"
        elif mode is None and not writer.is_json and writer.stream.isatty():
            is_filtered = categories or group_by_category or limit is not None or offset
            mode = "basic" if is_filtered or len(tools) <= 50 else "categories"
        query: JsonObject = {"mode": mode, "categories": categories, "fields": fields}
        query |= {"limit": limit, "offset": offset, "group_by_category": group_by_category}
        result = _call_meta_tool("list_tools", query, tools)
        if writer.is_json:
            writer.write_json(result | {"categories_filtered": categories})
        elif "categories" in result:
            writer.write_table(("category", "tools"), sorted(result["categories"].items()))
            total = format_count(result["total_tools"], "tool")
            print_stderr(f"{total}. Next: tu list --categories NAME")
        elif groups := result.get("tools_by_category"):
            items = [{"category": c} | _to_item(tool) for c in groups for tool in groups[c]]
            _show_tools(writer, items, result)
        else:
            _show_tools(writer, result.get("tools", []), result)
        if not tools:
            print_stderr("There are no tools yet. Use `tu connect URL` or `tu catalog install`.")
            print_running_node_hint(mesh)


def grep_tools(
    word: str,
    /,
    *more: str,
    field: Literal["name", "description", "type", "category"] = "name",
    mode: Literal["text", "regex"] = "text",
    ignore_case: Annotated[bool, Parameter(alias="-i")] = False,
    categories: Categories = None,
    limit: Limit = 100,
    offset: Offset = 0,
    mesh: MeshAddress = "",
    output: OutputFormat = TEXT_FORMAT,
) -> None:
    """Match text in tools' names or descriptions.

    Args:
        word: The pattern.
        more: Additional words of the pattern.
        field: The field to search.
        mode: Plain text, which ignores case, or an RE2 regular expression.
        ignore_case: Make a regular expression case-insensitive.
    """
    with output.open_writer() as writer:
        pattern, tools = " ".join((word, *more)), _fetch_tools(mesh)
        categories = _resolve_categories(categories, tools)
        query: JsonObject = {"field": field, "search_mode": mode, "categories": categories}
        query |= {"limit": limit, "offset": offset}
        query["pattern"] = f"(?i){pattern}" if ignore_case and mode == "regex" else pattern
        result = _call_meta_tool("grep_tools", query, tools)
        _show_matches(writer, result | {"pattern": pattern, "categories_filtered": categories})
        if not result["total_matches"] and field == "name":
            print_stderr("Only names were searched. Try --field description, or `tu find`.")


def find_tools(
    word: str,
    /,
    *more: str,
    categories: Categories = None,
    limit: Limit = 10,
    offset: Offset = 0,
    mesh: MeshAddress = "",
    output: OutputFormat = TEXT_FORMAT,
) -> None:
    """Rank tools by relevance to a query.

    Args:
        word: The query: a description of the task.
        more: Additional words of the query.
    """
    query = " ".join((word, *more))
    with output.open_writer() as writer, open_universe(mesh) as universe:
        categories = _resolve_categories(categories, _load_tools(universe, mesh))
        matches = universe.search_tools(query, limit, offset, categories or ())
        result = {"query": query, "search_method": "keyword", "total_matches": matches.total}
        result |= meta_tools.build_page_info(matches.total, limit, offset)
        configs = cast(Sequence[ToolConfig], matches.tools)
        tools = [_rename_schema_key(strip_connection_settings(config)) for config in configs]
        _show_matches(writer, result | {"categories_filtered": categories, "tools": tools})


def show_tool_info(
    name: str,
    /,
    *more: str,
    detail: Literal["brief", "description", "full"] = "full",
    mesh: MeshAddress = "",
    output: OutputFormat = TEXT_FORMAT,
) -> int:
    """Show tools' descriptions and parameters.

    Args:
        name: A tool name.
        more: Additional tool names.
        detail: brief and description omit the parameters.
    """
    with output.open_writer() as writer:
        tools = _fetch_tools(mesh)
        tool_names = [tool["name"] for tool in tools]
        level: Literal["full", "description"] = "full" if detail == "full" else "description"
        result = meta_tools.GetToolInfo([name, *more], level).run(tools)
        if writer.is_json:
            writer.write_json(result | {"tools": [*map(_rename_schema_key, result["tools"])]})
        for tool in result["tools"]:
            if tool.keys() == {"name", "error"}:
                hint = format_suggestion(tool["name"], tool_names) or " Try `tu find`."
                print_stderr(f"Error: Tool {tool['name']!r} was not found.{hint}")
                print_running_node_hint(mesh)
            elif not writer.is_json:
                _write_tool_info(writer, tool)
    return ExitCode.OK if result["total_found"] == result["total_requested"] else ExitCode.FAILED


def _fetch_tools(mesh: str) -> list[ToolConfig]:
    with open_universe(mesh) as universe:
        return _load_tools(universe, mesh)


def _load_tools(universe: ToolUniverse, mesh: str) -> list[ToolConfig]:
    """Raises `UnavailableError` if errors left no tools, which differs from an empty config."""
    universe.load_tools()
    if not (tools := universe.all_tools) and not mesh:
        status = universe.status()
        if status["problems"] or any(upstream["problems"] for upstream in status["upstreams"]):
            raise UnavailableError("No tool could be loaded. Run `tu doctor` for the cause.")
    return cast(list[ToolConfig], tools)


def _resolve_categories(categories: Names, tools: Sequence[ToolConfig]) -> list[str] | None:
    """Resolves each of `categories` by case-insensitive exact match, or else as a prefix."""
    if not categories:
        return None
    all_names, resolved_names = sorted({str(tool["category"]) for tool in tools}), []
    for category in categories:
        prefix = category.casefold()
        matches = [name for name in all_names if name.casefold().startswith(prefix)]
        resolved_names += [name for name in matches if name.casefold() == prefix] or matches
        if not matches:
            hint = format_suggestion(category, all_names) or " See `tu list --mode categories`."
            raise NotFoundError(f"No tool has the category {category!r}.{hint}")
    return resolved_names


def _rename_schema_key(tool: JsonObject | ToolConfig) -> JsonObject:
    """Renames `parameter` to `parameters`, as in the CLI output of ToolUniverse 1.5.7."""
    return {"parameters" if key == "parameter" else key: value for key, value in tool.items()}


def _call_meta_tool(meta_tool: str, query: JsonObject, tools: Sequence[ToolConfig]) -> JsonObject:
    call = meta_tools.parse_call(meta_tool, query)
    return cast(meta_tools.ListTools | meta_tools.GrepTools, call).run(tools)


def _to_item(tool: JsonObject | str) -> JsonObject:
    return tool if isinstance(tool, dict) else {"name": tool}


def _show_matches(writer: OutputWriter, result: JsonObject) -> None:
    if writer.is_json:
        writer.write_json(result)
        return
    keys = ("name", "description")
    _show_tools(writer, [{key: tool.get(key) for key in keys} for tool in result["tools"]], result)
    if not result["total_matches"]:
        print_stderr("No tool matches.")


def _show_tools(writer: OutputWriter, tools: Sequence[JsonObject | str], page: JsonObject) -> None:
    items = [*map(_to_item, tools)]
    keys = [*dict.fromkeys(key for item in items for key in item)]
    max_length = _MAX_CELL_LENGTH if writer.stream.isatty() else None
    rows = ([_format_cell(item.get(key), max_length) for key in keys] for item in items)
    writer.write_table(keys, rows)
    if page.get("has_more"):
        print_stderr(f"There are more tools. Add --offset {page['next_offset']}")


def _format_cell(value: object, max_length: int | None) -> str:
    text = value if isinstance(value, str) else "" if value is None else _format_json(value)
    return text if max_length is None or len(text) <= max_length else f"{text[: max_length - 3]}..."


def _format_json(value: object) -> str:
    return jsonio.encode(value).decode()


def _write_tool_info(writer: OutputWriter, tool: JsonObject) -> None:
    writer.write_line(f"{format_one_line(tool['name'])}  ({format_one_line(tool['category'])})")
    writer.write_line(f"{tool.get('description') or ''}\n")
    schema = tool.get("parameter")
    properties, required = get_properties(schema), get_array(schema, "required")
    rows = [_format_parameter_row(key, value, key in required) for key, value in properties.items()]
    writer.write_table(("parameter", "type", "default", "description"), rows)
    for example in (tool.get("test_examples") or [])[:1]:
        writer.write_line(f"\nExample: {_format_json(example)}")


def _format_parameter_row(name: str, schema: object, is_required: bool) -> tuple[str, ...]:
    fields = schema if isinstance(schema, dict) else {}
    branches = list_alternatives(schema)
    branch_types = [get_array(b, "enum") or list_types(b) or ["any"] for b in branches]
    type_label = " | ".join(str(entry) for types in branch_types for entry in types)
    default = _format_json(fields["default"]) if "default" in fields else ""
    return name, type_label, "required" if is_required else default, fields.get("description", "")
