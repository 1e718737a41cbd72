"""`tu run`: calls a tool, and prints its result."""

import warnings
from collections.abc import Sequence
from typing import Annotated

import msgspec
from cyclopts import Parameter
from cyclopts.validators import Number

from mesh_core.encoding.jsonio import JsonObject
from mesh_core.errors import ConfigError, MeshError
from mesh_core.model.outcome import Reason, Report
from mesh_core.model.tool import MCP_TOOL_TYPE
from tooluniverse.cli.arguments import parse_arguments
from tooluniverse.cli.error_handling import ExitCode
from tooluniverse.cli.output import TEXT_FORMAT, OutputFormat, OutputWriter
from tooluniverse.cli.sdk_factory import (
    MeshAddress,
    get_terminal_handler,
    open_universe,
    print_running_node_hint,
    resolve_task_mesh,
)
from tooluniverse.cli.terminal import format_count, format_rate, open_status_line, print_stderr
from tooluniverse.results import Explained, ResultWarning
lazy from tooluniverse import ToolUniverse
lazy from tooluniverse.exceptions import SubmissionError

_UPSTREAM_TOOL_TYPES = frozenset({MCP_TOOL_TYPE, "BaseRESTTool", "PlatformTool", "RemoteTool"})


def run_tool(
    tool: str,
    /,
    *arguments: str,
    explain: bool = False,
    cache: bool = False,
    timeout: Annotated[float | None, Parameter(validator=Number(gt=0, lte=1e9))] = None,
    idempotency_key: str | None = None,
    detach: bool = False,
    mesh: MeshAddress = "",
    output: OutputFormat = TEXT_FORMAT,
) -> int:
    """Call a tool, and print its result as JSON.

    Args:
        tool: The tool's name.
        arguments: key=value pairs, or one JSON object.
        explain: Also print a report to stderr: attempts, endpoint, cache state, waits, limits.
        cache: Return a cached result if there is one, and otherwise cache the new result.
        timeout: The total timeout, in seconds.
        idempotency_key: Calls with the same idempotency key return the first call's outcome.
        detach: Start it as a task in a running mesh, and print the id for `tu task`.
    """
    with output.open_writer() as writer:
        if detach and explain:
            raise ConfigError("--explain needs the result. Use `tu task wait ID --explain`.")
        target = resolve_task_mesh(mesh) if detach else mesh
        # A task's input requests are answered later, by `tu task wait`.
        handler = (lambda _: "cancel") if detach else get_terminal_handler()
        with open_universe(target, elicitation_handler=handler) as universe:
            universe.load_tools(discover=False)
            parsed_arguments = _parse_tool_arguments(universe, tool, arguments)
            warnings.simplefilter("ignore", ResultWarning)
            call = {"name": tool, "arguments": parsed_arguments, "idempotency_key": idempotency_key}
            if detach:
                return _submit_task(writer, universe, call, cache, timeout)
            with open_status_line() as show_progress:
                # The check lists a mesh's tools, which `timeout` would not cover.
                can_check = show_progress and not (mesh and timeout)
                is_streamed = can_check and is_upstream_tool(universe, tool)
                callback = show_progress if is_streamed else None
                response = universe.run_one_function(
                    call, callback, use_cache=cache, timeout=timeout, explain=True
                )
            exit_code = write_response(writer, response, explain)
        match response.result:
            case {"error_details": {"details": {"reason": Reason.UNKNOWN_TOOL}}}:
                print_running_node_hint(mesh)
    return exit_code


def _parse_tool_arguments(universe: ToolUniverse, tool: str, tokens: Sequence[str]) -> JsonObject:
    arguments = parse_arguments(tokens, {})
    # Only the schema determines whether `true` or `[1]` is a string.
    if all(isinstance(value, str) for value in arguments.values()):
        return arguments
    if (config := universe.tool_specification(tool)) is None:
        universe.refresh_tools()
        config = universe.tool_specification(tool) or {}
    return parse_arguments(tokens, config.get("parameter") or {})


def _submit_task(
    writer: OutputWriter,
    universe: ToolUniverse,
    call: JsonObject,
    cache: bool,
    timeout: float | None,
) -> int:
    try:
        task = universe.submit(call, use_cache=cache, timeout=timeout)
    except SubmissionError as error:
        if not writer.is_json:
            raise
        writer.write_json(error.result)
        return ExitCode.FAILED
    if writer.is_json:
        writer.write_json({"id": task.id})
    else:
        writer.write_line(task.id)
    return ExitCode.OK


def write_response(writer: OutputWriter, response: Explained, explain: bool) -> int:
    """Writes a call's result or error, and its warnings. Returns the exit code."""
    if response.ok or writer.is_json:
        writer.write_json(response.result)
    else:
        print_stderr(f"Error: {get_error_message(response.result)}")
    for warning in response.warnings:
        print_stderr(f"Warning: {warning}")
    if explain and writer.is_json:
        print_stderr(msgspec.json.encode(response.report).decode())
    elif explain:
        print_stderr(_format_report(response.report))
    return ExitCode.OK if response.ok else ExitCode.FAILED


def is_upstream_tool(universe: ToolUniverse, tool: str) -> bool:
    """False for a possible Python tool, which can change its result if it gets a callback."""
    try:
        config = universe.tool_specification(tool)
    except MeshError:
        # The call reports the error.
        return False
    # An unlisted tool belongs to an undiscovered upstream, but `execute_tool` calls any tool.
    return config["type"] in _UPSTREAM_TOOL_TYPES if config else tool != "execute_tool"


def get_error_message(result: object) -> str:
    """Returns the message of a failed `result`, which a tool may return in any format."""
    return str(result.get("error") or result if isinstance(result, dict) else result)


def _format_report(report: Report) -> str:
    age = f" ({report.age:.1f} s old)" if report.cache in ("hit", "stale") else ""
    waits = _format_waits(report)
    parts = [
        format_count(report.attempts, "attempt"),
        f"endpoint: {report.endpoint or 'none'}",
        f"cache: {report.cache}{age}",
        f"waited {report.waited * 1000:.0f} ms" + (f" ({waits})" if waits else ""),
        report.concurrency_limit and f"concurrency limit: {report.concurrency_limit}",
        report.learned_rate and f"learned rate limit: {format_rate(report.learned_rate)}",
        report.ejected and f"ejected: {', '.join(report.ejected)}",
    ]
    return "; ".join(str(part) for part in parts if part)


def _format_waits(report: Report) -> str:
    waits = {
        "recovery": report.recovery_wait,
        "queue": report.queue_wait,
        "rate limit": report.rate_limit_wait,
    }
    waits["back-off"] = report.waited - sum(waits.values())
    return ", ".join(f"{name} {s * 1000:.0f} ms" for name, s in waits.items() if s >= 0.001)
