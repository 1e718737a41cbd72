import asyncio
import json

import fastmcp
import pytest

from mesh_core.model.outcome import Failure, Reason
from mesh_core.model.policy import CachePolicy, Policy, RateLimit
from tests.support.bridge_client import PROTOCOLS
from tests.support.upstream import (
    STANDARD_TOOLS,
    MockUpstream,
    Result,
    build_error_result,
    current_request,
    hang,
)
from tests.support.waiting import wait_until_async

NUMBERS = {"n": [1, 1.0, 9007199254740993, {"big": 2**70}], "text": "Zürich 東京 🧬", "none": None}
BLOCKS = [
    {"type": "text", "text": "one", "annotations": {"priority": 0.5}},
    {"type": "text", "text": "two", "_meta": {"x": 1}},
    {"type": "image", "data": "aW1hZ2U=", "mimeType": "image/png"},
    {"type": "audio", "data": "YXVkaW8=", "mimeType": "audio/wav"},
    {"type": "resource", "resource": {"uri": "test://a", "mimeType": "text/plain", "text": "a"}},
    {"type": "resource_link", "uri": "test://b", "name": "b"},
]
CACHE_POLICY = Policy(cache=CachePolicy())


def build_static_upstream(result, **options):
    upstream = MockUpstream(**options)

    @upstream.add_tool
    async def respond():
        return result if isinstance(result, Result) else Result(result)

    return upstream


def create_fastmcp_client(frontend, protocol, **options):
    return fastmcp.Client(
        frontend.url, mode="legacy" if protocol == "legacy" else "auto", **options
    )


@pytest.mark.parametrize("upstream_protocol", PROTOCOLS)
async def test_results_progress_and_logs_are_forwarded_between_all_protocol_versions(
    mesh, protocol, upstream_protocol
):
    upstream = MockUpstream(protocol=upstream_protocol)

    @upstream.add_tool
    async def echo_value(value: dict):
        await current_request().report_progress(1, total=2, message="half")
        await current_request().log({"msg": "careful"}, "warning")
        return Result({"content": BLOCKS, "structuredContent": value, "_meta": {"trace": "t"}})

    await mesh.start_upstream(upstream)
    notifications = []

    async def on_progress(*report):
        notifications.append(report)

    async def on_log(message):
        notifications.append((message.level, message.data))

    meta = {"io.modelcontextprotocol/logLevel": "info"} if protocol == "modern" else None
    async with create_fastmcp_client(
        await mesh.start_bridge(), protocol, log_handler=on_log
    ) as client:
        result = await client.call_tool_mcp(
            "echo_value", {"value": NUMBERS}, progress_handler=on_progress, meta=meta
        )
        await wait_until_async(lambda: len(notifications) == 2)

    assert repr(result.structured_content) == repr(NUMBERS)
    assert [b.model_dump(by_alias=True, exclude_none=True) for b in result.content] == BLOCKS
    assert result.meta["trace"] == "t"
    assert sorted(notifications, key=len) == [("warning", {"msg": "careful"}), (1, 2, "half")]


async def test_numbers_preserve_values_and_types_with_and_without_caching(mesh, protocol):
    upstream = await mesh.start_upstream(MockUpstream(*STANDARD_TOOLS), policy=CACHE_POLICY)
    client = await (await mesh.start_bridge()).open_client(protocol)

    for _ in range(2):
        response = await client.call("echo", NUMBERS)
        assert response.headers["Content-Type"] == "application/json"
        assert repr(response.result["structuredContent"]) == repr(NUMBERS)
    assert [repr(call.arguments) for call in upstream.calls] == [repr(NUMBERS)]


@pytest.mark.parametrize("content", [{"content": []}, {}])
async def test_a_result_of_only_structured_data_is_a_success(mesh, protocol, content):
    await mesh.start_upstream(
        build_static_upstream(content | {"structuredContent": {"a": 1}}), policy=CACHE_POLICY
    )

    async with create_fastmcp_client(await mesh.start_bridge(), protocol) as client:
        for _ in range(2):
            assert (await client.call_tool("respond")).structured_content == {"a": 1}


@pytest.mark.parametrize(
    ("value", "schema_type"), [([1, 2], "array"), ({"a": 1}, ["object", "array"])]
)
async def test_non_object_output_is_wrapped_for_handshake_based_clients(
    mesh, protocol, value, schema_type
):
    upstream = build_static_upstream({"content": [], "structuredContent": value})
    upstream.definitions["respond"]["outputSchema"] = {
        "type": schema_type,
        "items": {"$ref": "#/$defs/n"},
        "properties": {"$id": {"type": "string"}, "a": {"$ref": "#/$defs/n"}},
        "$defs": {"n": {"type": "integer"}},
    }
    await mesh.start_upstream(upstream)

    # This client validates the result against the listed `outputSchema`.
    async with create_fastmcp_client(await mesh.start_bridge(), protocol) as client:
        result = await client.call_tool_mcp("respond", {})
    assert result.structured_content == (value if protocol == "modern" else {"result": value})


async def test_tool_error_result_is_forwarded_unchanged(mesh):
    tool_error = build_error_result("No such gene.", structuredContent={"code": 7}, _meta={"a": 1})
    await mesh.start_upstream(build_static_upstream(tool_error))
    client = await (await mesh.start_bridge()).open_client("legacy")

    assert (await client.call("respond")).result == tool_error.value


async def test_mesh_failure_is_an_error_result_with_a_reason(mesh, protocol):
    await mesh.start_upstream(MockUpstream(*STANDARD_TOOLS))
    client = await (await mesh.start_bridge()).open_client(protocol)

    result = (await client.call("drop")).result

    error = result["_meta"]["toolmesh/error"]
    assert result["isError"] is True
    assert error["details"]["reason"] == "outcome_unknown"
    assert result["content"] == [{"type": "text", "text": error["message"]}]
    assert "'up'" in error["message"]


async def test_an_unknown_tool_is_a_protocol_error_with_a_suggestion(mesh, protocol):
    await mesh.start_upstream(MockUpstream(*STANDARD_TOOLS))
    client = await (await mesh.start_bridge()).open_client(protocol)

    error = (await client.call("ecko")).error

    assert error["code"] == -32602
    assert "echo" in error["message"]


async def test_a_python_value_is_one_json_text_block(mesh, tmp_path):
    mesh.load_functions(
        tmp_path, "@remote_tool\ndef get_value(data: dict):\n    return data['value']"
    )
    client = await (await mesh.start_bridge()).open_client("legacy")
    large_value = {"items": list(range(50_000))}

    for value, text, structured_content in [
        (NUMBERS, NUMBERS, NUMBERS),
        (large_value, large_value, large_value),
        ([1, 2], [1, 2], None),
        ("a\nb", {"result": "a\nb"}, {"result": "a\nb"}),
        (1.0, {"result": 1.0}, {"result": 1.0}),
    ]:
        response = await client.call("get_value", {"data": {"value": value}})
        assert len(response.result["content"]) == 1
        assert repr(response.value) == repr(text)
        assert repr(response.result.get("structuredContent")) == repr(structured_content)
    assert "annotations" not in (await client.list_tools())["get_value"]


async def test_large_multiline_result_is_intact_after_a_notification(mesh, protocol):
    text = "é" * 1_000_000
    upstream = MockUpstream()

    @upstream.add_tool
    async def get_large_text():
        await current_request().report_progress(1)
        return text

    await mesh.start_upstream(upstream)
    indented_json = json.dumps({"content": BLOCKS}, indent=2).encode()
    await mesh.start_upstream(build_static_upstream(indented_json), "other")
    client = await (await mesh.start_bridge()).open_client(protocol)

    response = await client.call("get_large_text", _meta={"progressToken": "mine"})

    assert response.messages[0]["params"] == {"progress": 1, "progressToken": "mine"}
    assert response.result["content"][0]["text"] == text
    assert (await client.call("respond")).result["content"] == BLOCKS


async def test_progress_is_received_before_the_call_completes(mesh, blocking_upstream, protocol):
    client = await (await mesh.start_bridge()).open_client(protocol)

    stream = await client.open_stream("tools/call", name="block", _meta={"progressToken": 0})
    assert (await stream.read_message())["params"]["progressToken"] == 0
    blocking_upstream.release()
    assert (await stream.read_message())["result"]["content"][0]["text"] == "1"


async def test_per_tool_timeout_does_not_affect_other_tools(mesh):
    upstream = MockUpstream(*STANDARD_TOOLS)
    upstream.add_tool(hang)
    await mesh.start_upstream(
        upstream, policy=Policy(timeout=0.2), tools={"sleep": Policy(timeout=120)}
    )
    client = await (await mesh.start_bridge()).open_client()

    slow_response, timed_out_response = await asyncio.gather(
        client.call("sleep", {"seconds": 0.6, "steps": 3}, _meta={"progressToken": "p"}),
        client.call("hang"),
    )

    assert [message["params"]["progress"] for message in slow_response.messages[:-1]] == [0, 1, 2]
    assert slow_response.result["content"][0]["text"] == "slept"
    assert (
        timed_out_response.result["_meta"]["toolmesh/error"]["details"]["reason"]
        == "deadline_exceeded"
    )


async def test_log_messages_are_filtered_by_the_client_log_level(mesh, protocol):
    upstream = MockUpstream()

    @upstream.add_tool
    async def emit_logs():
        for level in ("debug", "error"):
            await current_request().log("x", level)
        return "ok"

    await mesh.start_upstream(upstream)
    client = await (await mesh.start_bridge()).open_client(protocol)

    async def fetch_log_levels(**params):
        return [
            m["params"]["level"] for m in (await client.call("emit_logs", **params)).messages[:-1]
        ]

    if protocol == "modern":
        assert await fetch_log_levels() == []
        assert await fetch_log_levels(_meta={"io.modelcontextprotocol/logLevel": "info"}) == [
            "error"
        ]
    else:
        assert await fetch_log_levels() == ["debug", "error"]
        await client.request("logging/setLevel", level="info")
        assert await fetch_log_levels() == ["error"]


@pytest.mark.parametrize("upstream_protocol", PROTOCOLS)
async def test_cancellation_propagates_upstream_and_releases_the_concurrency_permit(
    mesh, protocol, upstream_protocol
):
    upstream = MockUpstream(*STANDARD_TOOLS, protocol=upstream_protocol)
    upstream.add_tool(hang, idempotent=True)
    await mesh.start_upstream(upstream, policy=Policy(max_concurrency=1))

    async with create_fastmcp_client(await mesh.start_bridge(), protocol) as client:
        call = asyncio.create_task(client.call_tool_mcp("hang", {}))
        await wait_until_async(lambda: upstream.running)
        call.cancel()
        await wait_until_async(lambda: upstream.cancelled)
        assert not (await client.call_tool_mcp("echo", {})).is_error
    assert [call.name for call in upstream.calls] == ["hang", "echo"]


async def test_timeout_in_meta_fails_the_call_and_cancels_it_upstream(mesh, protocol):
    upstream = await mesh.start_upstream(MockUpstream(hang))
    client = await (await mesh.start_bridge()).open_client(protocol)

    result = (await client.call("hang", _meta={"toolmesh/timeout": 0.5})).result

    assert result["_meta"]["toolmesh/error"]["details"]["reason"] == "deadline_exceeded"
    await wait_until_async(lambda: len(upstream.cancelled) == len(upstream.calls))


async def test_meta_keys_enable_the_report_the_cache_and_idempotency(mesh, protocol):
    await mesh.start_upstream(MockUpstream(*STANDARD_TOOLS))
    client = await (await mesh.start_bridge()).open_client(protocol)

    async def call_counter(**options):
        meta = {f"toolmesh/{key}": value for key, value in options.items()}
        response = await client.call("count", _meta=meta | {"toolmesh/explain": True})
        return response.value, response.result["_meta"]["toolmesh/report"]["cache"]

    assert [await call_counter(useCache=True) for _ in range(2)] == [(1, "miss"), (1, "hit")]
    assert [await call_counter(idempotencyKey="k") for _ in range(2)] == [
        (2, "off"),
        (2, "replayed"),
    ]


@pytest.mark.parametrize(
    ("meta", "expected_key"),
    [
        ({"toolmesh/idempotencykey": "k"}, "toolmesh/idempotencyKey"),
        ({"toolmesh/idempotencyKey": 5}, "toolmesh/idempotencyKey"),
        ({"toolmesh/timeout": -1}, "toolmesh/timeout"),
    ],
)
async def test_unknown_or_invalid_meta_key_rejects_the_call(mesh, meta, expected_key):
    upstream = await mesh.start_upstream(MockUpstream(*STANDARD_TOOLS))
    client = await (await mesh.start_bridge()).open_client()

    error = (await client.call("count", _meta=meta)).error

    assert error["code"] == -32602
    assert expected_key in error["message"]
    assert not upstream.calls


async def test_stale_result_is_marked_in_content_and_meta(mesh, protocol):
    policy = Policy(cache=CachePolicy(ttl=0.001, stale_if_error=600), retries=0)
    upstream = await mesh.start_upstream(MockUpstream(*STANDARD_TOOLS), policy=policy)
    client = await (await mesh.start_bridge()).open_client(protocol)
    uncached_result = (await client.call("echo", {"a": 1})).result
    await upstream.stop()
    await asyncio.sleep(0.01)

    stale_result = (await client.call("echo", {"a": 1})).result

    assert stale_result["content"][:-1] == uncached_result["content"]
    assert "stale" in stale_result["content"][-1]["text"]
    assert stale_result["structuredContent"] == {"a": 1}
    assert stale_result["_meta"]["toolmesh/report"]["cache"] == "stale"


async def test_only_caller_meta_and_trace_context_are_forwarded_upstream(
    mesh, protocol, monkeypatch
):
    monkeypatch.setenv("UPSTREAM_KEY", "key-U")
    authenticated_upstream = await mesh.start_upstream(
        MockUpstream(*STANDARD_TOOLS), auth_env="UPSTREAM_KEY"
    )
    anonymous_upstream = await mesh.start_upstream(
        MockUpstream(*STANDARD_TOOLS), "plain", prefix="plain_"
    )
    token = mesh.create_key("alice")
    client = await (await mesh.start_bridge()).open_client(protocol, token)
    traceparent = f"00-{'a' * 32}-{'b' * 16}-01"
    request_options = {
        "_meta": {"app/user": "u1", "toolmesh/explain": True},
        "headers": {"traceparent": traceparent, "Cookie": token},
    }

    assert (await client.call("whoami", **request_options)).value["authorization"] == "Bearer key-U"
    assert (await client.call("plain_whoami", **request_options)).value["authorization"] is None

    assert token not in repr(
        [
            (r.params, dict(r.headers))
            for r in authenticated_upstream.requests + anonymous_upstream.requests
        ]
    )
    meta = anonymous_upstream.calls[0].meta
    assert meta["app/user"] == "u1"
    assert meta["traceparent"].startswith(traceparent[:35])
    assert "toolmesh/explain" not in meta


async def test_a_mirrored_argument_must_match_its_header(mesh):
    upstream = MockUpstream(*STANDARD_TOOLS)
    region = {"type": "string", "x-mcp-header": "Region"}
    upstream.definitions["echo"]["inputSchema"]["properties"] = {"region": region}
    await mesh.start_upstream(upstream)
    client = await (await mesh.start_bridge()).open_client()

    mismatch_response = await client.call(
        "echo", {"region": "eu"}, headers={"Mcp-Param-Region": "us"}
    )
    match_response = await client.call("echo", {"region": "eu"}, headers={"Mcp-Param-Region": "eu"})

    assert (mismatch_response.status, mismatch_response.error["code"]) == (400, -32020)
    assert match_response.value == {"region": "eu"}
    assert len(upstream.calls) == 1


async def test_resources_prompts_and_completions_pass_through(mesh, protocol):
    upstream = MockUpstream(*STANDARD_TOOLS)
    upstream.resources.append({"uri": "test://a", "name": "a"})
    upstream.prompts.append({"name": "greet"})
    results = {
        "resources/read": {"contents": [{"uri": "test://a", "text": "A"}]},
        "prompts/get": {"messages": [{"role": "user", "content": BLOCKS[2]}]},
        "completion/complete": {"completion": {"values": ["paris"]}},
    }
    for method, result in results.items():
        upstream.handlers[method] = lambda _, result=result: asyncio.sleep(0, result)
    await mesh.start_upstream(upstream)
    frontend = await mesh.start_bridge()

    async with create_fastmcp_client(frontend, protocol) as client:
        assert [resource.name for resource in await client.list_resources()] == ["a"]
        assert (await client.read_resource("test://a"))[0].text == "A"
        assert [prompt.name for prompt in await client.list_prompts()] == ["greet"]
        assert (await client.get_prompt("greet")).messages[0].content.data == BLOCKS[2]["data"]
    raw_client = await frontend.open_client(protocol)
    reference, argument = {"type": "ref/prompt", "name": "greet"}, {"name": "city", "value": "p"}
    completion_response = await raw_client.request(
        "completion/complete", ref=reference, argument=argument
    )
    assert completion_response.result["completion"]["values"] == ["paris"]
    error_response = await raw_client.request("resources/read", uri="test://missing")
    assert error_response.error["code"] == {"legacy": -32002, "modern": -32602}[protocol]


async def test_mesh_failure_of_a_forwarded_request_has_its_reason_and_retry_after(mesh, protocol):
    class FailingInvoker:
        def __getattr__(self, name):
            return getattr(mesh.service, name)

        async def forward(self, method, params, principal, caller_input=None):
            return failure

    failure = Failure(Reason.UNAVAILABLE, "For the handshake's instructions.")
    client = await (await mesh.start_bridge(FailingInvoker())).open_client(protocol)
    completion = {
        "ref": {"type": "ref/prompt", "name": "p"},
        "argument": {"name": "a", "value": ""},
    }

    for method, params, reason, retry_after in [
        ("resources/read", {"uri": "test://a"}, Reason.RATE_LIMITED, 1.5),
        ("prompts/get", {"name": "p"}, Reason.CIRCUIT_OPEN, 30.0),
        ("completion/complete", completion, Reason.OVERLOADED, None),
        ("resources/read", {"uri": "test://a"}, Reason.DEADLINE_EXCEEDED, None),
    ]:
        failure = Failure(reason, "Cause.", next_steps=("Next step.",), retry_after=retry_after)

        response = await client.request(method, **params)

        error = response.error
        assert (response.status, error["code"], error["message"]) == (
            200,
            -32603,
            "Cause. Next step.",
        )
        assert (error["data"]["reason"], error["data"].get("retry_after")) == (reason, retry_after)


async def test_rate_limited_resource_read_reports_retry_after(mesh, protocol):
    upstream = MockUpstream()
    upstream.resources.append({"uri": "test://a", "name": "a"})
    upstream.handlers["resources/read"] = lambda _: asyncio.sleep(0, {"contents": []})
    await mesh.start_upstream(upstream, policy=Policy(rate_limit=RateLimit(0.01), max_wait=0))
    client = await (await mesh.start_bridge()).open_client(protocol)

    first_response, second_response = [
        await client.request("resources/read", uri="test://a") for _ in range(2)
    ]

    assert first_response.result["contents"] == []
    assert second_response.error["data"]["reason"] == "rate_limited"
    assert 0 < second_response.error["data"]["retry_after"] <= 100
