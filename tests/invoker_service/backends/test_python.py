import asyncio
import datetime
import functools
import threading
import urllib.error
from dataclasses import dataclass

import numpy as np
import pytest
import requests

from invoker_service.backends.python import MAX_ABANDONED_THREADS
from invoker_service.service import InvokerService
from mesh_core.model.call import Call
from mesh_core.model.outcome import Failure, Fault, JsonResult, Reason, Success
from mesh_core.model.principal import LOCAL
from mesh_core.model.tool_errors import ToolError, ToolRateLimitError
from tests.support.waiting import wait_until_async
from tooluniverse.authoring.functions import declare_function


@pytest.fixture
async def service():
    instance = InvokerService()
    yield instance
    await instance.close()


def register_function(service, function, name="tool", **options):
    service.update_overlay(local=[declare_function(function, name, options).build()])
    return Call(name, {}, LOCAL)


@pytest.fixture(params=["inline", "thread", "async"])
def run_tool(request, service):
    """Runs a function as a tool: inline, on a thread, or as a coroutine."""

    async def run_function(function):
        async def call_async():
            return function()

        call = register_function(service, call_async if request.param == "async" else function)
        return (
            service.invoke_inline(call) if request.param == "inline" else await service.invoke(call)
        )

    return run_function


@pytest.mark.parametrize(
    ("error", "error_type", "fault"),
    [
        (ValueError("bad"), "ToolValidationError", Fault.ANSWERED),
        (TypeError("bad"), "ToolServerError", Fault.ANSWERED),
        (KeyError("author missing: 401 timeout"), "ToolServerError", Fault.ANSWERED),
        (ModuleNotFoundError("torch"), "ToolDependencyError", Fault.ANSWERED),
        (SystemExit(2), "ToolServerError", Fault.ANSWERED),
        (StopIteration(), "ToolServerError", Fault.ANSWERED),
        (asyncio.CancelledError(), "ToolServerError", Fault.ANSWERED),
        (ToolError("no", "OwnError", details={"x": object()}), "OwnError", Fault.ANSWERED),
        (ToolRateLimitError("slow down"), "ToolRateLimitError", Fault.TOOL_FAILED),
        (ConnectionResetError(), "ToolUnavailableError", Fault.TOOL_FAILED),
        (TimeoutError(), "ToolUnavailableError", Fault.TOOL_FAILED),
        (requests.ReadTimeout(), "ToolUnavailableError", Fault.TOOL_FAILED),
        (urllib.error.URLError(ConnectionError()), "ToolUnavailableError", Fault.TOOL_FAILED),
    ],
    ids=repr,
)
async def test_an_exception_is_classified_by_type_and_the_tool_runs_once(
    run_tool, error, error_type, fault
):
    runs = []

    def raise_error():
        runs.append(1)
        raise error

    failure = await run_tool(raise_error)
    assert (failure.error_type, failure.fault, len(runs)) == (error_type, fault, 1)
    assert failure.retriable is (fault is Fault.TOOL_FAILED)


@pytest.mark.parametrize(
    ("value", "is_failure"),
    [
        ({"success": False}, True),
        ({"status": "error"}, True),
        ({"error": "no"}, True),
        ({"error": None}, False),
        ({"error": "minor", "status": "partial"}, False),
        ({"error": np.array([0.1, 0.2])}, False),
        ([{"error": "a row"}], False),
    ],
)
async def test_returned_error_is_a_failure_that_preserves_the_value(service, value, is_failure):
    outcome = await service.invoke(register_function(service, lambda: value, retries=3))
    assert isinstance(outcome.result, JsonResult)
    assert isinstance(outcome, Failure) is is_failure
    assert not is_failure or (outcome.fault, outcome.report.attempts) == (Fault.ANSWERED, 1)


async def test_common_types_are_converted_to_json(run_tool):
    @dataclass
    class Hit:
        day: datetime.date

    outcome = await run_tool(
        lambda: [np.arange(2), np.float32(0.5), Hit(datetime.date(2020, 1, 2))]
    )
    assert outcome == Success(JsonResult(b'[[0,1],0.5,{"day":"2020-01-02"}]'))


async def test_unserializable_value_is_a_descriptive_failure(run_tool):
    assert (
        "type object is not JSON serializable" in (await run_tool(lambda: {"a": object()})).message
    )
    cycle = []
    cycle.append(cycle)
    assert "cannot be sent as JSON" in (await run_tool(lambda: cycle)).message
    nested_list = functools.reduce(lambda inner, _: [inner], range(200), [])
    assert (await run_tool(lambda: nested_list)).reason is Reason.TOO_LARGE


async def test_coroutine_returned_by_a_sync_wrapper_is_awaited(service):
    async def get_value():
        await asyncio.sleep(0)
        return 1

    call = register_function(service, lambda: get_value())
    assert service.invoke_inline(call) == await service.invoke(call) == Success(JsonResult(b"1"))


async def test_keyboard_interrupt_propagates_from_an_inline_tool(service):
    def raise_interrupt():
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        service.invoke_inline(register_function(service, raise_interrupt))


async def test_hung_tool_leaks_a_bounded_number_of_threads_and_blocks_no_other_tool(service):
    release_event, started_calls = threading.Event(), []
    hung_call = register_function(
        service, lambda: started_calls.append(1) or release_event.wait(60), "hung"
    )
    calls = [asyncio.create_task(service.invoke(hung_call)) for _ in range(MAX_ABANDONED_THREADS)]
    await wait_until_async(lambda: len(started_calls) == MAX_ABANDONED_THREADS)
    for call in calls:
        call.cancel()
    await asyncio.wait(calls)
    assert (await service.invoke(hung_call)).reason is Reason.OVERLOADED
    assert isinstance(await service.invoke(register_function(service, lambda: 1)), Success)
    release_event.set()

    async def has_recovered():
        return isinstance(await service.invoke(hung_call), Success)

    await wait_until_async(has_recovered)


async def test_timed_out_call_is_not_retried_while_its_thread_runs(service):
    release_event, started_calls = threading.Event(), []
    options = {"attempt_timeout": 0.05, "retries": 3}
    failure = await service.invoke(
        register_function(service, lambda: started_calls.append(release_event.wait(60)), **options)
    )
    release_event.set()
    assert (failure.fault, failure.report.attempts) == (Fault.STILL_RUNNING, 1)
