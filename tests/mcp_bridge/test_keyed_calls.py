"""A call with an idempotency key survives a disconnect, but not a cancellation."""

import asyncio

import pytest

from mcp_bridge.bridge import BridgeServer
from tests.support.bridge_client import RawClient
from tests.support.waiting import wait_until_async

KEY_META = {"toolmesh/idempotencyKey": "k", "progressToken": 1}


async def disconnect_during_call(client, upstream, running_bridge):
    """Returns once the bridge has handled the disconnect."""
    stream = await client.open_stream("tools/call", name="block", _meta=KEY_META)
    await stream.read_until("notifications/progress")
    stream.response.close()
    if client.protocol == "modern":
        await wait_until_async(lambda: not len(running_bridge.bridge.calls))
    assert upstream.running == 1


@pytest.mark.parametrize("fast_path", [True, False])
async def test_repeat_collects_the_result_after_a_disconnect(
    mesh, blocking_upstream, protocol, fast_path
):
    bridge = await mesh.start_bridge(fast_path=fast_path)
    await disconnect_during_call(await bridge.open_client(protocol), blocking_upstream, bridge)
    blocking_upstream.release()
    response = await (await bridge.open_client(protocol)).call("block", _meta=KEY_META)
    assert (response.value, len(blocking_upstream.calls)) == (1, 1)


async def test_plain_http_call_survives_a_disconnect(mesh, blocking_upstream):
    bridge = await mesh.start_bridge(rest_routes=True)

    async def post_call():
        url, headers = f"{bridge.url}/tools/block", {"Idempotency-Key": "k"}
        async with bridge.http.post(url, json={}, headers=headers) as response:
            return response.status

    first_call = asyncio.create_task(post_call())
    await wait_until_async(lambda: blocking_upstream.running)
    first_call.cancel()
    await wait_until_async(lambda: not len(bridge.bridge.calls))
    blocking_upstream.release()
    assert (await post_call(), len(blocking_upstream.calls)) == (200, 1)


@pytest.mark.parametrize("fast_path", [True, False])
@pytest.mark.parametrize("is_repeat", [False, True])
async def test_cancellation_notification_cancels_a_keyed_call(
    mesh, blocking_upstream, fast_path, is_repeat
):
    bridge = await mesh.start_bridge(fast_path=fast_path)
    if is_repeat:
        await disconnect_during_call(await bridge.open_client(), blocking_upstream, bridge)
    client = await bridge.open_client("legacy")
    call = asyncio.create_task(client.call("block", request_id=7, _meta=KEY_META))
    await wait_until_async(lambda: blocking_upstream.running and len(bridge.bridge.calls))
    await client.request("notifications/cancelled", requestId=7)
    await wait_until_async(lambda: not blocking_upstream.running)
    await call


@pytest.mark.parametrize("should_abort", [False, True])
async def test_drain_waits_for_a_call_whose_caller_has_disconnected(
    mesh, blocking_upstream, should_abort
):
    bridge = await mesh.start_bridge()
    server = BridgeServer(bridge.bridge, "127.0.0.1", 0)
    await server.start()
    mesh.push_async_callback(server.stop, 0)
    client = RawClient(bridge.http, f"http://127.0.0.1:{server.port}/mcp")
    await disconnect_during_call(client, blocking_upstream, bridge)
    drain_task = asyncio.create_task(server.drain())
    assert not (await asyncio.wait([drain_task], timeout=0.1))[0]
    server.abort() if should_abort else blocking_upstream.release()
    await asyncio.wait_for(drain_task, 20)
    await wait_until_async(lambda: not blocking_upstream.running)
    assert len(blocking_upstream.cancelled) == should_abort
