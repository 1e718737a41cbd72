import asyncio
import json
import threading

import pytest

from tests.support.sdk import add_tool, build_call, build_schema, get_error_reason, get_error_type
from tests.support.waiting import wait_until_async
from tooluniverse import ToolUniverse, remote_tool


def echo(self, arguments):
    return arguments


@pytest.mark.parametrize("value", [{"a": 1}, [1], "text", 0, None, object()])
def test_result_is_the_object_that_the_tool_returned(universe, value):
    add_tool(universe, lambda *_: value, name="get_value")
    assert universe.run_one_function({"name": "get_value"}) is value


def test_run_takes_a_dict_json_text_or_a_list(universe):
    add_tool(universe, echo)
    request = build_call("echo", n=1)
    assert universe.run(request) == universe.run(json.dumps(request)) == {"n": 1}
    first_result, unknown_tool_error, malformed_call_error, last_result = universe.run(
        json.dumps([request, build_call("ecoh"), 7, request])
    )
    assert first_result == last_result == {"n": 1}
    assert (get_error_reason(unknown_tool_error), get_error_reason(malformed_call_error)) == (
        "unknown_tool",
        "invalid_arguments",
    )
    assert universe.run([]) == []
    assert universe.run("not a call") is None
    with pytest.raises(TypeError, match=r"use run\(\)"):
        universe.run_one_function(json.dumps(request))


@pytest.mark.parametrize(
    "request_",
    [{}, {"name": ""}, {"name": "echo", "arguments": [1]}, {"name": "echo", "args": {"n": 1}}],
)
def test_a_malformed_call_is_a_validation_error(universe, request_):
    add_tool(universe, echo)
    assert get_error_type(universe.run_one_function(request_)) == "ToolValidationError"


def test_unknown_tool_error_suggests_a_similar_name_and_the_catalog_command(universe):
    add_tool(universe, echo, name="reverse_text")
    result = universe.run(build_call("reverse_txt"))
    assert result["status"] == "error"
    assert result["error_details"]["message"] == result["error"]
    assert (get_error_type(result), result["error_details"]["retriable"]) == (
        "ToolUnavailableError",
        False,
    )
    assert "reverse_text" in result["error"]
    assert "tu catalog install" in universe.run(build_call("DNA_reverse_complement"))["error"]
    assert (
        get_error_type(universe.run_one_function(build_call("absent"), validate=False))
        == "ToolValidationError"
    )


def test_strings_are_coerced_only_for_non_string_schemas(universe):
    parameter = build_schema(n="integer", x="number", on="boolean", options="object", text="string")
    add_tool(universe, echo, parameter=parameter)
    arguments = {"n": "3", "x": "2", "on": "YES", "options": '{"k":1}', "text": '{"k":1}'}
    expected = {"n": 3, "x": 2.0, "on": True, "options": {"k": 1}, "text": '{"k":1}'}
    assert repr(universe.run({"name": "echo", "arguments": arguments})) == repr(expected)
    assert arguments["n"] == "3"
    assert universe.tools.echo(text="123") == {"text": "123"}
    assert "options" in universe.tools.echo(options='{"k":')["error"]


def test_coercion_can_be_disabled(monkeypatch):
    monkeypatch.setenv("TOOLUNIVERSE_COERCE_TYPES", "false")
    universe = ToolUniverse()
    add_tool(universe, echo, parameter=build_schema(n="integer"))
    assert get_error_reason(universe.tools.echo(n="3")) == "invalid_arguments"


def test_null_is_dropped_preserved_or_rejected_according_to_the_schema(universe):
    parameter = build_schema(
        "id", id="integer", text="string", note={"type": ["string", "null"]}, on={}
    )
    add_tool(universe, echo, parameter=parameter)
    assert universe.tools.echo(id=0, text=None, note=None) == {"id": 0, "note": None}
    assert universe.tools.echo(id=0, text="", on=False) == {"id": 0, "text": "", "on": False}
    assert get_error_reason(universe.tools.echo(id=None)) == "invalid_arguments"


def test_misspelled_argument_is_rejected(universe):
    add_tool(universe, echo, parameter=build_schema(query="string"))
    add_tool(universe, echo, name="accept_any", parameter={"type": "object"})
    result = universe.tools.echo(qurey="x")
    assert "query" in result["error"]
    assert result["error_details"]["details"]["unknown_parameters"] == ["qurey"]
    assert universe.tools.accept_any(qurey="x") == {"qurey": "x"}


def test_only_the_operation_default_is_applied(universe):
    parameter = build_schema(operation={"default": "search"}, limit={"default": 10})
    add_tool(universe, echo, parameter=parameter)
    assert universe.tools.echo() == {"operation": "search"}


def test_tools_are_attributes(universe):
    add_tool(universe, echo, description="Returns its arguments.")
    add_tool(universe, echo, name="check", parameter=build_schema(validate="boolean"))
    assert (len(universe.tools), sorted(universe.tools)) == (2, ["check", "echo"])
    assert "echo" in universe.tools
    assert universe.tools.echo.__doc__ == "Returns its arguments."
    assert universe.tools.echo(self=1, validate=False, use_cache=True) == {"self": 1}
    assert universe.tools.check(validate=True) == {"validate": True}
    with pytest.raises(AttributeError, match="Did you mean 'echo'"):
        universe.tools.ecko()
    with pytest.raises(TypeError):
        universe.tools.echo(1)


def test_long_name_resolves_from_its_shortened_name_and_aliases(universe):
    name = "OpenTargets_get_associated_targets_by_disease_efoId"
    add_tool(universe, echo, name=name, aliases=["targets"])
    for alias in ("OpenTargets_get_asso_targ_by_dise_efoI", "targets"):
        assert universe.run(build_call(alias, n=1)) == {"n": 1}
        assert universe.tool_specification(alias)["name"] == name


class ConcurrencyProbe:
    """Records the peak number of concurrent calls. Each call blocks until `size` are active."""

    def __init__(self, size):
        self.barrier, self.active, self.peak = threading.Barrier(size), set(), 0

    def run(self, arguments):
        self.active.add(arguments["n"])
        self.barrier.wait(30)
        self.peak = max(self.peak, len(self.active))
        self.active.discard(arguments["n"])
        return arguments["n"]


@pytest.mark.parametrize(
    ("max_workers", "config", "size"),
    [(None, {}, 1), (4, {}, 4), (8, {"batch_max_concurrency": 2}, 2)],
)
def test_a_batch_is_bounded_and_ordered(universe, max_workers, config, size):
    probe = ConcurrencyProbe(size)
    universe.register_custom_tool(
        ConcurrencyProbe, None, {"name": "probe"} | config, tool_instance=probe
    )
    calls = [build_call("probe", n=n) for n in range(16)]
    assert universe.run(calls, max_workers=max_workers) == list(range(16))
    assert probe.peak == size


async def test_async_batch_concurrency_is_bounded(universe):
    probe = ConcurrencyProbe(32)
    universe.register_custom_tool(ConcurrencyProbe, None, {"name": "probe"}, tool_instance=probe)
    assert await universe.run([build_call("probe", n=n) for n in range(64)]) == list(range(64))
    assert probe.peak == 32


@pytest.mark.parametrize("max_workers", [None, 3])
def test_identical_calls_in_a_batch_run_once_only_when_caching_applies(universe, max_workers):
    orders = []
    add_tool(universe, lambda _, arguments: orders.append(1) or "placed", name="create_order")
    batch = [build_call("create_order", item="primer")] * 3
    assert universe.run(batch, max_workers=max_workers) == ["placed"] * 3
    assert len(orders) == 3
    assert universe.run(batch, max_workers=max_workers, use_cache=True) == ["placed"] * 3
    assert len(orders) == 4


def test_a_batch_can_be_returned_as_chat_messages(universe):
    add_tool(universe, echo)
    calls = [build_call("echo", n=1), build_call("echo", n=2)]
    assistant_message, *messages = universe.run(calls, return_message=True)
    ids = [tool_call["call_id"] for tool_call in json.loads(assistant_message["tool_calls"])]
    assert [assistant_message["role"], *(a["role"] for a in messages)] == [
        "assistant",
        "tool",
        "tool",
    ]
    assert [json.loads(message["content"]) for message in messages] == [
        {"content": {"n": 1}, "call_id": ids[0]},
        {"content": {"n": 2}, "call_id": ids[1]},
    ]
    assert "call_id" not in calls[0]


def test_an_idempotency_key_runs_a_call_once_across_instances():
    charges = []

    @remote_tool
    def charge_card(cents: int):
        charges.append(cents)
        return {"receipt": len(charges)}

    for _ in range(2):
        with ToolUniverse() as universe:
            assert universe.run(build_call("charge_card", cents=5), idempotency_key="a") == {
                "receipt": 1
            }
    with universe:
        batch = [build_call("charge_card", cents=n) | {"idempotency_key": "b"} for n in (7, 7, 8)]
        first_result, replay, conflict = universe.run(batch)
        assert first_result == replay == {"receipt": 2}
        assert get_error_reason(conflict) == "invalid_arguments"
        with pytest.raises(TypeError, match="each call's dict"):
            universe.run(batch, idempotency_key="c")
    assert charges == [5, 7]


@pytest.mark.parametrize("settings", [{}, {"timeout": 60}])
def test_partial_results_are_streamed_to_the_callback_on_the_callers_thread(universe, settings):
    chunk_event, chunks = threading.Event(), []

    def stream_chunks(self, arguments, stream_callback=None):
        stream_callback("once")
        assert chunk_event.wait(30)
        stream_callback({"upon": "a time"})
        return "end"

    def on_chunk(chunk):
        chunks.append((chunk, threading.get_ident()))
        chunk_event.set()

    add_tool(universe, stream_chunks, settings=settings)
    assert universe.run(build_call("stream_chunks"), stream_callback=on_chunk) == "end"
    assert chunks == [("once", threading.get_ident()), ({"upon": "a time"}, threading.get_ident())]


def test_callback_exception_does_not_fail_the_call(universe, caplog):
    add_tool(universe, lambda _, __, stream_callback: stream_callback("x") or "done", name="emit")
    assert universe.run(build_call("emit"), stream_callback=lambda chunk: 1 / 0) == "done"
    assert "ZeroDivisionError" in caplog.text


async def test_inside_a_loop_run_is_awaited_and_run_one_function_is_not(universe):
    @remote_tool
    async def double_number(n: int):
        return 2 * n

    assert await universe.run(build_call("double_number", n=1)) == 2
    assert await universe.tools.double_number(n=2) == 4
    assert await universe.run_one_function_async(build_call("double_number", n=3)) == 6
    assert universe.run_one_function(build_call("double_number", n=4)) == 8


async def test_awaited_async_tool_runs_on_the_callers_loop_and_is_cancellable(universe):
    queue, states = asyncio.Queue(), []

    @remote_tool
    async def take_item():
        states.append(asyncio.get_running_loop())
        try:
            return await queue.get()
        except asyncio.CancelledError:
            states.append("cancelled")
            raise

    task = asyncio.create_task(universe.run(build_call("take_item")))
    await wait_until_async(lambda: states)
    task.cancel()
    await wait_until_async(lambda: len(states) == 2)
    assert states == [asyncio.get_running_loop(), "cancelled"]
    queue.put_nowait("item")
    assert await universe.run(build_call("take_item")) == "item"


def test_tools_can_call_tools(universe):
    @remote_tool(timeout=60)
    def run_inner():
        return "inner"

    @remote_tool(timeout=60)
    def run_outer():
        return universe.tools.run_inner()

    @remote_tool
    async def await_outer():
        return await universe.tools.run_outer()

    @remote_tool
    async def block_on_inner():
        return universe.run_one_function(build_call("run_inner"))

    assert universe.tools.await_outer() == "inner"
    assert "await tu.run" in universe.tools.block_on_inner()["error"]


async def test_blocking_tool_delays_neither_other_calls_nor_its_timeout(universe):
    release_event = threading.Event()
    add_tool(universe, echo)
    add_tool(universe, lambda *_: release_event.wait(60), name="block")
    blocked_task = asyncio.create_task(universe.run([build_call("block")] * 8))
    assert (
        get_error_reason(await universe.run(build_call("block"), timeout=0.05))
        == "deadline_exceeded"
    )
    assert await universe.tools.echo(n=1) == {"n": 1}
    assert not blocked_task.done()
    release_event.set()
    assert await blocked_task == [True] * 8


def test_the_meta_tools_run_by_name(universe):
    @remote_tool
    def compute_gc(sequence: str):
        """Computes the fraction of guanine and cytosine."""
        return sum(base in "GC" for base in sequence) / len(sequence)

    assert universe.run(build_call("list_tools"))["tools"] == ["compute_gc"]
    assert universe.tools.grep_tools(pattern="GC")["total_matches"] == 1
    assert (
        universe.run(build_call("get_tool_info", tool_names="compute_gc"))["name"] == "compute_gc"
    )
    inner_call = {"tool_name": "compute_gc", "arguments": '{"sequence": "GA"}'}
    assert universe.run(build_call("execute_tool", **inner_call)) == {"result": 0.5}
    assert universe.run(build_call("find_tools", query="guanine"))[0]["name"] == "compute_gc"
    [match] = universe.run(build_call("Tool_Finder_Keyword", description="cytosine", limit=1))
    assert match.keys() == {"name", "description", "parameter"}
    assert get_error_reason(universe.run(build_call("grep_tools"))) == "invalid_arguments"
    assert (
        get_error_reason(universe.run(build_call("get_tool_info", tool_names="absent")))
        == "unknown_tool"
    )
