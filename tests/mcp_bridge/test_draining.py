import asyncio

import aiohttp
import pytest

from tests.support.waiting import wait_until_async


async def test_shutdown_closes_notification_streams_first_and_drains_accepted_calls(
    mesh, blocking_upstream, protocol
):
    frontend = await mesh.start_bridge()
    client = await frontend.open_client(protocol)
    stream = await client.listen()
    call = asyncio.create_task(client.call("block"))
    await wait_until_async(lambda: blocking_upstream.running)

    stop_task = asyncio.create_task(frontend.server.stop(100))
    while message := await stream.read_message():
        assert "result" in message
    async with aiohttp.ClientSession() as new_session:
        with pytest.raises(aiohttp.ClientConnectorError):
            await new_session.get(frontend.url)
    assert not stop_task.done()

    blocking_upstream.release()
    assert (await call).value == 1
    await asyncio.wait_for(stop_task, 30)
