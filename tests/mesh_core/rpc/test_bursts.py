"""Each RPC in a burst succeeds or fails with `overloaded`, never with a gRPC error."""

import asyncio

import pytest
from grpc import aio

from invoker_service.rpc import servicer
from mesh_core.rpc.channel_options import CHANNEL_OPTIONS, MAX_STREAMS_PER_CONNECTION
from tests.support.mesh import start_tu_up
from tests.support.processes import ROOT
from tests.support.waiting import wait_until_async
from toolmesh.v1 import invoker_pb2, registry_pb2
from toolmesh.v1.invoker_pb2_grpc import InvokerStub
from toolmesh.v1.registry_pb2_grpc import RegistryStub


@pytest.fixture
async def channel(mesh):
    async with aio.insecure_channel(mesh.nodes[0].address, CHANNEL_OPTIONS) as channel:
        yield channel


async def invoke_tool(channel, tool, arguments=b"{}"):
    """Returns the failure reason, `ok`, or the name of the gRPC status code."""
    request = invoker_pb2.InvokeRequest(tool=tool, arguments=arguments)
    try:
        outcome = await InvokerStub(channel).Invoke(request)
    except aio.AioRpcError as error:
        return error.code().name
    return outcome.failure.reason if outcome.HasField("failure") else "ok"


@pytest.mark.slow
async def test_burst_above_grpc_default_limits_succeeds_or_is_overloaded(processes, home):
    node = start_tu_up(processes, ROOT / "examples/tools.py", "--audit=off")
    metadata = [("authorization", f"Bearer {(home / 'admin.key').read_text().strip()}")]
    async with aio.insecure_channel(node.address, CHANNEL_OPTIONS) as channel:
        call_count = MAX_STREAMS_PER_CONNECTION + 2000
        calls = (
            invoke_tool(channel, "analyse_dna", b'{"sequence": "G"}') for _ in range(call_count)
        )
        assert set(await asyncio.gather(*calls)) in ({"ok"}, {"ok", "overloaded"})

        get_record, ref = RegistryStub(channel).Get, registry_pb2.Ref(kind="KIND_KEY", name="admin")
        records = await asyncio.gather(*(get_record(ref, metadata=metadata) for _ in range(3000)))
        assert all(record == records[0] for record in records)


async def test_calls_above_the_concurrency_limit_are_overloaded_and_not_sent(
    channel, mock, monkeypatch
):
    monkeypatch.setattr(servicer, "MAX_CONCURRENT_RPC_CALLS", 2)
    accepted_calls = asyncio.gather(invoke_tool(channel, "write"), invoke_tool(channel, "write"))
    await wait_until_async(lambda: mock.running == 2)

    assert await invoke_tool(channel, "echo") == "overloaded"

    mock.release_event.set()
    assert [*await accepted_calls, await invoke_tool(channel, "echo")] == ["ok"] * 3
    assert len(mock.calls) == 3
