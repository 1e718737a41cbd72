"""Compares the responses of a bridge with the fast path and of one without it."""

import random

import pytest

from mesh_core.encoding import jsonio
from tests.support.bridge_client import RawClient
from tests.support.malformed_requests import (
    EDGE_CASE_VALUES,
    KEY_PATHS,
    META_PREFIX,
    RAW_ARGUMENTS,
    mutate_message,
)
from tests.support.upstream import STANDARD_TOOLS, MockUpstream, Result, current_request

HEADERS = {
    "Accept": ["application/json", "text/event-stream", "*/*", "text/html"],
    "Content-Type": ["text/plain", "application/json; charset=utf-8", "application/jsonx"],
    "MCP-Protocol-Version": [None, "2025-03-26", "2025-11-25", "2026-07-28", "1999-01-01"],
    "Mcp-Method": [None, "tools/list", "TOOLS/CALL"],
    "Mcp-Name": [None, "other", "=?base64?ZWNobw==?="],
}


@pytest.fixture
async def compare_paths(mesh, protocol):
    upstream = MockUpstream(*STANDARD_TOOLS)

    @upstream.add_tool
    async def return_unusual_result():
        await current_request().report_progress(1, total=2.0)
        await current_request().log({"a": None}, "error")
        content = [{"type": "future", "x": None}]
        result = {"content": content, "structuredContent": [1], "_meta": {"k": None}, "more": 1}
        return Result(result)

    await mesh.start_upstream(upstream)
    frontends = [
        await mesh.start_bridge(fast_path=use_fast_path) for use_fast_path in (True, False)
    ]
    clients = [RawClient(frontend.http, frontend.url, protocol) for frontend in frontends]

    async def compare_responses(body, headers):
        fast_response, slow_response = [await client.send(body, headers) for client in clients]
        assert (fast_response.status, repr(fast_response.messages)) == (
            slow_response.status,
            repr(slow_response.messages),
        ), body
        assert fast_response.status < 500
        return fast_response

    compare_responses.build_request = clients[0].build_request
    return compare_responses


async def test_valid_requests_get_identical_responses(compare_paths):
    meta = {"progressToken": "p", f"{META_PREFIX}/logLevel": "info"}
    for params in [
        {"name": "echo", "arguments": {"n": [1.0, 2**70, None], "s": "é\u2028"}},
        {"name": "add", "arguments": {"a": "x"}},
        {"name": "fail"},
        {"name": "missing"},
        {"name": "return_unusual_result"},
    ]:
        await compare_paths(*compare_paths.build_request("tools/call", params))
    response = await compare_paths(
        *compare_paths.build_request("tools/call", {"name": "return_unusual_result", "_meta": meta})
    )
    assert len(response.messages) == 3
    assert (await compare_paths(*compare_paths.build_request("tools/list", {}))).result["tools"]


@pytest.mark.slow
async def test_requests_with_one_mutated_field_get_identical_responses(compare_paths):
    message, headers = compare_paths.build_request(
        "tools/call", {"name": "echo", "arguments": {"a": 1}}
    )
    outcomes = set()
    for path in KEY_PATHS:
        for value in EDGE_CASE_VALUES:
            response = await compare_paths(mutate_message(message, path, value), headers)
            outcomes.add(b'"result"' in response.body)
    assert outcomes == {True, False}


async def test_invalid_headers_and_invalid_json_get_identical_responses(compare_paths):
    message, headers = compare_paths.build_request(
        "tools/call", {"name": "echo", "arguments": {"a": 1}}
    )
    body = jsonio.encode(message)
    for name, values in HEADERS.items():
        for value in values:
            await compare_paths(body, {k: v for k, v in (headers | {name: value}).items() if v})
        await compare_paths(body, [*headers.items(), (name, values[1]), (name, values[-1])])
    for arguments in RAW_ARGUMENTS:
        await compare_paths(body.replace(b'{"a":1}', arguments), headers)
    for invalid_body in (b"", body[:-1], body + b"x", b"[%b]" % body, b"\xef\xbb\xbf" + body):
        await compare_paths(invalid_body, headers)


async def test_fuzzed_requests_get_identical_responses(compare_paths):
    rng = random.Random(1)
    for _ in range(60):
        method = rng.choice(["tools/call", "tools/list"])
        message, headers = compare_paths.build_request(
            method, {"name": "echo", "arguments": {"a": "bc"}}, 5
        )
        body = bytearray(
            jsonio.encode(
                mutate_message(message, rng.choice(KEY_PATHS), rng.choice(EDGE_CASE_VALUES))
            )
        )
        if rng.random() < 0.5:
            body[rng.randrange(len(body))] = rng.choice(b'"{}[]:,\\0 e\x00\xc3')
        await compare_paths(bytes(body), headers)
