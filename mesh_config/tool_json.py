"""Reads ToolUniverse tool configs, either a list or a single object."""

import os
import re
from pathlib import Path
from typing import Any

from mesh_config.bundle import ConfigBundle, merge_bundles
from mesh_config.conversion import convert_to_model, prefix_errors, reject_key_typos
from mesh_config.models import AutoLoader, EnvHeader
from mesh_config.parsing import read_document
from mesh_config.paths import resolve_origin
from mesh_core.encoding.jsonio import JsonObject
from mesh_core.errors import ConfigError
from mesh_core.json_schema import get_properties, map_subschemas
from mesh_core.model.upstream import UpstreamSpec
from mesh_core.secrets.references import MissingSecretError
from mesh_core.settings import read_variables

AUTOLOADER_TYPE = "MCPAutoLoaderTool"
# The tool types that need no Python code, and the section and key of each one's URL.
URL_KEYS = {
    "BaseRESTTool": ("fields", "endpoint"),
    "RemoteTool": ("remote_info", "url"),
    "PlatformTool": ("fields", "base_url"),
}
_VARIABLE = re.compile(r"\$\{([A-Za-z_]\w*)\}|\$([A-Za-z_]\w*)", re.ASCII)


def read_tools(path: str | os.PathLike[str]) -> ConfigBundle:
    """Skips, with a note, a file without tool configs: tool directories may contain other data."""
    with prefix_errors(path):
        document = read_document(Path(path))
        bundle = ConfigBundle()
        if has_tools(document):
            add_tools(bundle, document)
            _deduplicate_tools(bundle)
        elif document != []:
            bundle.notes.append("Skipped: it contains no tool configs.")
    return merge_bundles([(str(path), bundle)])


def _deduplicate_tools(bundle: ConfigBundle) -> None:
    """Keeps the last of the configs that share a name, as ToolUniverse 1.5.7 does."""
    tools_by_name = {tool["name"]: tool for tool in bundle.tools}
    for tool in bundle.tools:
        if tool != tools_by_name[tool["name"]]:
            bundle.notes.append(f"Two tools are named {tool['name']!r}. Using the last config.")
    bundle.tools = list(tools_by_name.values())


def has_tools(document: Any) -> bool:
    entries = document if isinstance(document, list) else [document]
    return any(
        isinstance(entry, dict)
        and not entry.keys().isdisjoint(("name", "tool_name", "parameter"))
        # ToolUniverse's list of API keys has a name and a type in each entry too.
        and "requirement" not in entry
        and not entry.keys().isdisjoint(("type", "parameter", "description"))
        for entry in entries
    )


def add_tools(bundle: ConfigBundle, document: list[Any] | JsonObject) -> None:
    for index, entry in enumerate(document if isinstance(document, list) else [document], 1):
        name = entry.get("name") if isinstance(entry, dict) else None
        with prefix_errors(f"tool {name or index!r}"):
            config = normalize_tool(entry)
            try:
                if config.get("type") == AUTOLOADER_TYPE:
                    bundle.upstreams.append(_build_autoloader_upstream(config, bundle.notes))
                else:
                    bundle.tools.append(_resolve_tool_origin(config, bundle.notes))
            except MissingSecretError as error:
                if not config.get("required_api_keys"):
                    raise
                bundle.notes.append(f"Skipped {config['name']!r}. {error}")


def normalize_tool(entry: Any) -> JsonObject:
    """Returns a copy of `entry` with a `name` and a standard JSON Schema. Other keys are kept."""
    if not isinstance(entry, dict):
        raise ConfigError("A tool config must be an object with `name`, `type` and `parameter`.")
    name = entry.get("name", entry.get("tool_name"))
    if name is None:
        reject_key_typos(entry, ["name"])
    if not isinstance(name, str) or not name.strip() or not name.isprintable():
        raise ConfigError("`name` must be a string of printable characters.")
    if not isinstance(entry.get("type", ""), str):
        raise ConfigError("`type` must be a string, such as BaseRESTTool.")
    config = entry | {"name": name}
    if config.get("description", "") is None:
        del config["description"]
    if isinstance(remote := config.get("remote_info"), dict) and "mcp_tool_name" in remote:
        config["remote_info"] = {"tool_name": remote["mcp_tool_name"]} | remote
    if isinstance(schema := config.get("parameter"), dict):
        config["parameter"] = _normalize_required(schema)
    elif config.pop("parameter", None) is not None:
        raise ConfigError("`parameter` must be a JSON Schema object.")
    return config


def _normalize_required(schema: Any) -> Any:
    """Moves `required: true` from each property to its object's list."""
    if not isinstance(schema, dict):
        return schema
    result = map_subschemas(schema, _normalize_required, ("items", "properties"))
    if isinstance(result.get("required", []), bool | None):
        del result["required"]
    subschemas = {k: v for k, v in get_properties(schema).items() if isinstance(v, dict)}
    flagged_names = [name for name in subschemas if subschemas[name].get("required") is True]
    if flagged_names and isinstance(required := result.get("required", []), list):
        listed_names = set(map(str, required))
        result["required"] = required + [name for name in flagged_names if name not in listed_names]
    return result


def get_tool_url(config: JsonObject) -> str:
    """Returns an empty string if `config` has no URL where its `type` requires one."""
    section, key = URL_KEYS.get(str(config.get("type")), ("", ""))
    url = config[section].get(key) if isinstance(config.get(section), dict) else None
    return url if isinstance(url, str) else ""


def _resolve_tool_origin(config: JsonObject, notes: list[str]) -> JsonObject:
    if url := get_tool_url(config):
        section, key = URL_KEYS[config["type"]]
        config[section] = config[section] | {key: resolve_origin(url, notes)}
    return config


def _build_autoloader_upstream(config: JsonObject, notes: list[str]) -> UpstreamSpec:
    """Raises `MissingSecretError` if an environment variable in `server_url` is not set."""
    loader = convert_to_model(config, AutoLoader)
    headers = {name: _convert_variables(value) for name, value in (loader.headers or {}).items()}
    for name, source in (loader.http_headers_from_env or {}).items():
        header = EnvHeader(source) if isinstance(source, str) else source
        if read_variables([header.env]) or header.env not in loader.optional_api_keys:
            headers[name] = f"{header.prefix}${{env:{header.env}}}"
    url = resolve_origin(_convert_variables(loader.server_url), notes)
    path, separator, query = url.partition("?")
    if not path.rstrip("/").endswith("/mcp"):
        path = path.rstrip("/") + "/mcp"
    if loader.strict_tool_contracts:
        notes.append(f"The tool contracts of {loader.name!r} are not checked against its server.")
    return UpstreamSpec(
        name=loader.name,
        urls=(path + separator + query,),
        prefix=loader.tool_prefix,
        only=loader.selected_tools or None,
        headers=headers,
        auth_env=loader.auth_env or "",
        allow_http=loader.allow_http,
        handshake_timeout=loader.timeout,
    )


def _convert_variables(text: str) -> str:
    return _VARIABLE.sub(lambda match: f"${{env:{match[1] or match[2]}}}", text)
