"""An idle response receives keep-alive pings, which change neither its result nor its status."""

import asyncio
import itertools
import json
import time

import pytest

from mcp_bridge.protocol import keep_alive
from mcp_bridge.protocol.jsonrpc import encode_rpc_result
from mcp_bridge.protocol.response_writer import ResponseWriter
from tests.support.bridge_client import RawResponse
from tests.support.upstream import MockUpstream

SLOW_REQUESTS = [
    ("", "tools/call", {"name": "wait"}),
    ("/compact", "tools/call", {"name": "execute_tool", "arguments": {"tool_name": "wait"}}),
    ("", "resources/read", {"uri": "test://slow"}),
    ("", "prompts/get", {"name": "slow"}),
]


@pytest.fixture
async def release_event(mesh):
    """The upstream responds to every request in `SLOW_REQUESTS` only after this event is set."""
    upstream, event = MockUpstream(), asyncio.Event()
    upstream.resources.append({"uri": "test://slow", "name": "slow"})
    upstream.prompts.append({"name": "slow"})

    async def wait_for_release(_=None):
        await event.wait()
        return {"value": "done"}

    upstream.add_tool(wait_for_release, name="wait", inputSchema={"type": "object"})
    upstream.handlers |= dict.fromkeys(("resources/read", "prompts/get"), wait_for_release)
    await mesh.start_upstream(upstream)
    return event


async def open_idle_responses(frontends):
    """Returns awaitables for the slow requests' responses, and the open notification streams."""
    requests, streams = [], []
    for frontend, version in itertools.product(frontends, ("2025-03-26", "legacy", "modern")):
        for path, method, params in SLOW_REQUESTS:
            client = await frontend.open_client(version, path=path)
            message, headers = client.build_request(method, params)
            for body in (message, [message]) if version == "2025-03-26" else (message,):
                requests.append(client.http.post(client.url, json=body, headers=headers))
        streams.append((await client.listen()).response)
    return requests, streams


async def read_ping_times(response, ping_count):
    times = []
    while len(times) < ping_count:
        line = await response.content.readline()
        assert line, "The response ended."
        if line.startswith(b":"):
            times.append(time.monotonic())
    return times


async def check_keep_alives(mesh, release_event, max_gap):
    frontends = [await mesh.start_bridge(fast_path=fast_path) for fast_path in (True, False)]
    requests, streams = await open_idle_responses(frontends)

    async def check_pings(pending_response):
        start_time = time.monotonic()
        response = await pending_response
        times = [start_time, *await read_ping_times(response, 3)]
        assert max(end - start for start, end in itertools.pairwise(times)) < max_gap
        return response

    pending_responses = [*requests, *(asyncio.sleep(0, stream) for stream in streams)]
    responses = await asyncio.gather(*map(check_pings, pending_responses))
    release_event.set()
    for response in responses[: len(requests)]:
        parsed_response = RawResponse(response.status, response.headers, await response.read())
        assert (parsed_response.status, len(parsed_response.messages)) == (200, 1)
        assert "done" in json.dumps(parsed_response.result)
    for stream in streams:
        stream.close()


async def test_every_idle_response_receives_pings_and_then_its_result(
    mesh, release_event, monkeypatch
):
    monkeypatch.setattr(keep_alive, "SWEEP_INTERVAL_SECONDS", 0.05)

    await check_keep_alives(mesh, release_event, max_gap=14)


@pytest.mark.slow
async def test_no_response_is_idle_for_15_seconds_by_default(mesh, release_event):
    await check_keep_alives(mesh, release_event, max_gap=15)


async def test_ping_never_splits_an_event_or_follows_the_final_chunk():
    sent_events = []

    async def send(event):
        await asyncio.sleep(0)
        sent_events.append(event)

    writer, text = ResponseWriter(send), "x" * 1_000_000
    await asyncio.gather(
        writer.send_event(*encode_rpc_result(1, {"text": text})), writer.send_ping()
    )
    await asyncio.gather(writer.end(), writer.send_ping())

    event, ping = b"".join(sent_event["body"] for sent_event in sent_events[1:]).split(b"\r\n\r\n")[
        :-1
    ]
    assert json.loads(event.partition(b"data: ")[2])["result"] == {"text": text}
    assert (ping, sent_events[-1]["more_body"]) == (b": ping", False)
