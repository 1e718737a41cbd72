"""`Prefer: keep-alive` on the JSON routes."""

import asyncio
import json

from mcp_bridge.http import deferred_status
from tests.support.upstream import MockUpstream, build_error_result, echo
from tests.support.waiting import wait_until_async

PREFER_HEADERS = {"Prefer": "respond-async, Keep-Alive"}


async def test_only_a_slow_response_with_prefer_keep_alive_is_padded(mesh, monkeypatch):
    upstream, release_event = MockUpstream(echo), asyncio.Event()

    @upstream.add_tool
    async def fail_slowly():
        await release_event.wait()
        return build_error_result("Late failure.")

    await mesh.start_upstream(upstream)
    frontend = await mesh.start_bridge(rest_routes=True)
    url = f"{frontend.url}/tools"
    async with frontend.http.post(
        f"{url}/echo", json={"a": 1}, headers=PREFER_HEADERS
    ) as fast_response:
        assert ("Preference-Applied" in fast_response.headers, await fast_response.json()) == (
            False,
            {"a": 1},
        )
    monkeypatch.setattr(deferred_status, "PADDING_INTERVAL_SECONDS", 0.02)

    plain_request = asyncio.ensure_future(frontend.http.post(f"{url}/fail_slowly"))
    await wait_until_async(lambda: upstream.running)
    padded_response = await frontend.http.post(f"{url}/fail_slowly", headers=PREFER_HEADERS)
    assert await padded_response.content.readexactly(3) == b"   "
    release_event.set()

    plain_response, envelope = await plain_request, json.loads(await padded_response.content.read())
    assert (padded_response.status, padded_response.headers["Preference-Applied"]) == (
        200,
        "keep-alive",
    )
    assert (envelope["status"], envelope["body"]) == (
        plain_response.status,
        await plain_response.json(),
    )
    assert (plain_response.status, envelope["headers"]["content-type"]) == (422, "application/json")
