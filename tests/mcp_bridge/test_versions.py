"""Responses and accepted requests conform to the client's protocol version."""

import asyncio
import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from mcp_bridge.protocol.batch import MAX_BATCH_MESSAGES, parse_batch
from mcp_bridge.tools.downgrade import downgrade_result
from mcp_bridge.tools.results import decode_fields
from mesh_core.encoding import jsonio
from tests.support.upstream import STANDARD_TOOLS, MockUpstream, Result, RpcError, echo, hang
from tests.support.waiting import wait_until_async

BATCH_VERSION = "2025-03-26"
TEXT = {"type": "text", "text": "plain"}
AUDIO = {"type": "audio", "data": "YXVkaW8=", "mimeType": "audio/wav"}
LINK = {"type": "resource_link", "uri": "job://7", "name": "output", "size": 2**70}
BLOCKS = [TEXT, AUDIO, LINK | {"annotations": {"priority": 1.0}}]
JSON_VALUES = st.recursive(
    st.none() | st.integers() | st.sampled_from(["text", "audio", "resource_link", "2.0", "ping"]),
    lambda values: (
        st.lists(values, max_size=3)
        | st.dictionaries(st.sampled_from(["type", "data", "_meta", "id", "content"]), values)
    ),
    max_leaves=8,
)


async def return_result(**result):
    return Result(result)


@pytest.mark.parametrize("fast_path", [True, False])
async def test_content_has_only_types_that_the_negotiated_version_defines(mesh, fast_path):
    upstream = MockUpstream(return_result)
    upstream.prompts.append({"name": "review"})
    messages = [{"role": "user", "content": block} for block in BLOCKS]
    upstream.handlers["prompts/get"] = lambda _: asyncio.sleep(0, {"messages": messages})
    await mesh.start_upstream(upstream)
    frontend = await mesh.start_bridge(fast_path=fast_path)

    async def get_content(version):
        client, compact_client = (
            await frontend.open_client(version),
            await frontend.open_client(version, path="/compact"),
        )
        content = (await client.call("return_result", {"content": BLOCKS})).result["content"]
        execute_arguments = {
            "tool_name": "return_result",
            "arguments": {"content": BLOCKS, "isError": True},
        }
        assert (await compact_client.call("execute_tool", execute_arguments)).result[
            "content"
        ] == content
        prompt = (await client.request("prompts/get", name="review")).result
        assert prompt["messages"] == [{"role": "user", "content": block} for block in content]
        return content

    for version in ("2025-06-18", "2025-11-25", "2026-07-28"):
        assert await get_content(version) == BLOCKS
    text, audio, link = await get_content("2025-03-26")
    assert (text, audio) == (TEXT, AUDIO)
    assert (link["type"], link["annotations"]) == ("text", {"priority": 1.0})
    assert json.loads(link["text"]) == LINK
    _, audio, oldest_link = await get_content("2024-11-05")
    assert (audio["type"], oldest_link) == ("resource", link)
    assert audio["resource"].items() > {"blob": AUDIO["data"], "mimeType": "audio/wav"}.items()


async def test_a_result_of_only_structured_content_is_also_text_before_2025_06_18(mesh):
    await mesh.start_upstream(MockUpstream(return_result))
    client = await (await mesh.start_bridge()).open_client("2025-03-26")

    structured_response = await client.call("return_result", {"structuredContent": {"a": 1}})
    content_response = await client.call(
        "return_result", {"structuredContent": {"a": 1}, "content": [TEXT]}
    )

    assert structured_response.value == structured_response.result["structuredContent"] == {"a": 1}
    assert content_response.result["content"] == [TEXT]


@given(JSON_VALUES, st.sampled_from(["content", "messages"]))
def test_downgrading_accepts_any_result_and_drops_no_block(value, key):
    fields = decode_fields(jsonio.encode({key: value}))

    downgrade_result(fields, "tools/call" if key == "content" else "prompts/get", "2024-11-05")

    converted_value = json.loads(jsonio.encode(fields))[key]
    assert converted_value == value or len(converted_value) == len(value)


async def test_definition_omits_values_that_clients_reject(mesh, protocol):
    upstream = MockUpstream()
    schema = {"type": "object", "properties": {"any": True, "none": False}, "default": None}
    nulls = {"title": None, "description": None, "annotations": {"title": None}}
    upstream.add_tool(echo, inputSchema=schema, outputSchema=schema | {"required": None}, **nulls)
    await mesh.start_upstream(upstream)

    definition = (await (await (await mesh.start_bridge()).open_client(protocol)).list_tools())[
        "echo"
    ]

    if protocol == "legacy":
        schema = schema | {"properties": {"any": {}, "none": {"not": {}}}}
    schemas = {"inputSchema": schema, "outputSchema": schema}
    assert definition == {"name": "echo", "annotations": {}, **schemas}


async def test_an_upstreams_error_code_is_translated_for_the_client(mesh, protocol):
    upstream = MockUpstream()
    upstream.templates.append({"uriTemplate": "code://{code}", "name": "error"})

    async def read_resource(params):
        raise RpcError(int(params["uri"].removeprefix("code://")))

    upstream.handlers["resources/read"] = read_resource
    await mesh.start_upstream(upstream)
    client = await (await mesh.start_bridge()).open_client(protocol)

    not_found_code = {"legacy": -32002, "modern": -32602}[protocol]
    expected_codes = {
        -32002: not_found_code,
        -32602: not_found_code,
        -32022: -32603,
        -32601: -32603,
        7: 7,
    }
    for code, expected_code in expected_codes.items():
        response = await client.request("resources/read", uri=f"code://{code}")
        assert (response.status, response.error["code"]) == (200, expected_code)


def build_batch(client, *requests):
    return [client.build_request(*request)[0] for request in requests]


@pytest.mark.parametrize("fast_path", [True, False])
async def test_a_batch_gets_one_response_for_each_request(mesh, fast_path):
    upstream = await mesh.start_upstream(MockUpstream(*STANDARD_TOOLS))
    client = await (await mesh.start_bridge(fast_path=fast_path)).open_client(
        BATCH_VERSION, mesh.create_key("alice", deny=("count",))
    )
    add_params = {"name": "add", "arguments": {"a": 1, "b": 2}}
    batch = build_batch(
        client,
        ("tools/call", add_params, 1),
        ("notifications/initialized", {}),
        ("ping", {}, "1"),
        ("tools/call", {"name": "count"}, 2),
        ("no/such/method", {}, 3),
        ("initialize", {}, 4),
    )

    response = await client.send([*batch, [batch[0]]], client.headers)

    assert (response.status, response.headers["Content-Type"]) == (200, "application/json")
    responses_by_id = {message["id"]: message for message in response.messages}
    assert len(responses_by_id) == len(response.messages) == 6
    assert responses_by_id[1]["result"]["content"][0]["text"] == "3"
    assert responses_by_id["1"]["result"] == {}
    assert responses_by_id[2]["result"]["isError"]
    assert [responses_by_id[key]["error"]["code"] for key in (3, 4, None)] == [
        -32601,
        -32600,
        -32600,
    ]
    assert [call.name for call in upstream.calls] == ["add"]

    sleep_params = {"name": "sleep", "arguments": {"seconds": 0, "steps": 1}}
    batch = build_batch(client, ("tools/call", sleep_params | {"_meta": {"progressToken": 9}}, 5))
    progress, result = (await client.send(batch, client.headers)).messages
    assert (progress["params"]["progressToken"], result["id"]) == (9, 5)


async def test_batch_members_run_concurrently_and_can_be_cancelled(mesh):
    upstream = await mesh.start_upstream(MockUpstream(hang, echo))
    client = await (await mesh.start_bridge()).open_client(BATCH_VERSION)
    calls = [("tools/call", {"name": name}, name) for name in ("hang", "echo")]
    batch_task = asyncio.create_task(client.send(build_batch(client, *calls), client.headers))
    await wait_until_async(lambda: len(upstream.calls) == 2)

    cancel_batch = build_batch(client, ("notifications/cancelled", {"requestId": "hang"}))
    cancel_response = await client.send(cancel_batch, client.headers)

    assert (cancel_response.status, cancel_response.body) == (202, b"")
    assert [message["id"] for message in (await batch_task).messages] == ["echo"]


async def test_rejected_batch_runs_no_calls(mesh):
    upstream = await mesh.start_upstream(MockUpstream(echo))
    frontend = await mesh.start_bridge()

    for version, size, cause in [
        (BATCH_VERSION, 0, "1 to 100"),
        (BATCH_VERSION, MAX_BATCH_MESSAGES + 1, "1 to 100"),
        ("2025-06-18", 1, "2025-06-18 does not support JSON-RPC batches"),
        ("2026-07-28", 1, "2026-07-28 does not support JSON-RPC batches"),
    ]:
        client = await frontend.open_client(version)
        batch = build_batch(client, *[("tools/call", {"name": "echo"})] * size)
        response = await client.send(batch, client.headers)
        assert (response.status, response.error["code"]) == (400, -32600)
        assert cause in response.error["message"]
    assert not upstream.calls


@given(st.lists(st.tuples(st.booleans(), JSON_VALUES), min_size=1, max_size=5))
def test_each_batch_member_is_dispatched_or_rejected_once(entries):
    ping = {"jsonrpc": "2.0", "method": "ping"}
    array = [ping | {"id": value} if is_request else value for is_request, value in entries]

    batch = parse_batch(jsonio.encode(array), BATCH_VERSION)

    assert len(batch.messages) + len(batch.responses) == len(array)
    assert len(batch.request_ids) == len(batch.messages)
