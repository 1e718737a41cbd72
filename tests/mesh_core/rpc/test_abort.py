import asyncio

from mesh_core.model.call import Call
from mesh_core.model.outcome import Reason, Success
from mesh_core.model.principal import LOCAL
from tests.support.processes import find_free_port
from tests.support.waiting import wait_until_async


async def test_aborted_call_fails_over_only_if_it_is_repeatable(mesh, mock):
    stopping_node, port = mesh.nodes[0], find_free_port()
    client = mesh.create_invoker_client(address=f"{stopping_node.address},127.0.0.1:{port}")
    read_task, write_task = (
        asyncio.create_task(client.invoke(Call(name, {}, LOCAL))) for name in ("read", "write")
    )
    await wait_until_async(lambda: mock.running == 2)
    await mesh.start_node(port=port)
    drain_task = asyncio.create_task(stopping_node.server.drain())
    await stopping_node.server.drain_event.wait()

    stopping_node.server.abort()

    failure = await write_task
    assert failure.reason is Reason.OUTCOME_UNKNOWN and "may have run" in failure.text
    mock.release_event.set()
    assert isinstance(await read_task, Success)
    assert len(mock.calls) == 3
    await asyncio.wait_for(drain_task, 30)
