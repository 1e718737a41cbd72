"""REST tools behave identically in an embedded mesh, and through the SDK and MCP of `tu up`."""

import asyncio

import aiohttp
import pytest

from tests.support.bridge_client import RawClient
from tests.support.mesh import start_tu_up
from tests.support.processes import Processes
from tests.support.recorder import Recorder
from tests.support.sdk import build_call, build_schema, write_file
from tooluniverse import ToolUniverse

pytestmark = pytest.mark.slow

JSON_HEADERS = {"Content_Type": "application/json"}


@pytest.fixture(scope="module")
def api():
    with Recorder() as recorder:
        yield recorder


@pytest.fixture(scope="module")
def node(api, tmp_path_factory):
    directory = tmp_path_factory.mktemp("node")

    def build_tool(name, settings=None, **fields):
        parameter = build_schema(month="string", dry_run="boolean")
        fields = {"endpoint": f"{api.url}/{name}", "params": {"tenant": "acme"}, **fields}
        config = {"name": name, "type": "BaseRESTTool", "parameter": parameter, "fields": fields}
        return config | {"settings": settings or {}}

    tools = [
        build_tool("report"),
        build_tool("cached", {"cache": True}),
        build_tool("order", method="POST"),
    ]
    parameter = {"name": "tag", "in": "query", "required": True, "schema": {"type": "string"}}
    write_file(directory / "delete.json", {"operationId": "delete", "parameters": [parameter]})
    paths = {"/machines": {"delete": {"$ref": "delete.json"}}}
    document = {"openapi": "3.0.0", "servers": [{"url": api.url}], "paths": paths}
    files = (
        write_file(directory / "tools.json", tools),
        write_file(directory / "api.json", document),
    )
    with Processes(directory) as processes:
        node = start_tu_up(processes, *files, home=directory / "home")
        node.home = directory / "home"
        yield node


@pytest.fixture(params=["embedded", "sdk", "mcp"])
async def run_tool(request, node, api, monkeypatch):
    """Yields a function that returns a result or error text. Cache keys differ per interface."""
    api.requests.clear()
    api.responses.clear()
    monkeypatch.setenv("TOOLUNIVERSE_HOME", str(node.home))

    async def run_tool(name, **arguments):
        if name == "cached":
            arguments["month"] = request.node.name
        if request.param == "mcp":
            response = await RawClient(http, node.mcp_url).call(name, arguments)
            is_error = response.result["isError"]
            return response.result["content"][0]["text"] if is_error else response.value
        result = await asyncio.to_thread(universe.run_one_function, build_call(name, **arguments))
        return result.get("error", result)

    async with aiohttp.ClientSession() as http:
        with ToolUniverse(mesh=node.address if request.param == "sdk" else None) as universe:
            yield run_tool


async def test_a_boolean_is_sent_in_lower_case(run_tool, api):
    await run_tool("report", dry_run=True)
    assert api.last_request.target == "/report?tenant=acme&dry_run=true"


async def test_an_undeclared_argument_cannot_replace_a_fixed_value(run_tool, api):
    assert "would override 'tenant'" in await run_tool("report", month="1", tenant="other")
    assert not api.requests


async def test_result_includes_links_location_and_text(run_tool, api):
    api.queue_response([1], Link='</report?page=2>; rel="next"')
    assert (await run_tool("report"))["links"] == {"next": f"{api.url}/report?page=2"}
    api.queue_response(status=201, Location="/order/7")
    assert (await run_tool("order"))["location"] == f"{api.url}/order/7"
    api.queue_response(b"1.10", Content_Type="text/plain")
    assert (await run_tool("report"))["data"] == "1.10"


async def test_lone_surrogate_in_a_result_is_replaced(run_tool, api):
    api.queue_response(b'{"title": "cut \\ud83d"}', **JSON_HEADERS)
    assert (await run_tool("report"))["data"] == {"title": "cut \ufffd"}


async def test_incomplete_json_is_retried_only_if_idempotent_and_is_not_cached(run_tool, api):
    api.queue_response(b"[1, 2", **JSON_HEADERS)
    api.queue_response([1, 23])
    assert [(await run_tool("cached"))["data"] for _ in range(2)] == [[1, 23]] * 2
    api.queue_response(b'{"id": 1', **JSON_HEADERS)
    assert "The outcome is unknown" in await run_tool("order")
    assert [request.method for request in api.requests] == ["GET", "GET", "POST"]


async def test_an_accepted_response_is_not_cached(run_tool, api):
    api.queue_response({"done": False}, 202)
    api.queue_response({"done": True})
    assert [(await run_tool("cached"))["data"]["done"] for _ in range(3)] == [False, True, True]
    assert len(api.requests) == 2


async def test_operation_in_an_external_file_retains_its_parameters(run_tool, api):
    assert "tag" in await run_tool("api_delete") and not api.requests
    await run_tool("api_delete", tag="web")
    assert (api.last_request.method, api.last_request.target) == ("DELETE", "/machines?tag=web")
