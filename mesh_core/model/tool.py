"""Every tool has a ToolUniverse config. An MCP definition converts to one and back losslessly."""

from collections.abc import Container
from typing import Any, TypedDict, cast

import msgspec

from mesh_core.encoding.jsonio import JsonObject

MCP_TOOL_TYPE = "MCPTool"
CALL_METHOD = "tools/call"

# Maps each MCP key to the equivalent config key.
_CONFIG_KEYS = {
    "description": "description",
    "inputSchema": "parameter",
    "annotations": "mcp_annotations",
}
# Config keys with connection settings, which are not exposed to callers.
_CONNECTION_KEYS = frozenset({"settings", "fields", "remote_info", "headers", "source_file"})


class ToolConfig(TypedDict, total=False):
    """The config keys that the mesh reads. A config may have others, which pass through.

    Not a msgspec model: decoding to it would drop those keys. `name` is absent only from the
    empty config of a `ToolSpec` that represents a request target or a permission check.
    """

    name: str
    type: str
    description: str | None
    category: str | None
    # The input schema.
    parameter: JsonObject | None
    aliases: list[str] | None
    test_examples: list[Any] | None
    required_api_keys: list[str] | None
    optional_api_keys: list[str] | None
    cacheable: bool | None
    cache_ttl: float | None
    batch_max_concurrency: int | None
    # An MCP definition's `annotations`, and those of its other members that have no config key.
    mcp_annotations: JsonObject | None
    mcp: JsonObject | None
    settings: JsonObject | None
    fields: JsonObject | None
    remote_info: JsonObject | None
    source_file: str


class ToolSpec(msgspec.Struct, frozen=True):
    """A tool as the mesh exposes it. Treat `config` as read-only: it is shared."""

    name: str
    config: ToolConfig
    upstream: str
    # The tool's name on its upstream.
    upstream_name: str
    # For a tunnel agent's tools: the prefix that an API key's `allow` pattern must start with.
    private_prefix: str = ""
    # Any other MCP method takes the call's arguments as its params.
    method: str = CALL_METHOD
    # The policy key `await_tasks`, for the backend.
    awaits_tasks: bool = True

    @property
    def schema(self) -> JsonObject:
        return self.config.get("parameter") or {"type": "object"}

    @property
    def category(self) -> str:
        return str(self.config.get("category") or self.upstream)


def convert_mcp_to_config(definition: JsonObject, name: str, category: str) -> ToolConfig:
    config: JsonObject = {"name": name, "type": MCP_TOOL_TYPE, "category": category}
    config |= {key: definition[mcp] for mcp, key in _CONFIG_KEYS.items() if mcp in definition}
    if extra_fields := {
        k: v for k, v in definition.items() if k != "name" and k not in _CONFIG_KEYS
    }:
        config["mcp"] = extra_fields
    return cast(ToolConfig, config)


def convert_config_to_mcp(config: ToolConfig, name: str) -> JsonObject:
    definition: JsonObject = {"name": name}
    definition |= {mcp: config.get(key) for mcp, key in _CONFIG_KEYS.items() if key in config}
    definition["inputSchema"] = {"type": "object"} | (config.get("parameter") or {})
    return definition | (config.get("mcp") or {})


def remove_nulls(value: JsonObject, keys: Container[str] | None = None) -> JsonObject:
    """Returns a copy of `value` without null members. `keys` limits which can be removed."""
    keys = value if keys is None else keys
    return {key: item for key, item in value.items() if item is not None or key not in keys}


def strip_connection_settings(config: ToolConfig) -> ToolConfig:
    if _CONNECTION_KEYS.isdisjoint(config):
        return config
    return cast(ToolConfig, {k: v for k, v in config.items() if k not in _CONNECTION_KEYS})
