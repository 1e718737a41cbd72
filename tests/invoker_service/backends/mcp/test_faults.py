"""The outcome of a call when the upstream fails or violates the protocol."""

import asyncio
import itertools
import tracemalloc
import zlib

import pytest

from mesh_core.limits import MAX_MESSAGE_BYTES
from mesh_core.model.outcome import Failure, Fault, Reason
from mesh_core.model.policy import BreakerPolicy, Policy
from mesh_core.model.result_values import to_plain_value
from tests.support.invoker_client import NO_RETRIES
from tests.support.processes import find_free_port
from tests.support.upstream import Drop, Result, Status, build_upstream_command, current_request

JSON = {"Content-Type": "application/json"}
EVENTS = {"Content-Type": "text/event-stream"}
MEBIBYTE = b"x" * 2**20


def add_failing_tool(upstream, error, **definition):
    @upstream.add_tool(**definition)
    async def raise_error():
        raise error


@pytest.mark.parametrize(
    ("error", "fault", "cause"),
    [
        (Status(503), Fault.ENDPOINT_FAILED, "HTTP 503"),
        (Status(500), Fault.TOOL_FAILED, "HTTP 500"),
        (Status(429), Fault.THROTTLED, "HTTP 429"),
        (Status(401), Fault.ANSWERED, "HTTP 401"),
        (Status(307, {"Location": "/elsewhere"}), Fault.ANSWERED, "HTTP 307"),
        (Drop(), Fault.ENDPOINT_FAILED, "was lost"),
        (Drop(is_mid_response=True), Fault.ENDPOINT_FAILED, "was lost"),
        (Status(200, EVENTS, b": nothing more\n\n"), Fault.ENDPOINT_FAILED, "was lost"),
        (Status(200, JSON, b"<html>"), Fault.ANSWERED, "not valid MCP"),
        (Status(202), Fault.ANSWERED, "not valid MCP"),
        (Status(200, JSON, b'{"id":999,"result":{}}'), Fault.ANSWERED, "does not match"),
    ],
)
@pytest.mark.parametrize("upstream", ["stateless-json", "handshake-events"], indirect=True)
async def test_failure_reports_its_fault_and_cause(invoker, upstream, error, fault, cause):
    add_failing_tool(upstream, error)
    await invoker.add_upstream(upstream.url, policy=NO_RETRIES)

    failure = await invoker.call("raise_error")

    assert cause in failure.message
    assert failure.fault is fault
    assert len(upstream.calls) == 1


@pytest.mark.parametrize(("idempotent", "run_count"), [(False, 1), (True, 3)])
async def test_only_an_idempotent_call_is_retried_after_a_disconnect(
    invoker, upstream, idempotent, run_count
):
    add_failing_tool(upstream, Drop(), idempotent=idempotent)
    await invoker.add_upstream(upstream.url, policy=Policy(retries=2))

    failure = await invoker.call("raise_error")

    assert failure.reason is (Reason.UNAVAILABLE if idempotent else Reason.OUTCOME_UNKNOWN)
    assert len(upstream.calls) == run_count


async def test_response_is_returned_while_its_stream_stays_open(invoker, stateless_server):
    @stateless_server.add_tool
    async def respond_and_hang():
        request = current_request()
        await request.send({"jsonrpc": "2.0", "id": request.id, "result": {"content": []}})
        await asyncio.sleep(60)

    await invoker.add_upstream(stateless_server.url)

    for _ in range(20):
        assert not isinstance(await invoker.call("respond_and_hang", timeout=30), Failure)


def generate_gzip_bomb():
    compressor = zlib.compressobj(1, wbits=31)
    for _ in range(200):
        yield compressor.compress(MEBIBYTE) + compressor.flush(zlib.Z_SYNC_FLUSH)


@pytest.mark.parametrize(
    ("headers", "body"),
    [
        (JSON, lambda: itertools.repeat(MEBIBYTE, 200)),
        (JSON | {"Content-Length": str(MAX_MESSAGE_BYTES + 1)}, lambda: [b"{"]),
        (JSON | {"Content-Encoding": "gzip"}, generate_gzip_bomb),
        (EVENTS, lambda: itertools.repeat(MEBIBYTE, 200)),
        (EVENTS, lambda: itertools.repeat(b"data:\n" * 10_000, 200)),
        (JSON, lambda: b'{"id":1,"result":' + b"[" * 100_000),
    ],
    ids=["long", "declared", "compressed", "long line", "many lines", "deep"],
)
async def test_oversized_response_is_rejected_and_does_not_trip_the_breaker(
    invoker, stateless_server, headers, body
):
    add_failing_tool(stateless_server, Status(200, headers, body()), idempotent=True)
    await invoker.add_upstream(
        stateless_server.url, policy=Policy(breaker=BreakerPolicy(failures=1, cooldown=9))
    )

    failure = await invoker.call("raise_error")

    assert (failure.reason, failure.fault) == (Reason.TOO_LARGE, Fault.ANSWERED)
    assert len(stateless_server.calls) == 1
    assert await invoker.call_for_value("count") == 1


@pytest.mark.parametrize(
    ("result", "reason"),
    [
        (b'{"a":' * 200 + b"1" + b"}" * 200, Reason.TOO_LARGE),
        (b"[]", Reason.TOOL_ERROR),
        (b"null", Reason.TOOL_ERROR),
    ],
    ids=["deep", "list", "null"],
)
@pytest.mark.parametrize("upstream", ["stateless-json", "http-sse"], indirect=True)
async def test_invalid_result_fails_only_its_own_call(invoker, upstream, result, reason):
    @upstream.add_tool
    async def return_result():
        return Result(result)

    await invoker.add_upstream(upstream.url)

    assert (await invoker.call("return_result", timeout=30)).reason is reason
    assert await invoker.call_for_value("count") == 1


@pytest.mark.parametrize(
    ("raw_value", "expected", "warning"),
    [
        (rb'"a\ud83d \ud83d\ude00 \\ud83d"', "a\ufffd \U0001f600 \\ud83d", "U+FFFD"),
        (b'"caf\xe9"', "caf\ufffd", "U+FFFD"),
        (b"[NaN, -Infinity, 1.10, 18446744073709551617]", [None, None, 1.1, 2**64 + 1], "null"),
        (b'"a\tb"', "a\tb", None),
    ],
    ids=["lone surrogate", "not UTF-8", "NaN", "control character"],
)
@pytest.mark.parametrize(
    "upstream", ["stateless-json", "handshake-events", "http-sse"], indirect=True
)
async def test_result_with_repairable_json_is_returned(
    invoker, upstream, raw_value, expected, warning
):
    @upstream.add_tool
    async def return_result():
        return Result(b'{"content":[],"structuredContent":{"value":%b}}' % raw_value)

    await invoker.add_upstream(upstream.url)
    outcome = await invoker.call("return_result")

    assert to_plain_value(outcome.result) == {"value": expected}
    assert [warning in message for message in outcome.warnings] == ([True] if warning else [])


@pytest.mark.parametrize("upstream", ["handshake-events", "http-sse"], indirect=True)
async def test_unparsable_response_fails_its_call_before_the_timeout(invoker, upstream):
    @upstream.add_tool
    async def return_result():
        return Result(b'{"content":[')

    await invoker.add_upstream(upstream.url)

    assert "corrupt JSON" in (await invoker.call("return_result", timeout=30)).message


async def test_a_malformed_event_before_the_response_is_skipped(invoker, stateless_server):
    @stateless_server.add_tool
    async def send_malformed_events():
        await current_request().send(b"keep-alive")
        await current_request().send(b'{"method":"notifications/message","params":7}')
        return "done"

    await invoker.add_upstream(stateless_server.url)

    assert await invoker.call_for_value("send_malformed_events") == "done"


@pytest.mark.parametrize(("size", "reason"), [(9000, None), (60_000, None), (70_000, "too_large")])
async def test_long_response_header_is_accepted_up_to_the_limit(
    invoker, stateless_server, size, reason
):
    await invoker.add_upstream(
        stateless_server.url, policy=Policy(breaker=BreakerPolicy(failures=1, cooldown=60))
    )
    stateless_server.response_headers = {"Content-Security-Policy": "x" * size}
    stateless_server.response_headers |= {f"X-Trace-{n}": "1" for n in range(200)}

    outcome = await invoker.call("count")

    assert getattr(outcome, "reason", None) == reason
    stateless_server.response_headers = {}
    assert await invoker.call_for_value("count") == 2


@pytest.mark.parametrize("transport", ["json", "events", "stdio"])
async def test_peak_memory_is_proportional_to_result_size(invoker, processes, transport):
    size, port = 10_000_000, find_free_port()
    if transport == "stdio":
        await invoker.add_upstream(build_upstream_command())
    else:
        flags = ["--sse"] if transport == "events" else []
        processes.start(*build_upstream_command("--port", port, *flags)).wait_for_port(port)
        await invoker.add_upstream(f"http://127.0.0.1:{port}/mcp")

    tracemalloc.start()
    outcome = await invoker.call("blob", {"size": size})
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()

    assert outcome.result.json.count(b"x") == size + 2
    assert peak < 3.5 * size
