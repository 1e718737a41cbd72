"""A batch's calls wait in the gRPC client while no invoker is reachable."""

import asyncio
import time

import pytest

from mesh_core.model.call import Call
from mesh_core.model.outcome import Reason, Success
from mesh_core.model.principal import LOCAL
from tests.support.processes import find_free_port


def build_batch_call(timeout=None):
    deadline = timeout and time.monotonic() + timeout
    return Call("echo", {}, LOCAL, deadline=deadline, waits_until_deadline=True)


@pytest.mark.slow
async def test_a_batch_call_waits_for_a_restart_until_its_deadline(mesh):
    client, server = mesh.create_invoker_client(), mesh.nodes[0].server
    await client.list(LOCAL)
    await server.stop(0)
    mistyped_client = mesh.create_invoker_client(address=f"127.0.0.1:{find_free_port()}")
    waiting_call = asyncio.create_task(client.invoke(build_batch_call()))
    failures = await asyncio.gather(
        client.invoke(Call("echo", {}, LOCAL)),
        client.invoke(build_batch_call(timeout=2)),
        mistyped_client.invoke(build_batch_call()),
    )
    assert all(f.reason is Reason.UNAVAILABLE and f.never_ran for f in failures)
    assert not waiting_call.done()
    await mesh.start_node(port=server.port)
    assert isinstance(await waiting_call, Success)
