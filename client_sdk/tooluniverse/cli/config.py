"""`tu apply`, `tu delete` and `tu export`."""

from fnmatch import fnmatchcase
from functools import partial
from pathlib import Path

from mesh_config import NameCheck, apply_bundle, export_yaml, get_registry_address, read_configs
from mesh_core.errors import ConfigError, NotFoundError, format_suggestion
from mesh_core.interfaces.registry import Kind, Record, Ref, Registry
from tooluniverse.cli.registry_access import run_admin_action
from tooluniverse.cli.terminal import format_count, print_stderr, print_stdout


def apply_configs(
    *files: Path,
    server: str | None = None,
    prefix: str | None = None,
    allow_unknown_tools: bool = False,
) -> None:
    """Store the upstreams and tools of config files, atomically.

    Args:
        files: Mesh YAML, tool JSON, mcpServers, connections.json or OpenAPI 3.
        server: The API's base URL. Overrides the one in an OpenAPI document.
        prefix: The name prefix for an OpenAPI document's tools.
        allow_unknown_tools: Store names in `only` and `tools` that the upstream does not list.
    """
    if not files:
        raise ConfigError("Specify a file to apply, as in `tu apply mesh.yaml`.")
    bundle = read_configs(files, server=server or "", prefix=prefix)
    is_remote = bool(get_registry_address())
    name_check = NameCheck.NONE if allow_unknown_tools else NameCheck.NEW_OR_MISSPELT
    action = partial(apply_bundle, bundle=bundle, remote=is_remote, name_check=name_check)
    result = run_admin_action(action)
    for message in bundle.notes:
        print_stderr(message)
    upstream_count = format_count(len(bundle.upstreams), "upstream")
    summary = f"{upstream_count} and {format_count(len(bundle.tools), 'tool')}"
    print_stdout(f"Applied {summary}: {len(result.changed) or 'nothing'} changed.")


def delete_configs(*names: str) -> None:
    """Delete stored upstreams and tool configs, atomically.

    Args:
        names: Names as `tu export` prints them, or glob patterns.
    """
    if not names:
        raise ConfigError("Specify an upstream or tool to delete, as in `tu delete my_tool`.")

    async def delete_matches(registry: Registry) -> list[Ref]:
        stored_refs = [Ref(record.kind, record.name) for record in await _list_configs(registry)]
        refs: dict[Ref, None] = {}
        for name in names:
            matches = [ref for ref in stored_refs if ref.name == name]
            matches = matches or [ref for ref in stored_refs if fnmatchcase(ref.name, name)]
            if not matches:
                hint = format_suggestion(name, (r.name for r in stored_refs)) or " See `tu export`."
                raise NotFoundError(f"No stored upstream or tool matches {name!r}.{hint}")
            refs |= dict.fromkeys(matches)
        await registry.apply(deletes=list(refs))
        return list(refs)

    for ref in run_admin_action(delete_matches):
        print_stdout(f"Deleted {ref.kind} {ref.name}.")


def export_configs() -> None:
    """Print the stored upstreams and tools as YAML that `tu apply` reads."""
    print(export_yaml(run_admin_action(_list_configs)), end="")


async def _list_configs(registry: Registry) -> list[Record]:
    return [*await registry.list(Kind.UPSTREAM), *await registry.list(Kind.TOOL)]
