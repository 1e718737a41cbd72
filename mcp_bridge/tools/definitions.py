"""A tool's MCP definition. Each encoding is computed on first use, and cached."""

from functools import cached_property
from typing import Any

import msgspec
lazy from mcp.shared.inbound import x_mcp_header_map

from mcp_bridge.tools.portable_schema import build_portable_schema
from mesh_core.encoding import jsonio
from mesh_core.encoding.jsonio import JsonObject
from mesh_core.json_schema import get_properties
from mesh_core.model.tool import ToolConfig, convert_config_to_mcp, remove_nulls
from mesh_core.model.tool_names import get_portable_name


class ToolDefinition:
    def __init__(self, config: ToolConfig, *, portable: bool) -> None:
        self.config = config
        self.name = get_portable_name(config["name"])
        self._portable = portable

    @cached_property
    def stateless_json(self) -> msgspec.Raw:
        return msgspec.Raw(jsonio.encode(self._build_definition()))

    @cached_property
    def handshake_json(self) -> msgspec.Raw:
        definition = self._build_definition()
        if self.wraps_output:
            definition["outputSchema"] = _wrap_output_schema(definition["outputSchema"])
        for key in definition.keys() & ("inputSchema", "outputSchema"):
            definition[key] = _replace_boolean_properties(definition[key])
        raw_json = msgspec.Raw(jsonio.encode(definition))
        return self.stateless_json if raw_json == self.stateless_json else raw_json

    @cached_property
    def wraps_output(self) -> bool:
        """Before 2026-07-28, clients reject a tool list with a non-object `outputSchema`."""
        schema = (self.config.get("mcp") or {}).get("outputSchema")
        return isinstance(schema, dict) and schema.get("type") != "object"

    @cached_property
    def header_schema(self) -> JsonObject | None:
        """The input schema if it maps arguments to headers with `x-mcp-header`, otherwise None."""
        schema: JsonObject = self._build_definition()["inputSchema"]
        return schema if x_mcp_header_map(schema) else None

    def _build_definition(self) -> JsonObject:
        # No protocol version allows null in these objects, and clients then reject the list.
        definition = remove_nulls(convert_config_to_mcp(self.config, self.name))
        if isinstance(annotations := definition.get("annotations"), dict):
            definition["annotations"] = remove_nulls(annotations)
        # Its only member, `taskSupport`, concerns the mesh, which runs an upstream's tasks itself.
        definition.pop("execution", None)
        for key in ("inputSchema", "outputSchema"):
            if isinstance(schema := definition.get(key), dict):
                definition[key] = remove_nulls(schema, ("properties", "required"))
        if self._portable:
            definition["inputSchema"] = build_portable_schema(definition["inputSchema"])
        return definition


def _replace_boolean_properties(schema: Any) -> Any:
    """Before 2026-07-28, each property's schema must be an object."""
    properties = get_properties(schema)
    booleans = {name: value for name, value in properties.items() if isinstance(value, bool)}
    objects: JsonObject = {name: {} if value else {"not": {}} for name, value in booleans.items()}
    return schema | {"properties": properties | objects} if objects else schema


def _wrap_output_schema(schema: JsonObject) -> JsonObject:
    subschema = _rewrite_refs(schema)
    dialect = {"$schema": subschema.pop("$schema")} if "$schema" in subschema else {}
    return dialect | {"type": "object", "properties": {"result": subschema}, "required": ["result"]}


def _rewrite_refs(node: Any) -> Any:
    """Rewrites local `$ref` pointers for a schema that is nested under `result`."""
    if isinstance(node, list):
        return list(map(_rewrite_refs, node))
    if not isinstance(node, dict):
        return node
    # A string starts a new base URI. Any other value is the schema of a property named `$id`.
    if isinstance(node.get("$id"), str):
        return dict(node)
    new_node = {key: _rewrite_refs(value) for key, value in node.items()}
    if isinstance(target := node.get("$ref"), str) and target[:2] in ("#", "#/"):
        new_node["$ref"] = f"#/properties/result{target[1:]}"
    return new_node
