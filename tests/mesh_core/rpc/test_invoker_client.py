"""Calls through the gRPC client to one real invoker."""

import asyncio
import json
import time

import msgspec
import pytest

from invoker_service.backends.base import Backend, LocalTool
from mesh_core.limits import MAX_MESSAGE_BYTES
from mesh_core.model.call import Call
from mesh_core.model.outcome import Failure, Fault, JsonResult, Reason, Success
from mesh_core.model.principal import LOCAL
from mesh_core.runtime.batch_writer import FRAME_BYTES
from tests.support.records import build_tool_record
from tests.support.upstream import Result
from tests.support.waiting import wait_until_async


def get_structured_content(outcome):
    assert isinstance(outcome, Success), outcome
    return json.loads(outcome.result.json)["structuredContent"]


def normalize_status(status):
    """Returns `status` as JSON, without the values that vary with time."""
    fields = msgspec.json.decode(msgspec.json.encode(status))
    for upstream in fields["upstreams"]:
        del upstream["retry_budget"]
        for endpoint in upstream["endpoints"]:
            del endpoint["latency"]
    return fields


def build_rest_tool(name, description=""):
    fields = {"endpoint": "http://127.0.0.1:9/x"}
    return build_tool_record(name, type="BaseRESTTool", description=description, fields=fields)


async def test_outcomes_match_the_in_process_invoker(mesh):
    client, service = mesh.create_invoker_client(), mesh.nodes[0].invoker
    calls = [
        Call("add", {"a": 1, "b": 2}, LOCAL),
        Call("add", b'{"a": 1, "b": 2}', LOCAL, explain=True),
        Call("add", {"a": "x", "b": 2}, LOCAL),
        Call("add", b"{", LOCAL),
        Call("echo", {"a": 1}, LOCAL, validate=False, id="one", meta={"k": 1}),
        Call("ad", {}, LOCAL),
        Call("fail", {}, LOCAL),
        Call("drop", {}, LOCAL),
    ]
    for call in calls:
        assert await client.invoke(call) == await service.invoke(call)


async def test_query_results_match_the_in_process_invoker(mesh):
    client, service = mesh.create_invoker_client(), mesh.nodes[0].invoker
    await client.invoke(Call("fail", {}, LOCAL))

    assert list((await client.list(LOCAL)).tools) == list((await service.list(LOCAL)).tools)
    assert normalize_status(await client.get_status(LOCAL)) == normalize_status(
        await service.get_status(LOCAL)
    )
    for options in ({}, {"limit": 0}, {"limit": 1, "offset": 1}, {"categories": ["none"]}):
        remote_result = await client.search("returns", LOCAL, **options)
        local_result = await service.search("returns", LOCAL, **options)
        assert (remote_result.total, remote_result.tools) == (
            local_result.total,
            list(local_result.tools),
        )
    for request in (("prompts/list", {}), ("resources/read", {"uri": "x://none"})):
        assert await client.forward(*request, LOCAL) == await service.forward(*request, LOCAL)


async def test_numbers_and_strings_round_trip_unchanged(mesh):
    arguments = {"n": [1, 1.0, 9007199254740993, {"big": 2**70}], "text": "é 中 🧬"}

    echoed_arguments = get_structured_content(
        await mesh.create_invoker_client().invoke(Call("echo", arguments, LOCAL))
    )

    assert repr(echoed_arguments) == repr(arguments)


async def test_cache_idempotency_trace_and_meta_reach_the_pipeline(mesh, mock):
    client = mesh.create_invoker_client()
    trace = {"traceparent": f"00-{'a' * 32}-{'b' * 16}-01"}

    for options in ({"use_cache": True}, {"idempotency_key": "k"}):
        call = Call("echo", {}, LOCAL, explain=True, trace=trace, meta={"x/y": 1}, **options)
        outcomes = [await client.invoke(call), await client.invoke(call)]
        assert outcomes[1].report.cache in ("hit", "replayed")

    assert len(mock.calls) == 2
    assert mock.calls[1].meta.items() >= (trace | {"x/y": 1}).items()


async def test_each_concurrent_call_gets_its_own_response(mesh):
    client = mesh.create_invoker_client()
    sizes = [0] * 200 + [FRAME_BYTES // 2 + n for n in range(-90, 10, 5)] + [FRAME_BYTES * 2] * 3
    argument_sets = [{"n": n, "pad": str(n % 10) * size} for n, size in enumerate(sizes)]

    outcomes = await asyncio.gather(*(client.invoke(Call("echo", a, LOCAL)) for a in argument_sets))

    assert list(map(get_structured_content, outcomes)) == argument_sets


async def test_notifications_arrive_in_order_and_a_listener_error_fails_no_call(mesh):
    client, notifications = mesh.create_invoker_client(), []
    arguments = {"seconds": 0, "steps": 3}

    outcomes = await asyncio.gather(
        client.invoke(Call("sleep", arguments, LOCAL, listener=lambda _: 1 / 0)),
        client.invoke(Call("sleep", arguments, LOCAL, listener=notifications.append)),
    )

    assert all(isinstance(outcome, Success) for outcome in outcomes)
    assert notifications == [("progress", {"progress": n, "total": 3}) for n in range(3)]


@pytest.mark.parametrize("padding", [0, 2 * FRAME_BYTES], ids=["shared stream", "own stream"])
async def test_cancelling_a_call_cancels_it_upstream_and_no_other(mesh, mock, padding):
    client = mesh.create_invoker_client()
    cancelled_call = asyncio.create_task(client.invoke(Call("read", {"p": "x" * padding}, LOCAL)))
    other_call = asyncio.create_task(client.invoke(Call("read", {"n": 2}, LOCAL)))
    await wait_until_async(lambda: mock.running == 2)

    cancelled_call.cancel()

    await wait_until_async(lambda: mock.running == 1)
    mock.release_event.set()
    assert get_structured_content(await other_call) == {"n": 2}
    assert (len(mock.calls), len(mock.cancelled)) == (2, 1)


async def test_deadline_cancels_the_upstream_call(mesh, mock):
    client = mesh.create_invoker_client()
    await client.invoke(Call("echo", {}, LOCAL))

    outcome = await client.invoke(Call("read", {}, LOCAL, deadline=time.monotonic() + 0.5))

    assert outcome.reason is Reason.DEADLINE_EXCEEDED
    await wait_until_async(lambda: not mock.running)


async def test_ten_megabyte_payload_round_trips(mesh):
    arguments = {"text": "0123456789" * 1_000_000}

    assert (
        get_structured_content(
            await mesh.create_invoker_client().invoke(Call("echo", arguments, LOCAL))
        )
        == arguments
    )


async def test_large_result_does_not_block_small_calls(mesh, mock):
    async def return_large_result():
        return Result(b'{"content": [{"type": "text", "text": "%s"}]}' % (b"x" * 30_000_000))

    node = mesh.nodes[0]
    mock.add_tool(return_large_result)
    await node.invoker.discover()
    client = mesh.create_invoker_client()
    transfer = asyncio.create_task(client.invoke(Call("return_large_result", {}, LOCAL)))
    while not node.calls:
        await asyncio.sleep(0)

    # The pipeline has finished, so only the transfer over the stream remains.
    assert get_structured_content(await client.invoke(Call("echo", {"n": 1}, LOCAL))) == {"n": 1}
    assert not transfer.done()
    assert len((await transfer).result.json) > 30_000_000


async def test_unserializable_or_oversized_call_is_rejected_and_the_next_succeeds(mesh, mock):
    client, cyclic_arguments = mesh.create_invoker_client(), {}
    cyclic_arguments["self"] = cyclic_arguments
    rejected_calls = [
        (Call("echo", b" " * (MAX_MESSAGE_BYTES + 1), LOCAL), Reason.TOO_LARGE),
        (Call("x" * (MAX_MESSAGE_BYTES + 2**21), {}, LOCAL), Reason.TOO_LARGE),
        (Call("echo", cyclic_arguments, LOCAL), Reason.TOO_LARGE),
        (Call("echo", {"x": object()}, LOCAL), Reason.INVALID_ARGUMENTS),
        (Call("\ud800", {}, LOCAL), Reason.INVALID_ARGUMENTS),
    ]
    for call, reason in rejected_calls:
        assert (await client.invoke(call)).reason is reason

    assert get_structured_content(await client.invoke(Call("echo", {"n": 1}, LOCAL))) == {"n": 1}
    assert len(mock.calls) == 1


class StubBackend(Backend):
    def __init__(self, outcome):
        self.outcome = outcome

    def bind(self, tool):
        async def return_outcome(context):
            return self.outcome

        return return_outcome


@pytest.mark.parametrize("cause", ["size", "surrogate"])
async def test_outcome_that_protobuf_would_reject_fails_no_other_call(mesh, mock, cause):
    if cause == "size":
        outcome = Success(JsonResult(b'"%s"' % (b"x" * MAX_MESSAGE_BYTES)))
    else:
        outcome = Failure(Reason.TOOL_ERROR, "No file \udc80.", Fault.ANSWERED)
    stub_tool = LocalTool({"name": "stub"}, StubBackend(outcome), blocking=False)
    mesh.nodes[0].invoker.update_overlay(local=[stub_tool])
    client = mesh.create_invoker_client()
    other_call = asyncio.create_task(client.invoke(Call("write", {}, LOCAL)))

    failure = await client.invoke(Call("stub", {}, LOCAL))

    assert failure.reason is (Reason.TOO_LARGE if cause == "size" else Reason.TOOL_ERROR)
    assert (await client.get_status(LOCAL)).upstreams
    mock.release_event.set()
    assert get_structured_content(await other_call) == {}


async def test_closing_the_client_fails_running_and_later_calls(mesh, mock):
    client = mesh.create_invoker_client()
    call = asyncio.create_task(client.invoke(Call("read", {}, LOCAL)))
    await wait_until_async(lambda: mock.running)

    await client.close()

    assert isinstance(await call, Failure)
    assert "closed" in (await client.invoke(Call("echo", {}, LOCAL))).message
    await wait_until_async(lambda: not mock.running)
    assert len(mock.calls) == 1


async def test_six_megabyte_catalog_is_listed_and_changes_the_version(mesh):
    client = mesh.create_invoker_client()
    versions = client.watch_versions()
    initial_version, initial_list = await anext(versions), await client.list(LOCAL)

    await mesh.apply(*(build_rest_tool(f"t{n}", "word " * 4000) for n in range(300)))

    tool_list = await client.list(LOCAL)
    assert len(tool_list.tools) == len(initial_list.tools) + 300
    assert initial_version == initial_list.version != tool_list.version == await anext(versions)
    await versions.aclose()
