"""The pipeline of `tu up` behaves identically through the SDK and through MCP."""

import asyncio
import itertools
import time
from typing import NamedTuple

import aiohttp
import pytest

from tests.support.bridge_client import RawClient
from tests.support.mesh import get_http_status, start_tu_up
from tests.support.processes import Processes
from tests.support.sdk import build_call, build_schema, get_error_reason, write_file
from tests.support.upstream import STANDARD_TOOLS, MockUpstream, Status, build_error_result, echo
from tests.support.waiting import wait_until_async
from tooluniverse import ToolUniverse

INTERFACES = ("sdk", "mcp")
POLICIES = {
    "plain": {"retries": 0},
    "restarting": {"retries": 1, "recovery_timeout": 0},
    "recovering": {},
    "brittle": {"retries": 0, "recovery_timeout": 0, "breaker": {"failures": 3, "cooldown": 600}},
    "throttling": {},
    "cached": {"cache": True},
}
BLOCKING_TOOL = """
    import pathlib, time
    from tooluniverse import remote_tool

    @remote_tool
    def block_call(directory: str):
        pathlib.Path(directory, "started").touch()
        while not pathlib.Path(directory, "released").exists():
            time.sleep(0.01)
        return {}
"""


def create_upstream():
    upstream = MockUpstream(*STANDARD_TOOLS, protocol="legacy")
    fields = {"options": "object", "query": "string", "note": {"type": ["string", "null"]}}
    upstream.add_tool(echo, name="typed", inputSchema=build_schema(**fields))

    @upstream.add_tool
    async def throttle_once(wait: int):
        if upstream.calls[-2:-1] and upstream.calls[-2].arguments == {"wait": wait}:
            return {}
        raise Status(429, {"Retry-After": str(wait)})

    @upstream.add_tool
    async def fail_once():
        return build_error_result("Not yet.") if len(upstream.calls) == 1 else {}

    return upstream


@pytest.fixture(scope="module")
def node(tmp_path_factory):
    directory = tmp_path_factory.mktemp("node")
    with Processes(directory) as processes:
        mocks, upstreams = {}, []
        for interface, (name, policy) in itertools.product(INTERFACES, POLICIES.items()):
            mock = mocks[interface + name] = processes.enter_context(create_upstream())
            upstreams.append({"name": interface + name, "url": mock.url, "policy": policy})
        config = write_file(directory / "mesh.yaml", {"upstreams": upstreams})
        tools = write_file(directory / "tools.py", BLOCKING_TOOL)
        node = start_tu_up(processes, config, tools, home=directory / "home")
        node.mocks = mocks
        with ToolUniverse(mesh=node.address) as node.sdk:
            yield node


class CallResult(NamedTuple):
    # "ok", or the reason for the failure.
    outcome: str
    # The result, or the error's text.
    value: object


class InterfaceClient:
    def __init__(self, node, interface, client):
        self._node, self._interface, self._client = node, interface, client

    def get_mock(self, upstream):
        return self._node.mocks[self._interface + upstream]

    async def call_tool(self, tool, /, timeout=60, **arguments):
        name = tool if tool == "block_call" else self._interface + tool
        if self._interface == "sdk":
            sdk = self._node.sdk
            value = await sdk.run_one_function_async(build_call(name, **arguments), timeout=timeout)
            return (
                CallResult(get_error_reason(value), value["error"])
                if "error" in value
                else CallResult("ok", value)
            )
        response = await self._client.call(name, arguments, _meta={"toolmesh/timeout": timeout})
        if not response.result.get("isError"):
            return CallResult("ok", response.value)
        details = response.result.get("_meta", {}).get("toolmesh/error", {}).get("details", {})
        return CallResult(
            details.get("reason", "tool_error"), response.result["content"][0]["text"]
        )


@pytest.fixture(params=INTERFACES)
async def mesh(node, request):
    async with aiohttp.ClientSession() as http:
        yield InterfaceClient(node, request.param, RawClient(http, node.mcp_url))


@pytest.mark.filterwarnings("ignore::tooluniverse.ResultWarning")
async def test_a_call_after_the_upstream_restarts_runs_once(mesh):
    mock = mesh.get_mock("restarting")
    assert await mesh.call_tool("restarting_echo") == ("ok", {})
    mock.run(mock.stop())
    outcome, text = await mesh.call_tool("restarting_echo")
    assert outcome in ("unavailable", "outcome_unknown")
    assert "restarting'" in text
    mock.run(mock.start())

    async def has_recovered():
        return await mesh.call_tool("restarting_echo") == ("ok", {})

    await wait_until_async(has_recovered)
    assert len(mock.calls) == 2


@pytest.mark.filterwarnings("ignore::tooluniverse.ResultWarning")
async def test_a_call_during_a_restart_waits_and_runs_once(mesh):
    mock = mesh.get_mock("recovering")
    assert await mesh.call_tool("recovering_echo") == ("ok", {})
    mock.run(mock.stop())
    # Uses up any aborted connection that the invoker has not yet closed.
    assert (await mesh.call_tool("recovering_echo", timeout=0.2)).outcome != "ok"

    call = asyncio.create_task(mesh.call_tool("recovering_echo", n=1))
    assert not (await asyncio.wait([call], timeout=0.2))[0]
    mock.run(mock.start())

    assert await call == ("ok", {"n": 1})
    assert len(mock.calls) == 2


async def test_a_failure_after_sending_is_reported_and_not_repeated(mesh):
    mock = mesh.get_mock("plain")
    initial_count = len(mock.calls)
    outcome, text = await mesh.call_tool("plain_fail", status=503)
    assert (outcome, "HTTP 503" in text) == ("outcome_unknown", True)
    assert (await mesh.call_tool("plain_drop")).outcome == "outcome_unknown"
    assert len(mock.calls) == initial_count + 2


async def test_arguments_are_coerced_only_where_the_schema_requires(mesh):
    result = await mesh.call_tool("plain_typed", options='{"k":1}', query='{"k":1}', note=None)
    assert result == ("ok", {"options": {"k": 1}, "query": '{"k":1}', "note": None})
    assert await mesh.call_tool("plain_typed", options=None, query="") == ("ok", {"query": ""})
    for arguments, expected_name in [({"options": "{"}, "'options'"), ({"qurey": "x"}, "'query'")]:
        outcome, text = await mesh.call_tool("plain_typed", **arguments)
        assert (outcome, expected_name in text) == ("invalid_arguments", True)


async def test_ten_megabyte_arguments_and_results_round_trip(mesh):
    arguments = {"text": "x" * 10_000_000}
    assert await mesh.call_tool("plain_echo", **arguments) == ("ok", arguments)


async def test_a_breaker_opens_on_outages_and_not_on_a_tools_own_errors(mesh):
    for _ in range(10):
        outcome, text = await mesh.call_tool("brittle_fail")
        assert (outcome, "It failed." in text) == ("tool_error", True)
    outcomes = [(await mesh.call_tool("brittle_fail", status=503)).outcome for _ in range(5)]
    assert outcomes == ["outcome_unknown"] * 3 + ["circuit_open"] * 2
    assert len(mesh.get_mock("brittle").calls) == 13


async def test_short_retry_after_is_honored_and_a_long_one_is_returned(mesh):
    start_time = time.monotonic()
    assert await mesh.call_tool("throttling_throttle_once", wait=1) == ("ok", {})
    assert time.monotonic() - start_time >= 1
    outcome, text = await mesh.call_tool("throttling_throttle_once", wait=3600)
    assert (outcome, "3600 s" in text) == ("rate_limited", True)
    assert len(mesh.get_mock("throttling").calls) == 3


async def test_an_error_is_not_cached(mesh):
    outcomes = [(await mesh.call_tool("cached_fail_once")).outcome for _ in range(3)]
    assert (outcomes, len(mesh.get_mock("cached").calls)) == (["tool_error", "ok", "ok"], 2)


async def test_blocking_function_does_not_block_other_calls(node, mesh, tmp_path):
    blocked_call = asyncio.create_task(mesh.call_tool("block_call", directory=str(tmp_path)))
    await wait_until_async((tmp_path / "started").exists)
    assert await mesh.call_tool("plain_echo") == ("ok", {})
    assert get_http_status(node.ops_port, "/healthz") == 200
    assert (
        await mesh.call_tool("block_call", timeout=0.1, directory=str(tmp_path))
    ).outcome == "deadline_exceeded"
    assert not blocked_call.done()
    (tmp_path / "released").touch()
    assert await blocked_call == ("ok", {})
