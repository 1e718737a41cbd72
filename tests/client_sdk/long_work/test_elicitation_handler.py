import asyncio
import threading
import time

import pytest
from fastmcp import Client
from fastmcp.client.transports import StdioTransport

from tests.support.processes import TU
from tests.support.question_mesh import CONFIRMATION, wait_for_events
from tests.support.sdk import add_tool, build_call, get_error_reason
from tooluniverse import ElicitationRequest, ResultWarning, ToolUniverse

pytestmark = pytest.mark.slow

ADA = {"action": "accept", "person": {"name": "Ada", "age": 30}}


@pytest.fixture(params=["embedded", "mesh"])
def open_universe(request, question_mesh, monkeypatch, processes):
    monkeypatch.setenv("TOOLUNIVERSE_HOME", question_mesh.env["TOOLUNIVERSE_HOME"])
    mesh = question_mesh.address if request.param == "mesh" else None
    return lambda f: processes.enter_context(ToolUniverse(mesh=mesh, elicitation_handler=f))


def test_handler_gets_each_request_on_the_callers_thread(open_universe):
    requests = []

    def handle(request):
        requests.append((request, threading.current_thread()))
        return {"name": "Ada"} if request.tool == "old_ask_person" else "accept"

    universe = open_universe(handle)
    assert universe.run(build_call("old_ask_person", name="x")) == ADA
    params = {"mode": "url", "message": "Sign in", "url": "https://example.org/login"}
    assert universe.run(build_call("new_ask", params=params, round_count=2)) == {"action": "accept"}
    (form, _), *url_requests = requests
    assert (form.message, form.url) == ("Who is x?", None)
    assert form.requested_schema["required"] == ["name"]
    expected = ElicitationRequest("new_ask", "Sign in", url=params["url"])
    assert [request for request, _ in url_requests] == [expected] * 2
    assert {thread for _, thread in requests} == {threading.current_thread()}


async def test_async_handler_runs_on_the_callers_loop_for_each_call_of_a_batch(open_universe):
    barrier = asyncio.Barrier(5)

    async def handle(request):
        await barrier.wait()
        return {"name": request.message}

    calls = [build_call("old_ask_person", name=str(index)) for index in range(5)]
    results = await open_universe(handle).run(calls)
    assert [result["person"]["name"] for result in results] == [f"Who is {i}?" for i in range(5)]


def test_blocking_batches_run_the_handler_on_the_consumers_thread(open_universe):
    def handle(request):
        return {"name": request.message + threading.current_thread().name}

    universe, thread_name = open_universe(handle), threading.current_thread().name
    calls = [build_call("old_ask_person", name=str(index)) for index in range(4)]
    expected = {index: f"Who is {index}?{thread_name}" for index in range(4)}
    for pairs in (enumerate(universe.run(calls, max_workers=3)), universe.run_batch(calls)):
        assert {index: result["person"]["name"] for index, result in pairs} == expected


def test_blocking_call_runs_an_async_handler_with_or_without_a_running_loop(open_universe):
    async def handle(request):
        await asyncio.sleep(0)
        return {"name": "Ada"}

    async def call_in_loop():
        return universe.run_one_function(call)

    universe, call = open_universe(handle), build_call("old_ask_person")
    assert universe.run(call) == asyncio.run(call_in_loop()) == ADA


def test_handler_can_make_calls_even_inside_an_async_tool(open_universe):
    def handle(request):
        events = universe.run_one_function(build_call("new_get_events", name="none"))
        return {"name": "Ada"} if events == {"events": []} else "cancel"

    async def ask_indirectly(self, arguments):
        return await universe.run(build_call("old_ask_person"))

    universe = open_universe(handle)
    universe.load_tools()
    assert universe.run(build_call(add_tool(universe, ask_indirectly))) == ADA


def test_timeout_excludes_the_handler_and_still_bounds_the_tool(open_universe, client, name):
    def handle(request):
        time.sleep(1.1 if request.message == "Who is slow?" else 0)
        return {"name": "Ada"}

    universe = open_universe(handle)
    assert universe.run(build_call("old_ask_person")) == ADA
    assert universe.run(build_call("old_ask_person", name="slow"), timeout=1) == ADA
    result = universe.run(build_call("old_ask_person", name=name, hangs=True), timeout=0.5)
    assert get_error_reason(result) == "deadline_exceeded"
    wait_for_events(client, name, ["interrupted"])


def test_exception_in_the_handler_cancels_the_request_and_is_reported(open_universe, caplog):
    universe = open_universe(lambda request: 1 / 0)
    with pytest.warns(ResultWarning, match="elicitation_handler failed.*ZeroDivisionError"):
        assert universe.run(build_call("new_ask", params=CONFIRMATION)) == {"action": "cancel"}
    assert [r.exc_info[0] for r in caplog.records if r.exc_info] == [ZeroDivisionError]


@pytest.mark.parametrize("max_workers", [1, 2])
def test_keyboard_interrupt_in_the_handler_cancels_the_call(
    open_universe, client, name, max_workers
):
    def handle(request):
        raise KeyboardInterrupt

    universe = open_universe(handle)
    with pytest.raises(KeyboardInterrupt):
        universe.run([build_call("old_ask_person", name=name)], max_workers=max_workers)
    wait_for_events(universe, name, ["interrupted"])


async def test_input_timeout_cancels_an_async_handler(open_universe):
    is_cancelled = asyncio.Event()

    async def handle(request):
        try:
            await asyncio.Event().wait()
        finally:
            is_cancelled.set()

    result = await open_universe(handle).run(build_call("brief_ask_person"))
    assert "`input_timeout` (0.3 s)" in result["error"]
    await is_cancelled.wait()


def test_embedded_invoker_declares_only_what_it_can_serve(question_mesh, monkeypatch):
    monkeypatch.setenv("TOOLUNIVERSE_HOME", question_mesh.env["TOOLUNIVERSE_HOME"])
    for handler, expected in ((None, set()), (print, {"elicitation"})):
        with ToolUniverse(elicitation_handler=handler) as universe:
            for tool in ("old_get_capabilities", "new_get_capabilities"):
                capabilities = universe.run(build_call(tool))
                assert capabilities.keys() & {"elicitation", "sampling", "roots"} == expected


async def test_stdio_server_declares_every_capability(question_mesh):
    transport = StdioTransport(TU, ["serve", "--full"], question_mesh.env, keep_alive=False)
    async with Client(transport) as client:
        result = await client.call_tool("old_get_capabilities")
    assert result.data.keys() >= {"elicitation", "sampling", "roots"}


def test_call_without_a_handler_fails_and_names_the_option(open_universe):
    universe = open_universe(None)
    for call in (build_call("old_ask_person"), build_call("new_ask", params=CONFIRMATION)):
        assert "elicitation_handler" in universe.run(call)["error"]
