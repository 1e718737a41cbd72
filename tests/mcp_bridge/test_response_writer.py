import asyncio
import json

from hypothesis import given
from hypothesis import strategies as st
from msgspec import Raw

from mcp_bridge.protocol.jsonrpc import encode_rpc_result
from mcp_bridge.protocol.response_writer import ResponseWriter

CHUNK_BYTES = 256 * 1024
# Sizes near the boundaries of the first and second chunks.
SIZES = (
    st.integers(0, 9)
    | st.integers(CHUNK_BYTES - 99, CHUNK_BYTES + 9)
    | st.just(2 * CHUNK_BYTES - 2)
)
MEMBERS = st.dictionaries(st.text(max_size=3), st.tuples(SIZES, st.booleans()), max_size=3)


def capture_response(message, after_ping=False):
    """Returns the headers and the body events of the response."""
    sent_events = []

    async def send(event):
        sent_events.append(event)

    async def write_response():
        writer = ResponseWriter(send)
        if after_ping:
            await writer.send_ping()
        await writer.end(message)

    asyncio.run(write_response())
    return dict(sent_events[0]["headers"]), sent_events[1:]


def parse_event_data(body):
    assert body.endswith(b"\r\n\r\n")
    [data] = [line for line in body.splitlines() if line.startswith(b"data:")]
    return data[5:]


@given(st.integers() | st.text(max_size=3), MEMBERS, st.booleans())
def test_result_is_sent_complete_in_bounded_chunks(request_id, members, as_event):
    result = {key: "x" * size for key, (size, _) in members.items()}
    fields = {key: Raw(json.dumps(v)) if members[key][1] else v for key, v in result.items()}

    headers, events = capture_response(encode_rpc_result(request_id, fields), as_event)

    body = b"".join(event["body"] for event in events)
    response = json.loads(parse_event_data(body) if as_event else body)
    assert response == {"jsonrpc": "2.0", "id": request_id, "result": result}
    assert as_event or int(headers[b"content-length"]) == len(body)
    assert [event["more_body"] for event in events] == [*[True] * (len(events) - 1), False]
    assert all(type(e["body"]) is bytes and len(e["body"]) < CHUNK_BYTES + 99 for e in events)


def test_multiline_json_is_one_event():
    _, events = capture_response([b'{\r\n"a":', Raw(b'\n"b\\n"}')], after_ping=True)

    assert json.loads(parse_event_data(b"".join(event["body"] for event in events))) == {"a": "b\n"}
