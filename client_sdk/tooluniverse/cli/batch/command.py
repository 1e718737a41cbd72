"""`tu batch`: calls a tool for each row of a file, and resumes an earlier run."""

import asyncio
import warnings
from contextlib import ExitStack, suppress
from typing import Annotated, TextIO

from cyclopts import Parameter
from cyclopts.validators import Number

from mesh_core.errors import MeshError
from mesh_core.model.outcome import Failure, Reason
from mesh_core.model.tool import ToolConfig
from mesh_core.runtime.shutdown import GracefulShutdown
from tooluniverse.cli.batch.journal import open_journal, resolve_output_path
from tooluniverse.cli.batch.output_file import OutputFile, RowStatus
from tooluniverse.cli.batch.reporting import ProgressReporter, format_summary
from tooluniverse.cli.batch.rows import read_rows
from tooluniverse.cli.batch.runner import BatchOptions, BatchRunner
from tooluniverse.cli.batch.state_file import BatchIdentity
from tooluniverse.cli.error_handling import ExitCode
from tooluniverse.cli.run import is_upstream_tool
from tooluniverse.cli.sdk_factory import MeshAddress, open_universe, print_running_node_hint
from tooluniverse.cli.terminal import (
    escape_unsafe,
    format_count,
    open_status_line,
    print_stderr,
    reserve_stdout,
)
from tooluniverse.results import ResultWarning, StaleResultWarning
from tooluniverse.runtime.batch import DEFAULT_WORKERS
lazy from tooluniverse import ToolUniverse

_MAX_WORKERS = 1024


def run_batch(
    tool: str,
    input_file: Annotated[str, Parameter(name="INPUT", allow_leading_hyphen=True)],
    /,
    *,
    output: Annotated[str, Parameter(name=("--output", "-o"))],
    max_workers: Annotated[
        int, Parameter(validator=Number(gte=1, lte=_MAX_WORKERS))
    ] = DEFAULT_WORKERS,
    timeout: Annotated[float | None, Parameter(validator=Number(gt=0, lte=1e9))] = None,
    cache: bool = False,
    mesh: MeshAddress = "",
) -> int:
    """Call a tool for each row of a file. The same command again resumes the batch.

    Args:
        tool: The tool's name.
        input_file: A JSON Lines or CSV file with one call's arguments per row, or - for stdin.
        output: The JSON Lines file to write, with one {"index", "ok", "result"} per row.
        max_workers: The maximum number of rows in flight.
        timeout: The timeout of each row, in seconds, including its waits and retries.
        cache: Use cached results, and cache new ones.
    """
    output_path = resolve_output_path(output, input_file)
    # The runner reports them with their rows.
    for category in (ResultWarning, StaleResultWarning):
        warnings.simplefilter("ignore", category)
    with reserve_stdout() as stdout, open_universe(mesh) as universe, ExitStack() as stack:
        config = _find_tool(universe, tool, mesh)
        rows = stack.enter_context(read_rows(input_file, config.get("parameter") or {}))
        for warning in rows.warnings:
            print_stderr(f"Warning: {warning}")
        identity = BatchIdentity(config["name"], rows.digest, rows.row_count)
        output_file, state = stack.enter_context(open_journal(output_path, identity))
        if done_count := output_file.statuses.count(RowStatus.SUCCEEDED):
            print_stderr(f"Resuming: {done_count:,} of {rows.row_count:,} rows already succeeded.")
            if embedded := universe._runtime.embedded:
                embedded.mark_reached(tool)
        options = BatchOptions(
            tool=tool,
            max_workers=max_workers,
            timeout=timeout,
            use_cache=cache and universe._runtime.cache_settings.is_enabled,
            requests_progress=is_upstream_tool(universe, tool),
            is_in_process=not universe._runtime.mesh_address,
        )
        with open_status_line() as show_status:
            reporter = ProgressReporter(rows.row_count, done_count, show_status)
            runner = BatchRunner(universe._dispatcher, options, rows, output_file, state, reporter)
            was_interrupted = asyncio.run(_run_until_signal(runner))
        _finalize_output(output_file, stdout, reporter.warning_count)
    if output_file.statuses.count(RowStatus.SUCCEEDED) == rows.row_count:
        return ExitCode.OK
    if reporter.has_invalid_rows:
        print_stderr("To run corrected rows, put them in a new input file, with another --output.")
    if runner.is_stopping:
        print_stderr("Run the same command again to resume.")
    else:
        print_stderr("Run the same command again to retry the failed rows where that is safe.")
    return ExitCode.INTERRUPTED if was_interrupted else ExitCode.FAILED


def _find_tool(universe: ToolUniverse, name: str, mesh: str) -> ToolConfig:
    universe.load_tools(discover=False)
    config = universe._dispatcher.describe_tool(name)
    if isinstance(config, Failure):
        if config.reason is Reason.UNKNOWN_TOOL:
            print_running_node_hint(mesh)
        raise MeshError(config.text)
    return config


async def _run_until_signal(runner: BatchRunner) -> bool:
    """The first signal stops new rows, and the second aborts. Returns whether one arrived."""
    task, shutdown = asyncio.create_task(runner.run()), GracefulShutdown()
    has_signal = asyncio.Event()

    def handle_signal() -> None:
        runner.is_stopping = True
        has_signal.set()
        if len(shutdown.signals) > 1:
            task.cancel()

    async def report_signal() -> None:
        await has_signal.wait()
        await shutdown.wait_for_duplicates()
        message = "Stopping after the rows in flight. Press Ctrl-C again to abort them."
        runner.reporter.print_message(message)

    shutdown.install_handlers(handle_signal)
    report_task = asyncio.create_task(report_signal())
    with suppress(asyncio.CancelledError):
        await task
    report_task.cancel()
    return bool(shutdown.signals)


def _finalize_output(output: OutputFile, stdout: TextIO, warning_count: int) -> None:
    if error := output.write_error:
        for line in output.unwritten_lines:
            stdout.write(escape_unsafe(line.decode()))
        stdout.flush()
        results = format_count(len(output.unwritten_lines), "unwritten result")
        raise MeshError(
            f"Cannot write {output.path}: {error.strerror}. Stdout has {results}. Free some disk "
            "space, append them to that file, and run the same command again to resume."
        )
    output.sync()
    summary = format_summary(output, warning_count)
    output.compact()
    print_stderr(summary)
