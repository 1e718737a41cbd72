import asyncio
import gc

import aiohttp
import pytest

from tests.support.bridge_client import RawClient
from tests.support.upstream import STANDARD_TOOLS, MockUpstream, hang
from tests.support.waiting import wait_until_async


async def test_session_is_valid_on_a_replica_that_did_not_issue_it(mesh):
    await mesh.start_upstream(MockUpstream(*STANDARD_TOOLS))
    client = await (await mesh.start_bridge()).open_client("legacy", mesh.create_key("alice"))

    client.url = (await mesh.start_bridge()).url

    assert (await client.call("add", {"a": 1, "b": 2})).value == 3
    assert (await client.request("ping")).result == {}
    assert "add" in await client.list_tools()


async def test_session_is_bound_to_the_api_key_that_opened_it(mesh):
    upstream = await mesh.start_upstream(MockUpstream(hang))
    frontend = await mesh.start_bridge()
    alice = await frontend.open_client("legacy", mesh.create_key("alice"))
    bob = await frontend.open_client("legacy", mesh.create_key("bob"))
    call = asyncio.create_task(alice.call("hang", request_id=7))
    await wait_until_async(lambda: upstream.running)

    assert (await bob.request("notifications/cancelled", requestId=7)).status == 202
    bob.headers["Mcp-Session-Id"] = alice.headers["Mcp-Session-Id"]
    assert (await bob.request("notifications/cancelled", requestId=7)).status == 404
    for method in ("GET", "DELETE"):
        assert (await bob.send(None, bob.headers, method)).status == 404
    assert not call.done()

    await alice.request("notifications/cancelled", requestId=7)
    assert (await call).messages == []
    await wait_until_async(lambda: upstream.cancelled)


@pytest.mark.parametrize("fast_path", [True, False])
async def test_cancellation_prefers_the_exact_request_id_to_its_other_type(mesh, fast_path):
    upstream = await mesh.start_upstream(MockUpstream(hang))
    client = await (await mesh.start_bridge(fast_path=fast_path)).open_client("legacy")
    integer_id_call, string_id_call = (
        asyncio.create_task(client.call("hang", request_id=request_id)) for request_id in (7, "7")
    )
    await wait_until_async(lambda: len(upstream.calls) == 2)

    for cancelled_count, call in enumerate((string_id_call, integer_id_call), 1):
        assert not call.done()
        await client.request("notifications/cancelled", requestId="7")

        error_codes = [message["error"]["code"] for message in (await call).messages]
        assert error_codes == ([] if fast_path else [-32800])
        await wait_until_async(lambda count=cancelled_count: len(upstream.cancelled) == count)


async def test_a_resource_read_can_be_cancelled(mesh):
    upstream, read_event = MockUpstream(), asyncio.Event()

    async def read_resource(params):
        read_event.set()
        await asyncio.Future()

    upstream.resources.append({"uri": "test://a", "name": "a"})
    upstream.handlers["resources/read"] = read_resource
    await mesh.start_upstream(upstream)
    client = await (await mesh.start_bridge()).open_client("legacy")
    read_task = asyncio.create_task(client.request("resources/read", uri="test://a", request_id=7))
    await wait_until_async(read_event.is_set)

    await client.request("notifications/cancelled", requestId=7)

    assert (await read_task).error["code"] == -32800


async def test_terminating_a_session_cancels_its_calls_and_closes_its_stream(mesh):
    upstream = await mesh.start_upstream(MockUpstream(hang))
    client = await (await mesh.start_bridge()).open_client("legacy")
    stream = await client.listen()
    call = asyncio.create_task(client.call("hang"))
    await wait_until_async(lambda: upstream.running)

    assert (await client.send(None, client.headers, "DELETE")).status == 204

    assert await stream.read_message() is None
    assert (await call).messages == []
    assert (await client.request("ping")).status == 404


async def test_invalid_session_id_returns_404_and_the_id_is_optional(mesh):
    await mesh.start_upstream(MockUpstream(*STANDARD_TOOLS))
    frontend = await mesh.start_bridge()
    client = RawClient(frontend.http, frontend.url, "legacy")

    assert (await client.call("echo", {"a": 1})).value == {"a": 1}
    for invalid_id in ("0" * 64, "é", "x"):
        assert (await client.call("echo", headers={"Mcp-Session-Id": invalid_id})).status == 404


async def test_closed_and_abandoned_sessions_leak_no_tasks_or_memory(mesh, blocking_upstream):
    frontend = await mesh.start_bridge(session_idle_timeout=0.1)
    call = asyncio.create_task((await frontend.open_client("legacy")).call("block"))
    await wait_until_async(lambda: blocking_upstream.running)
    task_count = len(asyncio.all_tasks())

    async with aiohttp.ClientSession() as http:
        for number in range(120):
            client = await RawClient(http, frontend.url, "legacy").open()
            if number % 3 == 0:
                await client.send(None, client.headers, "DELETE")
            elif number % 3 == 1:
                await client.request("logging/setLevel", level="error")
                (await client.listen()).response.close()

    async def has_session_count(count):
        await asyncio.sleep(0.2)  # garbage collection is too slow for the default poll interval
        gc.collect()
        return len(frontend.bridge.sessions) == count

    await wait_until_async(lambda: len(asyncio.all_tasks()) <= task_count + 1)
    await wait_until_async(lambda: has_session_count(1))
    blocking_upstream.release()
    assert (await call).value == 1
    await wait_until_async(lambda: has_session_count(0))
