"""`tu service` (alias `tuplatform-service`): shares tools from a background service."""

import json
import socket
import sys
from pathlib import Path
from typing import Annotated, NoReturn

from cyclopts import Parameter

from mcp_bridge.tunnel_agent import ServiceManager, get_service_manager
from mesh_core.errors import ConfigError, NotFoundError, UnavailableError
from mesh_core.model.tool_names import slugify_name
from mesh_core.runtime.data_directory import get_data_directory, write_private_file
from mesh_core.runtime.proxy import get_network_environment
from mesh_core.settings import Setting, read_variables, set_variables
from tooluniverse.cli.app import create_app, dispatch_command
from tooluniverse.cli.error_handling import ExitCode, run_program
from tooluniverse.cli.output import TEXT_FORMAT, OutputFormat
from tooluniverse.cli.sharing_flags import DEFAULT_SHARING_FLAGS, SharingFlags
from tooluniverse.cli.terminal import print_stderr, print_stdout
lazy from mcp_bridge.tunnel_agent import run_preflight

# A service starts with a minimal environment, and needs these to find programs and the mesh.
_INHERITED_ENV_VARS = ("PATH", "TOOLUNIVERSE_HOME")

_RawArgument = Annotated[str, Parameter(allow_leading_hyphen=True)]
app = create_app("service", help="Share tools in the background, under systemd or launchd.")


@app.command(name="install")
def install_service(
    *files: Path,
    name: str = "",
    sharing: SharingFlags = DEFAULT_SHARING_FLAGS,
    no_start: bool = False,
) -> None:
    """Share now and at each login. The computer key is stored in an owner-only file.

    Args:
        files: Python files whose tools to share.
        name: The computer's name on the mesh.
        no_start: Only write the files.
    """
    manager = get_service_manager()
    arguments = _build_share_arguments(files, sharing)
    name = name or (files[0].stem if files else socket.gethostname())
    config = sharing.read_config(name)
    arguments += [f"--name={name}", f"--service={config.service}"]
    arguments += ["--allow-http"] if sharing.allow_http else []
    environment = read_variables(_INHERITED_ENV_VARS) | get_network_environment()
    if sharing.auth_env:
        arguments.append(f"--auth-env={sharing.auth_env}")
        environment[sharing.auth_env] = sharing.read_token()
    try:
        run_preflight(config)
    except UnavailableError as error:
        print_stderr(f"Note: {error} The service will keep retrying.")
    unit = slugify_name(name)
    _write_unit(manager, unit, arguments, environment | {Setting.SERVICE_KEY: config.key})
    if not no_start:
        _start_unit(manager, unit)
    print_stdout(f"Installed {manager.get_unit_path(unit)}\nIts log: {manager.get_log_hint(unit)}")


@app.command(name="status")
def show_service_status(name: str = "", *, output: OutputFormat = TEXT_FORMAT) -> int:
    """Show whether each installed service is running. Exits 1 unless all are."""
    manager = get_service_manager()
    with output.open_writer() as writer:
        states = {unit: manager.is_running(unit) for unit in _select_units(manager, name)}
        entries, rows = [], []
        for unit, is_up in states.items():
            entries.append({"name": unit, "running": is_up, "unit": manager.get_unit_path(unit)})
            rows.append((unit, "running" if is_up else "stopped", manager.get_log_hint(unit)))
        if writer.is_json:
            writer.write_json(entries)
        else:
            writer.write_table(("name", "state", "log"), rows)
    return ExitCode.OK if all(states.values()) else ExitCode.FAILED


@app.command(name="uninstall")
def uninstall_service(name: str = "") -> None:
    """Stop a service, and delete its unit and its computer key."""
    manager = get_service_manager()
    unit, *other_units = _select_units(manager, name)
    if other_units:
        raise ConfigError(f"Specify the service to uninstall: {', '.join([unit, *other_units])}.")
    try:
        manager.stop(unit)
    except UnavailableError as error:
        print_stderr(f"Note: {error} If the service is running, stop it manually.")
    _delete_unit(manager, unit)
    print_stdout(f"Uninstalled {unit}.")


@app.command(name="run", show=False)
def run_service(secrets: Path, /, *arguments: _RawArgument) -> int:
    """The unit's entry point. Loads `secrets`, since launchd has no environment files."""
    try:
        set_variables(json.loads(secrets.read_bytes()))
    except OSError, ValueError, TypeError:
        raise ConfigError(f"{secrets} cannot be read. Run `tu service install` again.") from None
    return dispatch_command(["serve", *arguments]) or ExitCode.OK


def _build_share_arguments(files: tuple[Path, ...], sharing: SharingFlags) -> list[str]:
    if bool(files) == bool(sharing.forward):
        raise ConfigError("Specify either Python files or --forward URL.")
    if missing_files := [file for file in files if not file.is_file()]:
        raise ConfigError(f"{missing_files[0]} is not a file. Check the path.")
    if sharing.forward:
        return [f"--forward={sharing.get_forward_url()}"]
    return [*(str(file.resolve()) for file in files), "--share"]


def _get_secrets_path(unit: str) -> Path:
    return get_data_directory().resolve() / "services" / f"{unit}.json"


def _write_unit(manager: ServiceManager, unit: str, args: list[str], env: dict[str, str]) -> None:
    # -P keeps the working directory off the import path.
    command = [sys.executable, "-P", "-m", __spec__.name, "run", str(_get_secrets_path(unit))]
    text = manager.render_unit(unit, [*command, *args], Path.cwd())
    write_private_file(_get_secrets_path(unit), json.dumps(env, indent=2))
    write_private_file(manager.get_unit_path(unit), text)


def _start_unit(manager: ServiceManager, unit: str) -> None:
    try:
        manager.start(unit)
    except UnavailableError as error:
        _delete_unit(manager, unit)
        message = f"{error} The unit was removed. Pass --no-start to only write the files."
        raise UnavailableError(message) from None


def _delete_unit(manager: ServiceManager, unit: str) -> None:
    manager.get_unit_path(unit).unlink(missing_ok=True)
    _get_secrets_path(unit).unlink(missing_ok=True)


def _select_units(manager: ServiceManager, name: str) -> list[str]:
    units = manager.list_units()
    if matches := [unit for unit in units if not name or unit == slugify_name(name)]:
        return matches
    name_clause = f" named {name!r}" if name else ""
    raise NotFoundError(f"No service{name_clause} is installed. `tu service install` adds one.")


def main() -> NoReturn:
    run_program(lambda: dispatch_command(["service", *sys.argv[1:]]))


if __name__ == "__main__":
    main()
