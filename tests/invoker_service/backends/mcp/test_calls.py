"""The data that a call forwards to the upstream, and the data that it returns."""

import asyncio
import json

import pytest

from mesh_core.model.call import Notice
from mesh_core.model.outcome import Fault, Reason
from mesh_core.model.policy import Policy
from tests.support.invoker_client import decode_result
from tests.support.upstream import Result, RpcError, build_error_result, current_request, hang
from tests.support.waiting import wait_until_async

STREAMABLE_VARIANTS = ["stateless-json", "stateless-events", "handshake-json", "handshake-events"]
TRACE = {"traceparent": "00-0af7651916cd43dd8448eb211c80319c-b7ad6b7169203331-01"}


def add_result_tool(upstream, result):
    async def return_result():
        return result

    upstream.add_tool(return_result)


async def test_result_is_forwarded_byte_for_byte(invoker, upstream):
    raw_result = (
        '{"content":[{"type":"text","text":"é\u2028"},{"type":"text","text":"\\u00e9"},'
        '{"type":"image","data":"iVBO","mimeType":"image/png"},'
        '{"type":"audio","data":"UklG","mimeType":"audio/wav"},'
        '{"type":"resource","resource":{"uri":"a://b","blob":"AA=="}},'
        '{"type":"resource_link","uri":"a://c","name":"c"}], "_meta":{"x":null},'
        '"structuredContent":{"n":[1.0,9007199254740993,1180591620717411303424,1e2]}}'
    ).encode()
    add_result_tool(upstream, Result(raw_result))
    await invoker.add_upstream(upstream.url)

    assert (await invoker.call("return_result")).result.json == raw_result


async def test_arguments_are_forwarded_unchanged(invoker, upstream):
    await invoker.add_upstream(upstream.url)
    arguments = {"n": [1, 1.0, 2**70], "text": "naïve\n☃", "nothing": None}

    await invoker.call("echo", arguments)

    assert json.dumps(upstream.calls[0].arguments) == json.dumps(arguments)


async def test_result_with_only_structured_content_succeeds_and_is_cached(
    invoker, stateless_server
):
    result = {"content": [], "structuredContent": {"answer": 42}}
    add_result_tool(stateless_server, Result(result))
    await invoker.add_upstream(stateless_server.url)

    for _ in range(2):
        assert decode_result(await invoker.call("return_result", use_cache=True)) == result
    assert len(stateless_server.calls) == 1


async def test_line_breaks_are_removed_from_indented_result(invoker, stateless_server):
    add_result_tool(
        stateless_server, Result(b'{\r\n "content": [],\n "structuredContent": {"a": "x\\ny"}\n}')
    )
    await invoker.add_upstream(stateless_server.url)

    outcome = await invoker.call("return_result")

    assert len(outcome.result.json.splitlines()) == 1
    assert decode_result(outcome)["structuredContent"] == {"a": "x\ny"}


@pytest.mark.parametrize("upstream", STREAMABLE_VARIANTS, indirect=True)
async def test_call_is_one_request_on_a_reused_connection(invoker, upstream):
    await invoker.add_upstream(upstream.url)
    await invoker.call("count")
    request_count, connection_count = len(upstream.requests), len(upstream.connections)

    assert [await invoker.call_for_value("count") for _ in range(99)] == list(range(2, 101))

    assert len(upstream.requests) == request_count + 99
    assert len(upstream.connections) == connection_count
    assert upstream.handshakes == 1


async def test_error_result_is_a_failure_that_preserves_the_result(invoker, upstream):
    await invoker.add_upstream(upstream.url, policy=Policy(repeatable=True))

    failure = await invoker.call("fail")

    assert (failure.reason, failure.fault) == (Reason.TOOL_ERROR, Fault.ANSWERED)
    assert failure.message == "Upstream 'up' reported an error: It failed."
    assert json.loads(failure.result.json) == build_error_result("It failed.").value
    assert len(upstream.calls) == 1


@pytest.mark.parametrize(("repeatable", "run_count"), [(True, 2), (False, 1)])
async def test_typed_error_preserves_its_type_and_is_retriable(
    invoker, stateless_server, repeatable, run_count
):
    typed_error = {"type": "ToolRateLimitError", "retriable": True, "next_steps": ["Wait."]}
    add_result_tool(
        stateless_server,
        build_error_result("Too many. Wait.", _meta={"toolmesh/error": typed_error}),
    )
    await invoker.add_upstream(
        stateless_server.url, policy=Policy(repeatable=repeatable, retries=1)
    )

    details = (await invoker.call("return_result")).to_dict()["error_details"]

    assert typed_error.items() <= details.items()
    assert details["message"] == "Upstream 'up' reported an error: Too many. Wait."
    assert len(stateless_server.calls) == run_count


async def test_protocol_error_preserves_its_code_and_is_not_retried(invoker, upstream):
    @upstream.add_tool(idempotent=True)
    async def reject_params():
        raise RpcError(-32602, "No such gene")

    await invoker.add_upstream(upstream.url)

    failure = await invoker.call("reject_params")

    assert "No such gene" in failure.message
    assert (failure.details["code"], failure.error_type) == (-32602, "ToolValidationError")
    assert len(upstream.calls) == 1


async def test_progress_and_enabled_log_messages_are_delivered_before_the_result(invoker, upstream):
    notifications = []

    @upstream.add_tool
    async def send_notifications():
        await current_request().log("detail", "debug")
        await current_request().log("careful", "warning")
        await current_request().report_progress(1, total=2, message="half")
        await wait_until_async(lambda: len(notifications) == 2)
        return "done"

    await invoker.add_upstream(upstream.url)

    assert (
        await invoker.call_for_value(
            "send_notifications", listener=notifications.append, log_level="info"
        )
        == "done"
    )
    assert notifications == [
        Notice("message", {"level": "warning", "data": "careful"}),
        Notice("progress", {"progress": 1, "total": 2, "message": "half"}),
    ]


@pytest.mark.parametrize("upstream", ["http-sse"], indirect=True)
async def test_unattributable_log_message_is_dropped(invoker, upstream):
    @upstream.add_tool
    async def send_log():
        await current_request().log("for me alone")

    await invoker.add_upstream(upstream.url)
    notifications = []
    other_call = invoker.call(
        "sleep", {"seconds": 60}, listener=notifications.append, log_level="debug"
    )
    other_call = asyncio.create_task(other_call)
    await wait_until_async(lambda: upstream.running)

    await invoker.call_for_value("send_log")

    other_call.cancel()
    assert notifications == []


async def test_tool_timeout_overrides_upstream_timeout(invoker, stateless_server):
    stateless_server.add_tool(hang)
    await invoker.add_upstream(
        stateless_server.url, policy=Policy(timeout=0.1), tools={"sleep": Policy(timeout=60)}
    )

    slow_result, hung_outcome = await asyncio.gather(
        invoker.call_for_value("sleep", {"seconds": 0.4, "steps": 4}), invoker.call("hang")
    )

    assert (slow_result, hung_outcome.reason) == ("slept", Reason.DEADLINE_EXCEEDED)


async def test_meta_and_trace_are_forwarded_except_per_hop_keys(invoker, upstream):
    await invoker.add_upstream(upstream.url)
    meta = {"mine": 1, "progressToken": "t", "io.modelcontextprotocol/protocolVersion": "1999"}

    await invoker.call("count", meta=meta, trace=TRACE)

    (request,) = upstream.calls
    assert {"mine": 1, "progressToken": request.id, **TRACE}.items() <= request.meta.items()
    assert "1999" not in request.meta.values()


async def test_stateless_call_has_routing_headers_for_name_and_marked_arguments(
    invoker, stateless_server
):
    def build_header_schema(header):
        return {"x-mcp-header": header}

    properties = {
        key: build_header_schema(key.title()) for key in ("region", "dry", "size", "note", "absent")
    }
    properties["inner"] = {"properties": {"zone": build_header_schema("Zone")}}
    properties["bad"] = build_header_schema("not a token")

    @stateless_server.add_tool(
        name="wörk", inputSchema={"type": "object", "properties": properties}
    )
    async def run_work(**_): ...

    await invoker.add_upstream(stateless_server.url)
    arguments = {"region": "eu", "dry": True, "size": 7, "note": "a\r\nb", "bad": "x"}
    await invoker.call("wörk", arguments | {"inner": {"zone": " z"}})

    assert {k: v for k, v in stateless_server.calls[0].headers.items() if k.startswith("Mcp-")} == {
        "Mcp-Method": "tools/call",
        "Mcp-Name": "=?base64?d8O2cms=?=",
        "Mcp-Param-Region": "eu",
        "Mcp-Param-Dry": "true",
        "Mcp-Param-Size": "7",
        "Mcp-Param-Note": "=?base64?YQ0KYg==?=",
        "Mcp-Param-Zone": "=?base64?IHo=?=",
    }


@pytest.mark.parametrize("trigger", ["cancel", "deadline"])
async def test_upstream_is_notified_of_cancellation_and_timeout(invoker, upstream, trigger):
    await invoker.add_upstream(upstream.url, policy=Policy(repeatable=True, max_concurrency=1))
    timeout = 0.3 if trigger == "deadline" else None
    call = asyncio.create_task(invoker.call("sleep", {"seconds": 60}, timeout=timeout))
    await wait_until_async(lambda: upstream.calls)

    if trigger == "cancel":
        call.cancel()

    await wait_until_async(lambda: upstream.cancelled)
    assert await invoker.call_for_value("count") == 1
    assert [request.name for request in upstream.calls] == ["sleep", "count"]


@pytest.mark.parametrize("upstream", ["handshake-events", "http-sse"], indirect=True)
async def test_sampling_and_elicitation_are_rejected_and_ping_succeeds(invoker, upstream):
    @upstream.add_tool
    async def send_request(method: str):
        return await current_request().request_client(method)

    await invoker.add_upstream(upstream.url)

    for method in ("sampling/createMessage", "elicitation/create", "roots/list"):
        assert (await invoker.call_for_value("send_request", {"method": method}))["error"][
            "code"
        ] == -32601
    assert (await invoker.call_for_value("send_request", {"method": "ping"}))["result"] == {}


async def test_empty_input_required_result_is_a_descriptive_failure(invoker, stateless_server):
    add_result_tool(stateless_server, Result({"resultType": "input_required", "inputRequests": {}}))
    await invoker.add_upstream(stateless_server.url)

    failure = await invoker.call("return_result")

    assert failure.fault is Fault.ANSWERED
    assert "neither `inputRequests` nor `requestState`" in failure.message
