"""`tu doctor`: checks the local setup, or with `--forward` a server to be shared."""

import asyncio
import os
from collections.abc import Iterator

import msgspec

from invoker_service import InvokerService
from mcp_bridge.tunnel_agent import run_preflight
from mesh_core.errors import MeshError
from mesh_core.model.principal import LOCAL
from mesh_core.model.upstream import UpstreamSpec
from mesh_core.runtime.data_directory import get_data_directory
from tooluniverse.cli.error_handling import ExitCode
from tooluniverse.cli.output import TEXT_FORMAT, OutputFormat
from tooluniverse.cli.sdk_factory import MeshAddress
from tooluniverse.cli.sharing_flags import DEFAULT_SHARING_FLAGS, SharingFlags
from tooluniverse.cli.status import list_upstream_errors, read_status
from tooluniverse.cli.terminal import format_count

_HANDSHAKE_TIMEOUT_SECONDS = 10.0


class CheckResult(msgspec.Struct, frozen=True):
    name: str
    ok: bool
    # The check's result and, on failure, a hint.
    detail: str


def run_checks(
    *,
    name: str | None = None,
    sharing: SharingFlags = DEFAULT_SHARING_FLAGS,
    mesh: MeshAddress = "",
    output: OutputFormat = TEXT_FORMAT,
) -> int:
    """Check the data directory, the tools and every upstream, or a server to be shared.

    Args:
        name: With --forward, the name to share the server under.
    """
    with output.open_writer() as writer:
        if sharing.forward:
            checks = [_check_manifest(sharing), _check_key(sharing, name or "")]
        else:
            checks = [_check_data_directory(), *_check_tools(mesh)]
        is_ok = all(check.ok for check in checks)
        if writer.is_json:
            writer.write_json({"ok": is_ok, "checks": checks})
        else:
            rows = [(check.name, "ok" if check.ok else "FAILED", check.detail) for check in checks]
            writer.write_table(("check", "result", "detail"), rows)
    return ExitCode.OK if is_ok else ExitCode.FAILED


def _check_data_directory() -> CheckResult:
    directory = get_data_directory().absolute()
    existing_path = next(path for path in (directory, *directory.parents) if path.exists())
    if existing_path.is_dir() and os.access(existing_path, os.W_OK):
        return CheckResult("home", True, str(directory))
    detail = f"{directory} is not writable. Change its permissions, or set TOOLUNIVERSE_HOME."
    return CheckResult("home", False, detail)


def _check_tools(mesh: str) -> Iterator[CheckResult]:
    try:
        status = read_status(mesh)
    except MeshError as error:
        yield CheckResult("mesh", False, str(error))
        return
    errors = status["problems"]
    location = f"the mesh at {status['mesh']}" if status["mesh"] else "the local configuration"
    summary = f"{format_count(status['total_tools'], 'tool')} in {location}"
    yield CheckResult("tools", not errors, " ".join(errors) or summary)
    for upstream in status["upstreams"]:
        errors, health = list_upstream_errors(upstream), upstream["health"]
        state = "not running, so not checked" if health == "idle" else health
        detail = " ".join(errors) or f"{state}, {format_count(upstream['tools'], 'tool')}"
        yield CheckResult(upstream["name"], not errors and health != "down", detail)


def _check_manifest(sharing: SharingFlags) -> CheckResult:
    """Discovers the tools of the server with an invoker, to report any that a mesh would skip."""
    url = sharing.get_forward_url()
    upstream = UpstreamSpec(
        "forwarded",
        (url,),
        auth_env=sharing.auth_env or "",
        allow_http=sharing.allow_http,
        prefix="",
        handshake_timeout=_HANDSHAKE_TIMEOUT_SECONDS,
    )
    tools, errors = asyncio.run(_discover_tools(upstream))
    if errors:
        return CheckResult("manifest", False, " ".join(errors))
    if not tools:
        return CheckResult("manifest", False, f"{url} exposes no tools. Add a tool and restart.")
    suffix = f" and {len(tools) - 10} more" if len(tools) > 10 else ""
    return CheckResult("manifest", True, f"{url} exposes {', '.join(tools[:10])}{suffix}.")


def _check_key(sharing: SharingFlags, name: str) -> CheckResult:
    try:
        run_preflight(config := sharing.read_config(name))
    except MeshError as error:
        return CheckResult("key", False, str(error))
    return CheckResult("key", True, f"{config.service} accepts this computer key.")


async def _discover_tools(upstream: UpstreamSpec) -> tuple[list[str], list[str]]:
    invoker = InvokerService()
    try:
        invoker.update_overlay(upstreams=[upstream])
        await invoker.discover()
        status = await invoker.get_status(LOCAL)
        errors = [error for entry in status.upstreams for error in entry.problems]
        return list(invoker.snapshot.tools), [*errors, *status.problems]
    finally:
        await invoker.close()
