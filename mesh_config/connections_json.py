"""Reads `connections.json`, where ToolUniverse 1.5.7 saves the results of `tu connect`."""

import os
from pathlib import Path
from typing import Any, Literal
from urllib.parse import urlsplit

import msgspec

from mesh_config.bundle import ConfigBundle, deduplicate_prefixes, merge_bundles
from mesh_config.conversion import convert_to_model, prefix_errors, reject_key_typos, sanitize_name
from mesh_config.parsing import read_document
from mesh_config.tool_json import normalize_tool
from mesh_core.encoding.jsonio import JsonObject
from mesh_core.errors import ConfigError
from mesh_core.model.tool import remove_nulls
from mesh_core.model.tool_names import slugify_name
from mesh_core.model.upstream import UpstreamSpec, check_url
from mesh_core.settings import Setting


class _ConnectionsFile(msgspec.Struct):
    connections: list[JsonObject]
    version: int = 1


class _ConnectionEntry(msgspec.Struct):
    kind: Literal["mcp", "platform"]


class _McpEntry(_ConnectionEntry, kw_only=True):
    url: str
    name: str = ""
    prefix: str | None = None
    auth_env: str = ""


class _PlatformEntry(_ConnectionEntry, kw_only=True):
    resource_id: str
    base_url: str
    name: str = ""
    tool_name: str = ""
    description: str = ""
    input_schema: JsonObject | None = None


def get_connections_path() -> Path:
    configured_path = Setting.CONNECTIONS_FILE.read()
    return Path(configured_path or "~/.tooluniverse/connections.json").expanduser()


def normalize_mcp_url(text: str) -> str:
    """Returns the URL as `tu connect` stores it: `/mcp` is appended unless it ends in `/sse`."""
    url = text.strip()
    check_url(url)
    parts = urlsplit(url)
    path = parts.path.rstrip("/")
    if not path.endswith(("/mcp", "/sse")):
        path += "/mcp"
    return parts._replace(path=path, fragment="").geturl()


def read_connections(path: str | os.PathLike[str]) -> ConfigBundle:
    with prefix_errors(path):
        bundle = parse_connections(read_document(Path(path)))
    return merge_bundles([(str(path), bundle)])


def parse_connections(document: Any) -> ConfigBundle:
    document = {"connections": document} if isinstance(document, list) else document
    file = convert_to_model(document, _ConnectionsFile)
    if file.version != 1:
        raise ConfigError(f"Version {file.version} is not supported. `version` must be 1.")
    bundle = ConfigBundle()
    for index, entry in enumerate(map(remove_nulls, file.connections), 1):
        with prefix_errors(f"connection {entry.get('name') or index!r}"):
            if convert_to_model(entry, _ConnectionEntry).kind == "mcp":
                reject_key_typos(entry, _McpEntry.__struct_fields__)
                bundle.upstreams.append(_build_upstream(convert_to_model(entry, _McpEntry)))
            else:
                reject_key_typos(entry, _PlatformEntry.__struct_fields__)
                bundle.tools.append(_build_tool_config(convert_to_model(entry, _PlatformEntry)))
    # ToolUniverse 1.5.7 allows nested prefixes, but the registry rejects them.
    previous_upstreams, bundle.upstreams = bundle.upstreams, deduplicate_prefixes(bundle.upstreams)
    for old_spec, new_spec in zip(previous_upstreams, bundle.upstreams, strict=True):
        if new_spec != old_spec:
            change = f"The tools of {old_spec.name!r} now start with {new_spec.tool_prefix}"
            cause = f"{old_spec.tool_prefix} overlaps another connection's prefix"
            bundle.notes.append(f"{change}, since {cause}.")
    return bundle


def _build_upstream(entry: _McpEntry) -> UpstreamSpec:
    url = normalize_mcp_url(entry.url)
    name = sanitize_name(entry.name) or urlsplit(url).hostname or "remote"
    prefix = None if entry.prefix == f"{slugify_name(name)}_" else entry.prefix
    return UpstreamSpec(name=name, urls=(url,), prefix=prefix, auth_env=entry.auth_env)


def _build_tool_config(entry: _PlatformEntry) -> JsonObject:
    config = {
        "type": "PlatformTool",
        "name": entry.tool_name or f"remote_{slugify_name(entry.name)}",
        "description": entry.description or entry.name,
        "parameter": entry.input_schema or {"type": "object"},
        "fields": {"base_url": entry.base_url.rstrip("/"), "resource_id": entry.resource_id},
    }
    return normalize_tool(config)
