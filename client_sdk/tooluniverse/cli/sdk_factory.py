"""Creates the `ToolUniverse` for the commands that list and call tools."""

import logging
import sys
from typing import Annotated

from cyclopts import Parameter

from mesh_core.errors import MeshError
from mesh_core.rpc.tls import TlsConfig
from mesh_core.settings import Setting
from tooluniverse.cli.mesh_target import MeshTarget, resolve_mesh
from tooluniverse.cli.terminal import print_stderr
lazy from tooluniverse import ToolUniverse
lazy from tooluniverse.cli.prompts import prompt_user
lazy from tooluniverse.elicitation import ElicitationHandler
lazy from tooluniverse.runtime.node_info import find_running_node

_MESH_HELP = "A running mesh's gRPC host:port. By default, this process runs the tools."
MeshAddress = Annotated[str, Parameter(env_var=Setting.MESH, help=_MESH_HELP, show_default=False)]
_TASK_MESH_HELP = "A running mesh's gRPC host:port. By default, the `tu up` of the data directory."
TaskMeshAddress = Annotated[
    str, Parameter(env_var=Setting.MESH, help=_TASK_MESH_HELP, show_default=False)
]


class _StderrHandler(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        print_stderr(f"{record.levelname.capitalize()}: {record.getMessage()}")


_stderr_handler = _StderrHandler()


def open_universe(
    mesh: str | MeshTarget,
    log_level: str = "warning",
    elicitation_handler: ElicitationHandler | None = None,
) -> ToolUniverse:
    """Also adds a stderr log handler, which the SDK omits, so that load errors are visible."""
    logging.getLogger().addHandler(_stderr_handler)
    target = resolve_mesh(mesh, "call") if isinstance(mesh, str) else mesh
    log_level = Setting.LOG_LEVEL.read(log_level)
    # With None, the SDK reads the environment itself, after it has loaded a `.env` file.
    token, tls = target.token or None, None if target.tls == TlsConfig.from_env() else target.tls
    return ToolUniverse(
        mesh=target.address,
        token=token,
        tls=tls,
        log_level=log_level,
        elicitation_handler=elicitation_handler,
    )


def get_terminal_handler() -> ElicitationHandler | None:
    """Returns the handler that prompts the user, or None without a terminal."""
    if not (sys.stdin and sys.stdin.isatty() and sys.stderr.isatty()):
        return None
    # The lambda defers the import until a tool asks.
    return lambda request: prompt_user(request)


def resolve_task_mesh(mesh: str) -> MeshTarget:
    """Returns `mesh` with the API key that `tu run` uses for it, or else the running `tu up`."""
    if not (target := resolve_mesh(mesh, "call" if mesh else "status")).address:
        raise MeshError(
            "Tasks run in a mesh, and no `tu up` is running. Start one, or pass --mesh HOST:PORT."
        )
    return target


def print_running_node_hint(mesh: str) -> None:
    """Suggests `--mesh` for a missing tool: only `tu up` has the tools of its Python files."""
    if not mesh and (node := find_running_node()):
        hint = f"For the tools of its Python files, add --mesh {node.address}"
        print_stderr(f"A `tu up` is running. {hint}")
