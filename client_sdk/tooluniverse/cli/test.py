"""`tu test`: calls a tool with examples, and checks its results."""

import time
from pathlib import Path
from typing import Annotated

import msgspec
from cyclopts import Parameter

from invoker_service import SchemaValidator
from mesh_config import convert_to_model, prefix_errors, read_document
from mesh_core.encoding import jsonio
from mesh_core.encoding.jsonio import JsonObject
from mesh_core.errors import ConfigError, NotFoundError, TooLargeError, format_suggestion
from tooluniverse import ToolUniverse
from tooluniverse.cli.arguments import parse_arguments
from tooluniverse.cli.error_handling import ExitCode
from tooluniverse.cli.output import TEXT_FORMAT, OutputFormat
from tooluniverse.cli.run import get_error_message
from tooluniverse.cli.sdk_factory import MeshAddress, open_universe
from tooluniverse.cli.terminal import print_stderr
from tooluniverse.results import Explained


class _TestCase(msgspec.Struct, forbid_unknown_fields=True):
    name: str = ""
    args: JsonObject = {}
    expect_status: str = "success"
    expect_keys: list[str] = []


class _TestPlan(msgspec.Struct, forbid_unknown_fields=True):
    tool_name: str
    tests: list[_TestCase] = []


def run_tool_tests(
    tool: str | None = None,
    arguments: str | None = None,
    /,
    *,
    config: Annotated[Path | None, Parameter(alias="-c")] = None,
    mesh: MeshAddress = "",
    output: OutputFormat = TEXT_FORMAT,
) -> int:
    """Call a tool with examples, and check its results against its `return_schema`.

    Args:
        tool: The tool's name.
        arguments: One JSON object. By default, each of the tool's `test_examples`.
        config: A file with `tool_name` and `tests`, each with `args`, `expect_status` and
            `expect_keys`.
    """
    with output.open_writer() as writer, open_universe(mesh) as universe:
        plan = _build_plan(tool, arguments, config)
        name, names = plan.tool_name, universe.list_tools()
        if (spec := universe.tool_specification(name)) is None:
            raise NotFoundError(f"Tool {name!r} was not found.{format_suggestion(name, names)}")
        cases = plan.tests or [_TestCase(args=args) for args in spec.get("test_examples") or ()]
        if not cases:
            raise NotFoundError(f"{name} has no `test_examples`. Pass its arguments as JSON.")
        results = [
            {"name": case.name or f"example {number}"} | _run_test_case(universe, spec, case)
            for number, case in enumerate(cases, 1)
        ]
        passed_count = sum(bool(result["passed"]) for result in results)
        failed_count = len(results) - passed_count
        if writer.is_json:
            counts = {"total": len(results), "passed": passed_count, "failed": failed_count}
            status = "error" if failed_count else "success"
            writer.write_json({"status": status, "tool_name": name, **counts, "tests": results})
        else:
            writer.write_table(("test", "result", "problem"), map(_format_row, results))
            print_stderr(f"{passed_count} passed, {failed_count} failed.")
    return ExitCode.FAILED if failed_count else ExitCode.OK


def _build_plan(tool: str | None, arguments: str | None, config: Path | None) -> _TestPlan:
    if config and not tool:
        with prefix_errors(config):
            return convert_to_model(read_document(config), _TestPlan)
    if tool and not config:
        cases = [_TestCase(args=parse_arguments([arguments], {}))] if arguments else []
        return _TestPlan(tool, cases)
    raise ConfigError("Specify a tool or --config FILE, but not both.")


def _run_test_case(universe: ToolUniverse, spec: JsonObject, test_case: _TestCase) -> JsonObject:
    call, start = {"name": spec["name"], "arguments": test_case.args}, time.monotonic()
    response = universe.run_one_function(call, explain=True)
    elapsed = round(time.monotonic() - start, 3)
    failures = _check_response(test_case, response, spec.get("return_schema"))
    summary = {"passed": not failures, "failures": failures, "warnings": []}
    return summary | {"elapsed": elapsed, "result": response.result}


def _check_response(test_case: _TestCase, response: Explained, schema: object) -> list[str]:
    result = response.result
    fields = result if isinstance(result, dict) else {}
    status = fields.get("status", "success") if response.ok else "error"
    if response.ok if test_case.expect_status == "success" else status == test_case.expect_status:
        missing_keys = [key for key in test_case.expect_keys if key not in fields]
        failures = [f"The result is missing the key {key!r}." for key in missing_keys]
    elif response.ok:
        failures = [f"The result's status is {status!r}."]
    else:
        failures = [get_error_message(result)]
    if response.ok and isinstance(schema, dict):
        # A ToolUniverse `return_schema` describes either the whole result or its `data`.
        try:
            value = jsonio.decode(jsonio.encode_value(result)[0])
        except (TypeError, ValueError, TooLargeError) as cause:
            return [*failures, f"The result cannot be sent as JSON: {cause}."]
        validator = SchemaValidator(schema)
        payload = value["data"] if "data" in fields else value
        if not validator.is_valid(value) and (error := validator.find_first_error(payload)):
            failures.append(f"The result violates `return_schema`: {error.message[-200:]}")
    return failures


def _format_row(result: JsonObject) -> tuple[str, ...]:
    return result["name"], "ok" if result["passed"] else "FAILED", " ".join(result["failures"])
