"""Reads a config file of any supported format, detected from its content."""

import os
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from mesh_config.bundle import ConfigBundle, merge_bundles
from mesh_config.connections_json import parse_connections
from mesh_config.conversion import prefix_errors, reject_key_typos
from mesh_config.mcp_servers import has_servers, parse_servers
from mesh_config.mesh_yaml import parse_mesh_file
from mesh_config.parsing import read_document
from mesh_config.tool_json import add_tools, has_tools
from mesh_core.errors import ConfigError
lazy from mesh_config.openapi.document import parse_openapi

PathLike = str | os.PathLike[str]
_ROOT_KEYS = ("mcpServers", "servers", "connections", "upstreams", "openapi")


def read_configs(
    paths: Iterable[PathLike], *, server: str = "", prefix: str | None = None
) -> ConfigBundle:
    """Merges the files. `server` and `prefix` override an OpenAPI document's values."""

    def read_file(path: PathLike) -> tuple[str, ConfigBundle]:
        with prefix_errors(path):
            document = read_document(Path(path))
            return str(path), _parse_config(document, Path(path), server, prefix)

    return merge_bundles(map(read_file, paths))


def _parse_config(document: Any, path: Path, server: str, prefix: str | None) -> ConfigBundle:
    if document is None:
        raise ConfigError("The file is empty. Add `upstreams:` or `tools:`.")
    if not isinstance(document, dict | list):
        raise ConfigError("Not a config file. Expected YAML or JSON with `upstreams:` or `tools:`.")
    if _has_connections(document):
        return parse_connections(document)
    if isinstance(document, list) or has_tools(document):
        bundle = ConfigBundle()
        add_tools(bundle, document)
        return bundle
    if "swagger" in document or isinstance(document.get("openapi"), str | float):
        return parse_openapi(document, path, server=server, prefix=prefix)
    directory = path.parent.resolve()
    if has_servers(document):
        return parse_servers(document, directory)
    reject_key_typos(document, _ROOT_KEYS)
    return parse_mesh_file(document, directory)


def _has_connections(document: dict[str, Any] | list[Any]) -> bool:
    if isinstance(document, dict):
        return "connections" in document and "name" not in document
    return any(isinstance(e, dict) and "kind" in e and "type" not in e for e in document)
