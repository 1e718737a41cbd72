"""Reads the MCP server lists of Claude Desktop, Cursor and VS Code."""

import os
import re
from collections.abc import Container
from dataclasses import dataclass
from pathlib import Path, PureWindowsPath
from typing import Any

import msgspec
lazy from dotenv import dotenv_values

from mesh_config import conversion, paths
from mesh_config.bundle import ConfigBundle, deduplicate_prefixes
from mesh_config.mesh_yaml import read_upstream
from mesh_config.models import ServerEntry
from mesh_core.encoding import jsonio
from mesh_core.encoding.jsonio import JsonObject
from mesh_core.errors import ConfigError
from mesh_core.model.tool import remove_nulls
from mesh_core.model.tool_names import slugify_name
from mesh_core.secrets.detection import is_secret_name
from mesh_core.secrets.references import has_reference
from mesh_core.settings import read_variable

_MESH_PROGRAMS = ("tooluniverse", "tooluniverse-smcp-stdio")
_VARIABLE = re.compile(r"\$\{([^{}$]*)\}")
_SHELL_VARIABLE = re.compile(r"([A-Za-z_]\w*)(?::-(.*))?", re.ASCII)


class _InputEntry(msgspec.Struct):
    id: str
    default: str | None = None
    password: bool = False


class _ServersFile(msgspec.Struct, rename={"portable": "mcpServers"}):
    portable: dict[str, JsonObject] = {}
    servers: dict[str, JsonObject] = {}
    inputs: list[_InputEntry] = []


def has_servers(document: JsonObject) -> bool:
    return not {"mcpServers", "servers"}.isdisjoint(_get_servers_section(document))


def _get_servers_section(document: JsonObject) -> JsonObject:
    """VS Code's `settings.json` nests the server list under `mcp`."""
    mcp_section = document.get("mcp")
    return mcp_section if isinstance(mcp_section, dict) else document


def parse_servers(document: JsonObject, directory: Path) -> ConfigBundle:
    servers_file = conversion.convert_to_model(_get_servers_section(document), _ServersFile)
    in_workspace = directory.name in (".vscode", ".cursor") and directory.parent != Path.home()
    workspace = directory.parent if in_workspace else directory
    bundle = ConfigBundle()
    inputs = {entry.id: entry for entry in servers_file.inputs}
    variables = _VariableExpander(workspace, inputs, bundle.notes)
    for name, entry in [*servers_file.portable.items(), *servers_file.servers.items()]:
        with conversion.prefix_errors(f"server {name!r}"):
            server = _parse_server(name, entry, bundle.notes)
            if reason := _get_skip_reason(server):
                bundle.notes.append(f"Skipped {name!r}: {reason}.")
                continue
            build_config = _build_command_config if server.command else _build_url_config
            config = build_config(server, variables) | {
                "name": conversion.sanitize_name(name),
                "prefix": server.prefix,
                "allow_http": server.allow_http,
                "only": None if "*" in server.tools else server.tools,
            }
            if server.command and in_workspace:
                config["cwd"] = config["cwd"] or "."
            bundle.upstreams.append(read_upstream(config, workspace, bundle.notes))
    bundle.upstreams = deduplicate_prefixes(bundle.upstreams)
    return bundle


def _parse_server(name: str, entry: JsonObject, notes: list[str]) -> ServerEntry:
    entry = remove_nulls(entry)
    for alias, field_name in (("serverUrl", "url"), ("transport", "type")):
        if alias in entry:
            entry.setdefault(field_name, entry.pop(alias))
    for key in entry.keys() & {"args", "env", "headers"}:
        entry[key] = _stringify_members(entry[key])
    valid_keys = ServerEntry.__struct_encode_fields__
    conversion.reject_key_typos(entry, valid_keys)
    if ignored_keys := [key for key in entry if key not in valid_keys and entry[key]]:
        notes.append(f"Server {name!r}: the mesh does not use {', '.join(ignored_keys)}.")
    server = conversion.convert_to_model(entry, ServerEntry)
    if bool(server.command) == bool(server.url) and server.enabled and not server.disabled:
        raise ConfigError("A server requires either `command` or `url`.")
    return server


def _stringify_members(section: Any) -> Any:
    """The editors accept JSON numbers and booleans as arguments, variables and headers."""
    if isinstance(section, dict):
        return dict(zip(section, _stringify_members([*section.values()]), strict=True))
    if isinstance(section, list):
        return [jsonio.encode(v).decode() if isinstance(v, int | float) else v for v in section]
    return section


def _get_skip_reason(server: ServerEntry) -> str:
    if server.disabled or not server.enabled:
        return "it is disabled"
    if server.sandboxed:
        return "it requires a sandbox, which the mesh does not provide"
    if server.type == "ws" or server.url.startswith(("unix:", "pipe:", "ws:", "wss:")):
        return "the mesh supports only the stdio and HTTP transports"
    program = PureWindowsPath(server.command).stem
    serves_files = any(argument.endswith((".py", ".json", ".yaml")) for argument in server.args)
    if program in _MESH_PROGRAMS or (program == "tu" and not serves_files):
        return "it is the mesh itself"
    return ""


def _build_command_config(server: ServerEntry, variables: _VariableExpander) -> JsonObject:
    env = _read_env_file(server.env_file, variables) if server.env_file else {}
    env |= {k: None if v is None else variables.expand(v) for k, v in server.env.items()}
    program = [server.command.strip()] if server.args else paths.split_command(server.command)
    return {
        "command": [variables.expand(argument, env) for argument in program + server.args],
        "env": remove_nulls(env),
        "cwd": variables.expand(server.cwd) or None,
    }


def _build_url_config(server: ServerEntry, variables: _VariableExpander) -> JsonObject:
    is_sse_url = not server.type and server.url.partition("?")[0].rstrip("/").endswith("/sse")
    return {
        "url": variables.expand(server.url),
        "transport": "sse" if server.type == "sse" or is_sse_url else None,
        "headers": {k: variables.expand(v) for k, v in remove_nulls(server.headers).items()},
    }


def _read_env_file(name: str, variables: _VariableExpander) -> dict[str, str | None]:
    path = Path(paths.make_absolute(variables.expand(name), variables.workspace))
    try:
        with path.open(encoding="utf-8-sig") as file:
            return dotenv_values(stream=file, interpolate=False)
    except OSError, ValueError:
        raise ConfigError(f"`envFile` {path} is missing, or is not readable UTF-8 text.") from None


@dataclass(slots=True)
class _VariableExpander:
    """Expands the editors' `${...}` variables."""

    workspace: Path
    inputs: dict[str, _InputEntry]
    notes: list[str]

    def expand(self, value: str, env: Container[str] = ()) -> str:
        """Leaves variables that are defined in the server's `env` for the server to expand."""
        return _VARIABLE.sub(lambda m: m[0] if m[1] in env else self._resolve_variable(m[1]), value)

    def _resolve_variable(self, name: str) -> str:
        predefined_variables = {
            "workspaceFolder": self.workspace,
            "workspaceRoot": self.workspace,
            "workspaceFolderBasename": self.workspace.name,
            "userHome": Path.home(),
            "pathSeparator": os.sep,
            "/": os.sep,
        }
        if name in predefined_variables:
            return str(predefined_variables[name])
        if name.startswith("input:"):
            return self._resolve_input(name.removeprefix("input:"))
        if has_reference(f"${{{name}}}"):
            return f"${{{name}}}"
        if not (variable := _SHELL_VARIABLE.fullmatch(name)):
            hint = "Replace it with a literal value or ${env:NAME}."
            raise ConfigError(f"Only the editor can resolve ${{{name}}}. {hint}")
        if variable[2] is not None and not read_variable(variable[1]):
            self.notes.append(f"{variable[1]} is not set, so its default was stored.")
            return variable[2]
        return f"${{env:{variable[1]}}}"

    def _resolve_input(self, name: str) -> str:
        entry = self.inputs.get(name)
        if entry and entry.default and not (entry.password or is_secret_name(name)):
            return entry.default
        variable = conversion.to_identifier(slugify_name(name)).upper()
        self.notes.append(f"Cannot prompt for {name!r}. Set {variable} in the mesh's environment.")
        return f"${{env:{variable}}}"
