"""`tu connect`, `tu connections` and `tu disconnect`. None of them contacts an MCP server."""

import shutil
import sys
from contextlib import suppress
from pathlib import Path
from typing import Annotated
from urllib.parse import urlsplit

import msgspec
from cyclopts import Parameter

import mesh_config
from mesh_config import ConfigBundle, apply_bundle, get_registry_address, normalize_mcp_url
from mesh_core.encoding import jsonio
from mesh_core.encoding.jsonio import JsonObject
from mesh_core.errors import ConfigError, NotFoundError, format_suggestion
from mesh_core.interfaces.registry import Kind, Ref, Registry
from mesh_core.model.tool_names import slugify_name
from mesh_core.model.upstream import UpstreamSpec
from mesh_core.secrets.redaction import strip_url_credentials
from mesh_core.sharing.publication import parse_publication_id
from tooluniverse.cli.output import TEXT_FORMAT, OutputFormat
from tooluniverse.cli.published_tools import connect_published_tool, is_published_target
from tooluniverse.cli.registry_access import get_current_revision, run_admin_action, select_registry
from tooluniverse.cli.terminal import print_stderr, print_stdout


def add_connection(
    target: str | None = None,
    /,
    *,
    name: str | None = None,
    auth_env: str | None = None,
    replica: list[str] | None = None,
    trust_read_only: bool = False,
    allow_http: bool = False,
    env: list[str] | None = None,
    platform: bool = False,
    service: str | None = None,
    command: Annotated[list[str] | None, Parameter(show=False, allow_leading_hyphen=True)] = None,
) -> None:
    """Add an MCP server by its URL, or as `--name NAME -- COMMAND...`, or a published tool.

    Args:
        target: The server's URL, or a published tool's discover URL or UUID.
            For a stdio server: tu connect --name NAME -- COMMAND...
        name: The upstream's name, which prefixes its tool names. By default, the hostname.
        auth_env: The environment variable that contains the bearer token. Only its name is stored.
        replica: Another URL of the same server. Repeatable.
        trust_read_only: Retry tools that the server annotates as read-only.
        allow_http: Allow sending the token over plain HTTP, on a trusted network.
        env: NAME=VALUE for a command, or NAME alone to inherit the mesh's value. Repeatable.
        platform: Treat the target as a published tool, regardless of its format.
        service: The mesh or platform that published the tool.
    """
    if bool(target) == bool(command):
        raise ConfigError("Specify a URL, or `--name NAME -- COMMAND...`, but not both.")
    if target and (platform or is_published_target(target)):
        connect_published_tool(target, name=name, service=service)
        return
    if target:
        entry = _build_http_entry([target, *(replica or ())], name, env)
    elif name and (replica or auth_env):
        raise ConfigError("--replica and --auth-env require a URL. For a command, use --env.")
    else:
        entry = _build_stdio_entry(command or [], name, env or [])
    entry |= {"auth_env": auth_env, "allow_http": allow_http}
    if trust_read_only:
        entry["policy"] = {"trust_read_only": True}
    notes: list[str] = []
    spec = mesh_config.read_upstream(entry, Path.cwd(), notes)
    is_changed = run_admin_action(lambda registry: _save_upstream(registry, spec, notes))
    for message in dict.fromkeys(notes):
        print_stderr(message)
    verb = "Connected" if is_changed else "Already connected"
    print_stdout(f"{verb}: {spec.name}. Its tools' names start with {spec.tool_prefix}")
    if sys.stderr.isatty():
        print_stderr("No request was sent to the server. Run `tu doctor` to check its health.")


def _build_http_entry(addresses: list[str], name: str | None, env: list[str] | None) -> JsonObject:
    if env:
        raise ConfigError("--env requires a command. For a server's token, use --auth-env.")
    urls = [normalize_mcp_url(address) for address in addresses]
    first_url = urlsplit(urls[0])
    transport = "sse" if first_url.path.endswith("/sse") else None
    name = first_url.hostname if name is None else name
    return {"name": name, "urls": urls, "transport": transport}


def _build_stdio_entry(command: list[str], name: str | None, env: list[str]) -> JsonObject:
    if not name:
        raise ConfigError("A command requires --name: `tu connect --name NAME -- COMMAND...`.")
    program = command[0]
    if not (get_registry_address() or shutil.which(Path(program).expanduser())):
        raise ConfigError(f"Program {program!r} was not found. Install it, or specify its path.")
    pairs = [assignment.partition("=") for assignment in env]
    values = {key: value if separator else f"env:{key}" for key, separator, value in pairs}
    return {"name": name, "command": command, "env": values}


async def _save_upstream(registry: Registry, spec: UpstreamSpec, notes: list[str]) -> bool:
    """Replaces the connection with the same URL. Rejects a name that another server uses."""
    revision, renamed_refs = await get_current_revision(registry), []
    for old_spec in await _list_upstreams(registry):
        same_server = bool(spec.urls) and _get_first_url(old_spec) == _get_first_url(spec)
        if old_spec.name != spec.name:
            renamed_refs += [Ref(Kind.UPSTREAM, old_spec.name)] if same_server else []
        elif same_server or (spec.command and old_spec.command == spec.command):
            spec = _merge_settings(spec, old_spec)
        else:
            raise ConfigError(
                f"{old_spec.name!r} is already connected to a different server. Change --name, or"
                " `tu disconnect` it first."
            )
    bundle, is_remote = ConfigBundle([spec], notes=notes), bool(get_registry_address())
    result = await apply_bundle(
        registry, bundle, remote=is_remote, deletes=renamed_refs, if_revision=revision
    )
    return bool(result.changed)


def _merge_settings(new: UpstreamSpec, old: UpstreamSpec) -> UpstreamSpec:
    """Returns `old` with the fields that CLI flags can set taken from `new`."""
    flag_fields = ("urls", "command", "transport", "env", "cwd", "auth_env", "allow_http")
    policy = msgspec.structs.replace(old.policy, trust_read_only=new.policy.trust_read_only)
    return msgspec.structs.replace(old, policy=policy, **{f: getattr(new, f) for f in flag_fields})


def _get_first_url(spec: UpstreamSpec) -> str:
    return strip_url_credentials(spec.urls[0]) if spec.urls else ""


def list_connections(*, output: OutputFormat = TEXT_FORMAT) -> None:
    """List the connected servers and published tools."""
    with output.open_writer() as writer:
        is_absent = not (select_registry().address or mesh_config.has_local_registry())
        entries = [] if is_absent else list(run_admin_action(_read_connections).values())
        if writer.is_json:
            writer.write_json(entries)
        elif entries:
            writer.write_table(("name", "kind", "tools", "target"), map(_format_row, entries))
        else:
            print_stderr("No connections exist. Add a server with `tu connect URL`.")


def remove_connection(target: str, /) -> None:
    """Remove a connection.

    Args:
        target: The connection's name, prefix or URL; or a published tool's UUID or discover URL.
    """

    async def delete_match(registry: Registry) -> str:
        entries = await _read_connections(registry)
        refs = [ref for ref, entry in entries.items() if entry["name"] == target]
        refs = refs or [ref for ref, entry in entries.items() if _matches_target(entry, target)]
        if not refs:
            hint = format_suggestion(target, (r.name for r in entries)) or " See `tu connections`."
            raise NotFoundError(f"No connection matches {strip_url_credentials(target)!r}.{hint}")
        if len(refs) > 1:
            names = " and ".join(ref.name for ref in refs)
            raise ConfigError(f"TARGET is ambiguous: it matches {names}. Specify one by name.")
        await registry.apply(deletes=refs)
        return refs[0].name

    print_stdout(f"Disconnected {run_admin_action(delete_match)}.")


def _matches_target(entry: JsonObject, target: str) -> bool:
    if entry["kind"] == "platform":
        is_same_name = entry["tool_name"] == f"remote_{slugify_name(target)}"
        return bool(is_same_name or entry["resource_id"] == parse_publication_id(target))
    if "://" not in target:
        return bool(target) and entry["prefix"] in (target, f"{slugify_name(target)}_")
    urls = {strip_url_credentials(target)}
    with suppress(ConfigError):
        urls.add(strip_url_credentials(normalize_mcp_url(target)))
    return not urls.isdisjoint(entry.get("urls", ()))


async def _list_upstreams(registry: Registry) -> list[UpstreamSpec]:
    records = await registry.list(Kind.UPSTREAM)
    return [msgspec.json.decode(record.spec, type=UpstreamSpec) for record in records]


async def _read_connections(registry: Registry) -> dict[Ref, JsonObject]:
    """Returns the connections as entries of ToolUniverse 1.5.7's `connections.json`."""
    upstreams = await _list_upstreams(registry)
    entries = {Ref(Kind.UPSTREAM, spec.name): _build_entry(spec) for spec in upstreams}
    for record in await registry.list(Kind.TOOL):
        if b'"PlatformTool"' in record.spec:
            config = jsonio.decode(record.spec)
            if config.get("type") == "PlatformTool":
                entry = {"kind": "platform", "name": record.name, "tool_name": record.name}
                location = {key: config["fields"][key] for key in ("resource_id", "base_url")}
                entries[Ref(Kind.TOOL, record.name)] = entry | location
    return entries


def _build_entry(spec: UpstreamSpec) -> JsonObject:
    urls = [strip_url_credentials(url) for url in spec.urls]
    kind = "computer" if spec.owner else "stdio" if spec.command else "mcp"
    optional_fields = {"url": _get_first_url(spec), "urls": urls, "command": spec.command}
    optional_fields |= {"auth_env": spec.auth_env, "owner": spec.owner}
    entry = {"kind": kind, "name": spec.name, "prefix": spec.tool_prefix}
    return entry | {key: value for key, value in optional_fields.items() if value}


def _format_row(entry: JsonObject) -> tuple[str, ...]:
    target = entry.get("urls") or entry.get("command") or [entry.get("resource_id", "")]
    tools = entry.get("tool_name") or f"{entry['prefix']}*"
    return entry["name"], entry["kind"], tools, " ".join(target)
