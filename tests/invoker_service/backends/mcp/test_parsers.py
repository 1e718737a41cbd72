"""Properties of the parsers, on generated input."""

import json
import re
from itertools import pairwise

import pytest
from hypothesis import given
from hypothesis import strategies as st
from mcp.shared import inbound

from invoker_service.backends.mcp.framing import Event, EventParser, LineSplitter
from invoker_service.backends.mcp.messages import find_response_id, parse_message
from invoker_service.backends.mcp.results import build_outcome
from invoker_service.backends.mcp.routing_headers import build_routing_headers, find_header_mappings
from invoker_service.backends.mcp.subprocess import StderrBuffer
from mesh_core.errors import TooLargeError
from mesh_core.model.outcome import Failure, Success

OFFSETS = st.lists(st.integers(0, 200), max_size=12)
RESULT_KEYS = ["content", "isError", "resultType", "structuredContent", "_meta", "text", "id"]
ERROR_KEYS = ["type", "message", "details", "reason", "retry_after", "retriable", "next_steps"]
KEYS = st.sampled_from(RESULT_KEYS + ERROR_KEYS)
VALUES = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats(-1e9, 1e9) | st.text(max_size=8),
    lambda children: st.lists(children, max_size=3) | st.dictionaries(KEYS, children, max_size=4),
    max_leaves=10,
)
OBJECTS = st.dictionaries(KEYS, VALUES, max_size=4)
TOKENS = [b"data", b"event", b"id", b"retry", b":", b" ", b"\r", b"\n", b"\n\n", b"7", b"\xff"]
STREAMS = st.lists(st.sampled_from(TOKENS), max_size=40).map(b"".join)


def feed_chunks(parser, data, offsets):
    boundaries = [0, *sorted(offsets), len(data) + 200]
    return [item for a, b in pairwise(boundaries) for item in parser.feed(data[a:b])]


def encode_response(result):
    return json.dumps({"jsonrpc": "2.0", "id": 1, "result": result}, ensure_ascii=False).encode()


@given(STREAMS, OFFSETS)
def test_lines_do_not_depend_on_chunk_boundaries(data, offsets):
    assert feed_chunks(LineSplitter(), data, offsets) == re.split(b"\r\n|\r|\n", data)[:-1]


@given(STREAMS, OFFSETS)
def test_events_do_not_depend_on_chunk_boundaries(data, offsets):
    assert feed_chunks(EventParser(), data, offsets) == EventParser().feed(data)


@given(
    st.lists(st.lists(st.text("aé: {", min_size=1), min_size=1, max_size=3), max_size=4),
    st.sampled_from(["\n", "\r", "\r\n"]),
    st.sampled_from(["", "\ufeff"]),
    OFFSETS,
)
def test_events_round_trip(events, newline, bom, offsets):
    blocks = ([*(f"data: {line}" for line in lines), ": comment", "", ""] for lines in events)
    stream = bom + "".join(newline.join(block) for block in blocks)

    assert feed_chunks(EventParser(), stream.encode(), offsets) == [
        Event(b"message", "\n".join(lines).encode()) for lines in events
    ]


@given(OBJECTS | VALUES)
def test_any_result_is_forwarded_unchanged_or_rejected(result):
    outcome = build_outcome("up", parse_message(encode_response(result)))

    if isinstance(outcome, Success):
        assert not result.get("isError")
    if outcome.result:
        assert json.loads(outcome.result.json) == result


@given(OBJECTS, OBJECTS, VALUES)
def test_any_typed_error_is_a_serializable_failure(typed_error, details, content):
    meta = {"toolmesh/error": {"details": details} | typed_error}
    failure = build_outcome(
        "up", parse_message(encode_response({"isError": True, "content": content, "_meta": meta}))
    )

    assert isinstance(failure, Failure)
    assert json.dumps(failure.to_dict())


@given(OBJECTS, st.integers(0, 80), st.binary(max_size=3), st.integers(0, 3))
def test_corrupt_message_is_rejected_or_yields_valid_json(
    result, index, inserted_bytes, deleted_count
):
    data = encode_response(result)
    data = data[:index] + inserted_bytes + data[index + deleted_count :]

    try:
        message = parse_message(data)
    except ValueError, TooLargeError:
        return
    if message.result:
        expected = json.loads(data.decode(errors="replace"), strict=False)["result"]
        assert json.loads(bytes(message.result).decode()) == expected


@given(st.lists(st.sampled_from(["\ud83d", "\ude00", "\\", "ud83d", "é"]), max_size=8).map("".join))
def test_only_unpaired_surrogates_are_replaced(text):
    message = parse_message(json.dumps({"id": 1, "result": text}).encode())

    expected = text.encode("utf-16", "surrogatepass").decode("utf-16", "replace")
    assert json.loads(bytes(message.result)) == expected


@given(st.integers(0, 60))
def test_last_id_is_updated_only_by_a_complete_event(offset):
    first_event, second_event = b"id: 1\ndata:\n\n", b"id: 2\ndata: {}\n\n"
    parser = EventParser()

    parser.feed((first_event + second_event)[:offset])

    expected = (
        "2"
        if offset >= len(first_event + second_event)
        else "1"
        if offset >= len(first_event)
        else ""
    )
    assert parser.last_id == expected


@given(OBJECTS, st.integers(1, 10**12), st.permutations(["jsonrpc", "id", "result"]))
def test_response_id_is_found_without_parsing(result, request_id, order):
    fields = {"jsonrpc": "2.0", "id": request_id, "result": result}

    assert find_response_id(json.dumps({k: fields[k] for k in order}).encode()) == request_id


@pytest.mark.parametrize(
    ("data", "expected"),
    [
        (b'{"id":3,"result":{"id":4}', 3),
        (b'{"result":{"id":4, corrupt},"jsonrpc":"2.0","id":3}', 3),
        (b'{"id":3,"trace":"a","error":"not an object"}', 3),
        (b'{"level":"error","id":3}', None),
        (b'{"method":"ping","params":7,"id":3}', None),
        (b'{"params":{"result":1},"id":3}', None),
        (b'{"id":3,', None),
    ],
)
def test_only_a_response_has_a_response_id(data, expected):
    assert find_response_id(data) == expected


@given(VALUES | st.text("aé =?\t"), VALUES)
def test_routing_headers_match_those_of_the_mcp_library(value, nested_value):
    inner_schema = {"properties": {"b": {"x-mcp-header": "B"}}}
    schema = {"properties": {"a": {"x-mcp-header": "A"}, "inner": inner_schema}}
    arguments = {"a": value, "inner": {"b": nested_value}}
    params = {"name": str(value), "arguments": arguments}

    assert build_routing_headers("tools/call", params, tuple(find_header_mappings(schema))) == {
        "Mcp-Method": "tools/call",
        "Mcp-Name": inbound.encode_header_value(str(value)),
        **inbound.mcp_param_headers(inbound.x_mcp_header_map(schema), arguments),
    }


@given(st.integers(1950, 2050), OFFSETS)
def test_secret_at_the_stderr_truncation_point_is_redacted(suffix_length, offsets):
    buffer, output = (
        StderrBuffer(["SECRET-VALUE"]),
        b"a" * 50 + b"SECRET-VALUE" + b"a" * suffix_length,
    )
    boundaries = [0, *sorted(offsets), len(output)]
    for start, end in pairwise(boundaries):
        buffer.add(output[start:end])

    assert set(str(buffer)) <= {"a", "*"}
