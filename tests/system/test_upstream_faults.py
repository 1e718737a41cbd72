"""Upstream faults reach callers of `tu up` identically through the SDK and through MCP."""

import gzip
import json
from typing import NamedTuple

import aiohttp
import pytest
from aiohttp import web

from tests.support.bridge_client import RawClient
from tests.support.http_proxy import HttpProxy
from tests.support.mesh import start_tu_up
from tests.support.processes import Processes
from tests.support.sdk import build_call, write_file
from tests.support.upstream import STANDARD_TOOLS, MockUpstream, Result, Status
from tooluniverse import ResultWarning, ToolUniverse

pytestmark = pytest.mark.filterwarnings("ignore::tooluniverse.ResultWarning")

CSV = "".join(f"{n},{n * 7919}\n" for n in range(10_000))


def create_upstream():
    upstream = MockUpstream(*STANDARD_TOOLS, protocol="legacy")
    upstream.response_headers = {"Content-Security-Policy": "x" * 9000}
    upstream.truncation_count = 0

    @upstream.add_tool
    async def create_order():
        raise Status(400, body=b'{"id":null,"error":{"code":-32000,"message":"Card declined"}}')

    @upstream.add_tool
    async def get_excerpt():
        return Result(rb'{"content":[{"type":"text","text":"cut \ud83d"}]}')

    async def serve_table(http):
        if http.path != "/table":
            return None
        body = gzip.compress(CSV.encode())
        upstream.truncation_count -= 1
        body = body[: len(body) // 2] if upstream.truncation_count >= 0 else body
        return web.Response(
            body=body, content_type="text/csv", headers={"Content-Encoding": "gzip"}
        )

    upstream.intercept = serve_table
    return upstream


@pytest.fixture(scope="module")
def node(tmp_path_factory):
    """A `tu up` that reaches `db` and `table` only through a proxy."""
    directory = tmp_path_factory.mktemp("node")
    with Processes(directory) as processes:
        upstream = processes.enter_context(create_upstream())
        strict_upstream = processes.enter_context(create_upstream())
        proxy = upstream.run(HttpProxy().__aenter__())
        processes.callback(lambda: upstream.run(proxy.__aexit__()))
        origin = f"http://tools.test:{upstream.port}"
        table = {"name": "table", "type": "BaseRESTTool", "fields": {"endpoint": f"{origin}/table"}}
        config = {
            "upstreams": [
                {"name": "db", "url": f"{origin}/mcp"},
                {"name": "strict", "url": strict_upstream.url, "stateful": True},
            ],
            "tools": [table],
        }
        env = {"http_proxy": proxy.address, "no_proxy": ""}
        node = start_tu_up(
            processes, write_file(directory / "mesh.yaml", config), home=directory / "home", env=env
        )
        node.upstream, node.strict_upstream = upstream, strict_upstream
        with ToolUniverse(mesh=node.address) as node.sdk:
            yield node


class Response(NamedTuple):
    ok: bool
    text: str
    warnings: tuple


@pytest.fixture(params=["sdk", "mcp"])
async def call_tool(node, request):
    async def call_over_sdk(name):
        response = await node.sdk.run_one_function_async(build_call(name), explain=True)
        value = response.result
        text = value if isinstance(value, str) else json.dumps(value)
        return Response(response.ok, text, response.warnings)

    async def call_over_mcp(name):
        result = (await RawClient(http, node.mcp_url).call(name, {})).result
        text, *warnings = (block["text"] for block in result["content"])
        return Response(not result.get("isError"), text, tuple(warnings))

    async with aiohttp.ClientSession() as http:
        yield call_over_sdk if request.param == "sdk" else call_over_mcp


async def test_error_after_a_commit_is_returned_and_not_retried(node, call_tool):
    call_count = len(node.upstream.calls)

    response = await call_tool("db_create_order")

    assert (response.ok, "Card declined" in response.text) == (False, True)
    assert len(node.upstream.calls) == call_count + 1


async def test_lost_session_is_reported_only_by_the_next_call(node, call_tool):
    await call_tool("db_count")
    node.upstream.sessions.clear()

    first_response, second_response = await call_tool("db_count"), await call_tool("db_count")

    assert (first_response.text, "has lost the state" in first_response.warnings[0]) == ("1", True)
    assert second_response == (True, "2", ())


async def test_a_stateful_upstream_rejects_one_call_after_a_reset(node, call_tool):
    await call_tool("strict_count")
    node.strict_upstream.sessions.clear()

    first_response, second_response = (
        await call_tool("strict_count"),
        await call_tool("strict_count"),
    )

    assert (first_response.ok, "This call was not sent" in first_response.text) == (False, True)
    assert second_response == (True, "1", ())


async def test_lone_surrogate_in_text_is_replaced_with_a_warning(call_tool):
    response = await call_tool("db_get_excerpt")

    assert (response.text, "U+FFFD" in response.warnings[0]) == ("cut \ufffd", True)


async def test_truncated_gzip_response_is_retried(node, call_tool):
    node.upstream.truncation_count = 2

    assert json.loads((await call_tool("table")).text)["data"] == CSV


def test_a_warning_reaches_python_chat_messages_and_the_command_line(node):
    with pytest.warns(ResultWarning, match="U\\+FFFD") as warnings:
        _, message = node.sdk.run([build_call("db_get_excerpt")], return_message=True)
    result = node.run_tu("run", "db_get_excerpt", "--mesh", node.address)

    assert warnings[-1].filename == __file__
    assert "U+FFFD" in json.loads(message["content"])["warnings"][-1]
    assert json.loads(result.stdout) == "cut \ufffd"
    assert result.stderr.startswith("Warning: In the response of upstream 'db'")
