"""Converts an `Outcome` to the value that the SDK returns."""

import sys
import warnings
from dataclasses import dataclass
from typing import Any

import msgspec

from mesh_core.model import meta_keys
from mesh_core.model.call import Call
from mesh_core.model.outcome import Failure, McpResult, Outcome, Report, Result, Success
from mesh_core.model.result_values import get_warnings, to_plain_error, to_plain_value


@dataclass(frozen=True, slots=True)
class Explained:
    """The return value of a call with `explain=True`."""

    result: Any
    report: Report
    # False for every failure, including an error dict that the tool returned.
    ok: bool
    # Each is also issued as a `ResultWarning`.
    warnings: tuple[str, ...] = ()


class ResultWarning(UserWarning):
    """A warning about a result, for example that the upstream lost the caller's session state."""


class StaleResultWarning(UserWarning):
    """A tool failed, and an expired cached result was returned instead."""


class Stale:
    """Marks a result served by `stale_if_error`. It is still a dict, list, string or number."""

    # Seconds since the result was cached.
    age: float


class StaleDict(Stale, dict[Any, Any]): ...


class StaleList(Stale, list[Any]): ...


class StaleStr(Stale, str): ...


class StaleInt(Stale, int): ...


class StaleFloat(Stale, float): ...


_STALE_TYPES = {dict: StaleDict, list: StaleList, str: StaleStr, int: StaleInt, float: StaleFloat}


def convert_outcome(outcome: Outcome, call: Call | Failure, name: object, explain: bool) -> Any:
    """Returns the value for a caller that requested the tool `name`."""
    report = outcome.report
    if isinstance(outcome, Success):
        assert isinstance(call, Call)
        value = to_plain_value(outcome.result)
        # `execute_tool`, which the dispatcher replaced with the inner call, always returns a dict.
        if call.tool != name and not isinstance(value, dict):
            value = {"result": value}
        report = _parse_upstream_report(outcome.result) or report
        if report and report.cache == "stale":
            value = _mark_stale(call.tool, value, report.age)
    else:
        value = to_plain_error(outcome)
    messages = get_warnings(outcome)
    for message in messages:
        _warn_caller(message, ResultWarning)
    if explain:
        return Explained(value, report or Report(), isinstance(outcome, Success), messages)
    return value


def _parse_upstream_report(result: Result) -> Report | None:
    """Returns the report in a stale result from an upstream that is itself a mesh."""
    if isinstance(result, McpResult) and meta_keys.STALE.encode() in result.json:
        match msgspec.json.decode(result.json):
            case {"_meta": {meta_keys.REPORT: {"cache": "stale", "age": float(age)}}}:
                return Report(attempts=1, cache="stale", age=age)
    return None


def _mark_stale(tool_name: str, value: Any, age: float) -> Any:
    message = f"{tool_name} is failing, so an expired result from the cache was returned."
    _warn_caller(message, StaleResultWarning)
    stale_type: Any = _STALE_TYPES.get(type(value))
    if stale_type:
        value = stale_type(value)
        value.age = age
    return value


def _warn_caller(message: str, category: type[Warning]) -> None:
    """Warns at the caller's frame. Unlike `warnings.warn`, does not deduplicate by location."""
    frame = sys._getframe()
    while frame.f_back and frame.f_globals.get("__name__", "").startswith(f"{__package__}."):
        frame = frame.f_back
    module = frame.f_globals.get("__name__", "")
    warnings.warn_explicit(message, category, frame.f_code.co_filename, frame.f_lineno, module)
