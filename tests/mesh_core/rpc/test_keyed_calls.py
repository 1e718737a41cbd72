"""A call with an idempotency key survives a lost RPC, but not a cancellation."""

import asyncio
import json

import grpc
import pytest

from mesh_core.model.call import Call
from mesh_core.model.input_requests import CallerInput
from mesh_core.model.outcome import Success
from mesh_core.model.principal import LOCAL
from mesh_core.runtime.batch_writer import FRAME_BYTES
from tests.support.records import build_key_record, get_token
from tests.support.waiting import wait_until_async
from toolmesh.v1 import invoker_pb2 as pb
from toolmesh.v1.invoker_pb2_grpc import InvokerStub


async def start_and_lose_rpc(mesh, mock, method, **fields):
    request = pb.InvokeRequest(tool="write", idempotency_key="k", **fields)
    if method == "Exchange":
        request = [pb.CallerFrame(calls=[{"number": 1, "request": request}])]
    node, options = mesh.nodes[0], [("grpc.enable_http_proxy", 0)]
    async with grpc.aio.insecure_channel(node.address, options) as channel:
        metadata = [("authorization", f"Bearer {get_token('admin')}")]
        rpc = getattr(InvokerStub(channel), method)(request, metadata=metadata)
        await wait_until_async(lambda: mock.running)
        rpc.cancel()
    await wait_until_async(lambda: node.server.calls.keyed_calls.orphan_count)


@pytest.mark.parametrize("caller_input", [None, pb.CallerInput(capabilities=b'{"roots": {}}')])
@pytest.mark.parametrize("method", ["Invoke", "InvokeWithNotices", "Exchange"])
async def test_repeat_collects_the_result_of_a_lost_rpc(mesh, mock, method, caller_input):
    await start_and_lose_rpc(mesh, mock, method, input=caller_input)
    mock.release_event.set()
    outcome = await mesh.create_invoker_client().invoke(
        Call("write", {}, LOCAL, idempotency_key="k")
    )
    assert isinstance(outcome, Success)
    assert (len(mock.calls), mock.cancelled) == (1, [])


@pytest.mark.slow
async def test_lost_call_ends_at_its_deadline(mesh, mock):
    await start_and_lose_rpc(mesh, mock, "Invoke", timeout=0.7)
    await wait_until_async(lambda: not mesh.nodes[0].server.calls.keyed_calls.orphan_count)
    await wait_until_async(lambda: mock.cancelled)


async def test_drain_waits_for_a_lost_call(mesh, mock):
    await start_and_lose_rpc(mesh, mock, "Exchange")
    drain_task = asyncio.create_task(mesh.nodes[0].server.drain())
    assert not (await asyncio.wait([drain_task], timeout=0.1))[0]
    mock.release_event.set()
    await asyncio.wait_for(drain_task, 20)
    assert not mock.cancelled


@pytest.mark.parametrize("caller_input", [None, CallerInput({"roots": {}})])
@pytest.mark.parametrize("size", [1, 2 * FRAME_BYTES])
async def test_cancelling_and_closing_at_once_cancels_the_call(mesh, mock, size, caller_input):
    client, arguments = mesh.create_invoker_client(), json.dumps({"text": "x" * size}).encode()
    call = Call("write", arguments, LOCAL, idempotency_key="k", input=caller_input)
    call_task = asyncio.create_task(client.invoke(call))
    await wait_until_async(lambda: mock.running)
    call_task.cancel()
    await client.close()
    await wait_until_async(lambda: mock.cancelled)


@pytest.mark.slow
async def test_revoking_an_api_key_cancels_its_keyed_call(mesh, mock):
    await mesh.apply(build_key_record("ann"))
    client = mesh.create_invoker_client("ann")
    call_task = asyncio.create_task(client.invoke(Call("write", {}, LOCAL, idempotency_key="k")))
    await wait_until_async(lambda: mock.running)
    await mesh.apply(build_key_record("ann", revoked=True))
    await wait_until_async(lambda: mock.cancelled)
    await call_task
