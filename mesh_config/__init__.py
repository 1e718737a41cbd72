"""Reads config files of each supported format, stores their entries, and exports them."""

lazy from mesh_config.apply import apply_bundle
lazy from mesh_config.bundle import ConfigBundle
lazy from mesh_config.connections_json import normalize_mcp_url
lazy from mesh_config.conversion import convert_to_model, prefix_errors
lazy from mesh_config.export import export_yaml
lazy from mesh_config.formats import read_configs
lazy from mesh_config.mesh_yaml import read_upstream
lazy from mesh_config.parsing import read_document
lazy from mesh_config.registry_factory import (
    get_registry_address,
    has_local_registry,
    open_local_registry,
)
lazy from mesh_config.tool_json import URL_KEYS, normalize_tool, read_tools
lazy from mesh_config.tool_names import NameCheck, describe_unmatched_patterns
