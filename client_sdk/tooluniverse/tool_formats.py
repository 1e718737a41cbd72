"""Converts a tool config to the formats passed to language models. Each result is a copy."""

from copy import deepcopy
from typing import Any, cast

from mesh_core.encoding.jsonio import JsonObject
from mesh_core.json_schema import get_properties, map_subschemas
from mesh_core.model.tool import ToolConfig


def to_default_format(config: ToolConfig) -> JsonObject:
    """Returns ToolUniverse's format, in which each property has a boolean `required`."""
    config = deepcopy(config)
    schema = config.get("parameter") or {}
    required_names = schema.get("required") or ()
    for name, subschema in get_properties(schema).items():
        if isinstance(subschema, dict):
            # Copy, because several properties may reference the same dict.
            schema["properties"][name] = subschema | {"required": name in required_names}
    return cast(JsonObject, config)


def to_prompt_format(config: ToolConfig) -> JsonObject:
    schema = deepcopy(config.get("parameter") or {})
    description = str(config.get("description") or "")
    return {"name": config["name"], "description": description, "parameter": schema}


def to_openai_format(config: ToolConfig) -> JsonObject:
    function = to_prompt_format(config)
    schema = {"type": "object", "properties": {}} | function.pop("parameter")
    return function | {"parameters": _normalize_schema(schema)}


def _normalize_schema(schema: Any) -> Any:
    """Rewrites `type` lists as `anyOf`, and removes boolean `required` keywords."""
    if not isinstance(schema, dict):
        return schema
    schema = {k: v for k, v in schema.items() if not (k == "required" and isinstance(v, bool))}
    schema = map_subschemas(schema, _normalize_schema)
    if isinstance(schema.get("type"), list) and "anyOf" not in schema:
        array = {"type": "array", "items": schema.pop("items", {})}
        schema["anyOf"] = [array if t == "array" else {"type": t} for t in schema.pop("type")]
    return schema
