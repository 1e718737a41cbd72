"""Meta-tool schemas and dispatch. It does no I/O, since the bridge is async and the SDK blocks."""

from functools import cache

import msgspec

from mesh_core.encoding import jsonio
from mesh_core.encoding.jsonio import JsonObject
from mesh_core.errors import ConfigError
from mesh_core.meta_tools.execute_tool import ExecuteTool, GetToolInfo
from mesh_core.meta_tools.list_tools import ListTools
from mesh_core.meta_tools.search_tools import FindTools, GrepTools
from mesh_core.model.call import Call
from mesh_core.model.tool import ToolConfig, remove_nulls

Query = ListTools | GrepTools | GetToolInfo | FindTools

META_TOOLS: dict[str, type[Query | ExecuteTool]] = {
    "list_tools": ListTools,
    "grep_tools": GrepTools,
    "get_tool_info": GetToolInfo,
    "execute_tool": ExecuteTool,
    "find_tools": FindTools,
}

_CATALOG_QUERY_HINTS = {
    "readOnlyHint": True,
    "destructiveHint": False,
    "idempotentHint": True,
    "openWorldHint": False,
}
# `execute_tool` can run any tool, so it declares the worst case of each hint.
_EXECUTE_HINTS = {hint: not value for hint, value in _CATALOG_QUERY_HINTS.items()}


@cache
def get_configs() -> list[ToolConfig]:
    """Returns the tool configs of the meta-tools. The result is cached, so do not modify it."""
    _, schemas = msgspec.json.schema_components(META_TOOLS.values())
    for schema in schemas.values():
        del schema["title"], schema["description"]
        for property_schema in schema["properties"].values():
            if "enum" in property_schema:
                property_schema["type"] = "string"  # some model APIs reject an enum with no type
    return [
        {
            "name": name,
            "type": call_type.__name__,
            "category": "compact_mode",
            "description": call_type.__doc__,
            "mcp_annotations": _EXECUTE_HINTS if call_type is ExecuteTool else _CATALOG_QUERY_HINTS,
            "parameter": schemas[call_type.__name__],
        }
        for name, call_type in META_TOOLS.items()
    ]


def dispatch_call(call: Call) -> Query | None:
    """Returns the query, or for `execute_tool` unwraps `call` in place. Raises `ConfigError`."""
    request = parse_call(call.tool, decode_arguments(call))
    if not isinstance(request, ExecuteTool):
        return request
    call.tool, arguments = request.tool_name, request.parse_arguments()
    call.arguments = arguments if isinstance(call.arguments, dict) else jsonio.encode(arguments)
    return None


def decode_arguments(call: Call) -> JsonObject:
    """Raises `ConfigError`."""
    try:
        return call.arguments if isinstance(call.arguments, dict) else jsonio.decode(call.arguments)
    except ValueError as error:
        raise ConfigError(f"Cannot decode the arguments as JSON: {error}.") from None


def parse_call(name: str, arguments: JsonObject) -> Query | ExecuteTool:
    """Validates a meta-tool's `arguments`, treating null as absent. Raises `ConfigError`."""
    call_type = META_TOOLS[name]
    try:
        return msgspec.convert(remove_nulls(arguments), call_type, strict=False)
    except msgspec.ValidationError as error:
        fields = ", ".join(call_type.__struct_fields__)
        raise ConfigError(f"Invalid arguments for {name}: {error}. Expected {fields}.") from None
