"""Cancellation, credentials and error reporting on every interface of `tu up`."""

import asyncio
import json
import time

import aiohttp
import pytest

from tests.support.bridge_client import PROTOCOLS, RawClient
from tests.support.mesh import start_tu_up
from tests.support.processes import Processes
from tests.support.recorder import Recorder
from tests.support.sdk import build_call, get_error_reason, write_file
from tests.support.telemetry import Scrape
from tests.support.upstream import MockUpstream, current_request, echo, fail, hang
from tests.support.waiting import wait_until, wait_until_async
from tooluniverse import ToolUniverse


async def sleep(seconds: float, steps: int):
    for step in range(steps):
        await current_request().report_progress(step, message=f"step {step}")
        await asyncio.sleep(seconds / steps)
    return "slept"


@pytest.fixture(scope="module")
def node(tmp_path_factory):
    directory = tmp_path_factory.mktemp("node")
    with Processes(directory) as processes:
        mocks = {name: MockUpstream(echo, fail, sleep, protocol=name) for name in PROTOCOLS}
        for mock in mocks.values():
            processes.enter_context(mock).add_tool(hang, idempotent=True)
        api = processes.enter_context(Recorder())
        upstreams = [
            {"name": "legacy", "auth_env": "OWN_KEY", "policy": {"max_concurrency": 1}},
            {"name": "modern", "policy": {"max_concurrency": 1}},
            {"name": "brief", "policy": {"timeout": 2}, "tools": {"sleep": {"timeout": 120}}},
        ]
        upstreams = [u | {"url": mocks.get(u["name"], mocks["modern"]).url} for u in upstreams]
        rest_tool = {"name": "rest", "type": "BaseRESTTool", "description": "Calls an API."}
        rest_tool |= {"parameter": {}, "fields": {"endpoint": api.url}, "settings": {"retries": 0}}
        config = write_file(directory / "mesh.yaml", {"upstreams": upstreams, "tools": [rest_tool]})
        node = start_tu_up(
            processes, config, home=directory / "home", env={"OWN_KEY": "upstream-key"}
        )
        node.mocks, node.api = mocks, api
        node.token = node.run_tu("key", "create", "ada", "--role", "caller").stdout.strip()
        yield node


@pytest.fixture
def sdk(node, monkeypatch):
    monkeypatch.setenv("TOOLUNIVERSE_API_TOKEN", node.token)
    with ToolUniverse(mesh=node.address) as universe:
        wait_until(lambda: universe.run(build_call("modern_echo")) == {})
        yield universe


@pytest.fixture
async def connect(node, sdk):
    async with aiohttp.ClientSession() as http:
        yield lambda protocol="modern": RawClient(http, node.mcp_url, protocol, node.token).open()


@pytest.mark.parametrize("upstream", PROTOCOLS)
@pytest.mark.parametrize(
    "cancel_method", ["notification", "disconnect", "grpc", "mcp timeout", "timeout"]
)
async def test_abandoned_call_is_cancelled_upstream_and_releases_its_permit(
    node, sdk, connect, upstream, cancel_method
):
    mock, tool = node.mocks[upstream], f"{upstream}_hang"
    client = await connect("legacy" if cancel_method == "notification" else "modern")
    assert (await client.call(f"{upstream}_echo")).value == {}
    call_count, cancel_count = len(mock.calls), len(mock.cancelled)

    if cancel_method in ("grpc", "timeout"):
        awaitable = sdk.run_one_function_async(
            build_call(tool), timeout=0.5 if cancel_method == "timeout" else None
        )
    else:
        meta = {"toolmesh/timeout": 0.5} if cancel_method == "mcp timeout" else {}
        awaitable = client.call(tool, request_id="long", _meta=meta)
    task = asyncio.ensure_future(awaitable)
    await wait_until_async(lambda: len(mock.calls) > call_count)
    if cancel_method == "notification":
        await client.request("notifications/cancelled", requestId="long")
    elif "timeout" not in cancel_method:
        task.cancel()

    await asyncio.wait([task])
    await wait_until_async(lambda: len(mock.cancelled) == cancel_count + 1, timeout=5)
    assert (await client.call(f"{upstream}_echo")).value == {}
    assert [request.name for request in mock.calls[call_count:]] == ["hang", "echo"]


async def test_caller_token_is_not_forwarded_to_upstreams(node, sdk, connect):
    for tool in ("legacy_echo", "modern_echo", "rest"):
        assert "error" not in await sdk.run(build_call(tool))
        for protocol in PROTOCOLS:
            assert not (await (await connect(protocol)).call(tool)).result.get("isError")

    def get_credentials(requests):
        assert node.token not in repr([(vars(r), list(r.headers.items())) for r in requests])
        return {request.headers.get("Authorization") for request in requests}

    assert get_credentials(node.mocks["legacy"].requests) == {"Bearer upstream-key"}
    assert (
        get_credentials(node.mocks["modern"].requests)
        == get_credentials(node.api.requests)
        == {None}
    )


async def test_error_is_consistent_in_the_result_the_log_and_the_metrics(node, sdk, connect):
    def read_logged_outcomes():
        lines = [json.loads(line) for line in node.output.split("\n")[:-1] if line[:1] == "{"]
        return [line["outcome"] for line in lines if line.get("audit") == "call"]

    def count_outcomes():
        scrape = Scrape.from_port(node.ops_port)
        return [scrape.get_total("calls_total", outcome=label) for label in outcomes]

    outcomes, client = ("ok", "tool_error", "unavailable"), await connect()
    initial_counts = count_outcomes()
    cases = [(401, "tool_error"), (404, "tool_error"), (500, "unavailable"), (204, "ok")]
    cases += [(200, "ok"), (None, "tool_error")]
    for status, outcome in cases:
        for _ in range(2 if status else 0):
            node.api.queue_response(b"" if status == 204 else b"Plain words.", status)
        tool = "rest" if status else "modern_fail"
        assert (await client.call(tool)).result.get("isError", False) == (outcome != "ok")
        result = await sdk.run(build_call(tool))
        assert ("ok" if result["status"] == "success" else get_error_reason(result)) == outcome

    expected = [outcome for _, outcome in cases for _ in range(2)]
    await wait_until_async(lambda: read_logged_outcomes()[-len(expected) :] == expected)
    assert [
        current - previous
        for current, previous in zip(count_outcomes(), initial_counts, strict=True)
    ] == [4, 6, 2]


@pytest.mark.slow
async def test_long_call_streams_progress_while_other_tools_time_out(sdk, connect):
    arguments, progress_events, start_time = {"seconds": 70, "steps": 7}, [], time.monotonic()

    async def call_over_mcp(protocol):
        client = await connect(protocol)
        stream = await client.open_stream(
            "tools/call", name="brief_sleep", arguments=arguments, _meta={"progressToken": protocol}
        )
        for step in range(7):
            progress = (await stream.read_message())["params"]
            assert (progress["progressToken"], progress["progress"]) == (protocol, step)
            assert time.monotonic() - start_time < 10 * step + 9
        return (await stream.read_message())["result"]["content"][0]["text"]

    long_calls = asyncio.gather(
        *map(call_over_mcp, PROTOCOLS),
        sdk.run_one_function_async(build_call("brief_sleep", **arguments), progress_events.append),
    )
    assert get_error_reason(await sdk.run(build_call("brief_hang"))) == "deadline_exceeded"
    assert time.monotonic() - start_time < 9
    assert await long_calls == ["slept"] * 3
    assert len(progress_events) == 7
