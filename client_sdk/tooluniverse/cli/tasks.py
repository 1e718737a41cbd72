"""`tu task`: lists, inspects, waits for and cancels the tasks of a running mesh."""

import warnings
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from datetime import datetime

from mesh_core.encoding.jsonio import JsonObject
from mesh_core.errors import NotFoundError, UnauthenticatedError
from mesh_core.model.task import TaskInfo, TaskState
from mesh_core.settings import Setting
from tooluniverse.cli.app import create_app
from tooluniverse.cli.mesh_target import MeshTarget
from tooluniverse.cli.output import TEXT_FORMAT, OutputFormat, OutputWriter
from tooluniverse.cli.run import write_response
from tooluniverse.cli.sdk_factory import (
    TaskMeshAddress,
    get_terminal_handler,
    open_universe,
    resolve_task_mesh,
)
from tooluniverse.cli.terminal import format_one_line, open_status_line, print_stderr
from tooluniverse.results import ResultWarning
lazy from tooluniverse import Task, ToolUniverse

app = create_app("task", help="List, wait for and cancel the tasks of a running mesh.")


@app.command(name="list")
def list_tasks(*, mesh: TaskMeshAddress = "", output: OutputFormat = TEXT_FORMAT) -> None:
    """List your tasks, newest first."""
    with output.open_writer() as writer, _open_universes(mesh) as (universe, *others):
        tasks = {task.id: task for task in universe.list_tasks()}
        for other in others:
            with suppress(UnauthenticatedError):
                tasks |= {task.id: task for task in other.list_tasks()}
        infos = sorted(tasks.values(), key=lambda task: task.created_at, reverse=True)
        if writer.is_json:
            writer.write_json([_build_summary(info) for info in infos])
        elif infos:
            rows = [(t.id, t.tool, t.state, _format_time(t.created_at), t.message) for t in infos]
            writer.write_table(("id", "tool", "state", "created", "message"), rows)
        else:
            print_stderr("You have no tasks. Start one with `tu run TOOL --detach`.")


@app.command(name="get")
def show_task(
    task_id: str, /, *, mesh: TaskMeshAddress = "", output: OutputFormat = TEXT_FORMAT
) -> None:
    """Show a task's state, and its result if it has ended, without waiting."""
    with output.open_writer() as writer, _open_task(task_id, mesh) as task:
        info = task.get_info()
        summary = _build_summary(info)
        if info.input_requests:
            summary["input_requests"] = info.input_requests
        if info.state.is_final:
            response = task.result(explain=True)
            summary["result"] = response.result
            for warning in response.warnings:
                print_stderr(f"Warning: {warning}")
        if writer.is_json:
            writer.write_json(summary)
        else:
            _write_summary(writer, summary)
        if info.state is TaskState.INPUT_REQUIRED:
            print_stderr(f"To answer it, run `{_format_command('wait', task, mesh)}`.")


@app.command(name="wait")
def wait_for_task(
    task_id: str,
    /,
    *,
    explain: bool = False,
    mesh: TaskMeshAddress = "",
    output: OutputFormat = TEXT_FORMAT,
) -> int:
    """Wait for a task to end, and print what `tu run` would. Ctrl-C leaves it running.

    Args:
        task_id: The id that `tu run --detach` printed.
        explain: Also print a report to stderr: attempts, endpoint, cache state, waits, limits.
    """
    with output.open_writer() as writer, _open_task(task_id, mesh) as task:
        try:
            with open_status_line() as show_progress:
                response = task.result(stream_callback=show_progress, explain=True)
        except KeyboardInterrupt:
            wait, cancel = (_format_command(name, task, mesh) for name in ("wait", "cancel"))
            print_stderr(f"\nThe task is still running. Use `{wait}` or `{cancel}`.")
            raise
        return write_response(writer, response, explain)


@app.command(name="cancel")
def cancel_task(
    task_id: str, /, *, mesh: TaskMeshAddress = "", output: OutputFormat = TEXT_FORMAT
) -> None:
    """Cancel a task. A task that has ended keeps its result."""
    with output.open_writer() as writer, _open_task(task_id, mesh) as task:
        task.cancel()
        info = task.get_info()
        if writer.is_json:
            writer.write_json(_build_summary(info))
        elif info.state in (TaskState.SUCCEEDED, TaskState.FAILED):
            writer.write_line(f"Task {info.id} has already {info.state}, and keeps its result.")
        else:
            writer.write_line(f"Cancelled {info.id}.")


@contextmanager
def _open_universes(mesh: str) -> Iterator[list[ToolUniverse]]:
    """Yields a client for each of the user's principals.

    Commands use the admin key of a local `tu up`, whose other clients may need no API key.
    """
    targets = [target := resolve_task_mesh(mesh)]
    if target.token != Setting.API_TOKEN.read():
        targets.append(MeshTarget(target.address, tls=target.tls))
    handler = get_terminal_handler()
    with ExitStack() as stack:
        yield [stack.enter_context(open_universe(t, elicitation_handler=handler)) for t in targets]


@contextmanager
def _open_task(task_id: str, mesh: str) -> Iterator[Task]:
    # The commands print these themselves, with control characters escaped.
    warnings.simplefilter("ignore", ResultWarning)
    with _open_universes(mesh) as universes:
        yield _find_task(task_id, *universes)


def _find_task(task_id: str, universe: ToolUniverse, *others: ToolUniverse) -> Task:
    try:
        return universe.get_task(task_id)
    except NotFoundError:
        for other in others:
            with suppress(NotFoundError, UnauthenticatedError):
                return other.get_task(task_id)
        raise


def _build_summary(info: TaskInfo) -> JsonObject:
    fields = ("id", "tool", "state", "message", "created_at", "updated_at")
    return {name: getattr(info, name) for name in fields} | {"expires_at": info.expires_at or None}


def _write_summary(writer: OutputWriter, summary: JsonObject) -> None:
    for name, value in summary.items():
        label = f"{name.removesuffix('_at').replace('_', ' ')}:"
        if name in ("result", "input_requests"):
            writer.write_line(label)
            writer.write_json(value)
        elif value:
            text = _format_time(value) if name.endswith("_at") else format_one_line(value)
            writer.write_line(f"{label:<9}{text}")


def _format_time(timestamp: float) -> str:
    return datetime.fromtimestamp(timestamp).strftime("%Y-%m-%d %H:%M:%S")


def _format_command(name: str, task: Task, mesh: str) -> str:
    return f"tu task {name} {task.id}" + (f" --mesh {mesh}" if mesh else "")
