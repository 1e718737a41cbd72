"""Tests the codec and flow control, with two connected multiplexers or with random input."""

import asyncio
import contextlib

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from mesh_core.encoding.jsonio import encode
from mesh_core.sharing.tunnel import MAX_TUNNEL_MESSAGE_BYTES
from mesh_core.sharing.tunnel.frames import (
    MAX_PAYLOAD_BYTES,
    Frame,
    FrameType,
    ProtocolError,
    decode_frames,
    encode_frame,
)
from mesh_core.sharing.tunnel.headers import RequestHead, ResponseHead, decode_head
from mesh_core.sharing.tunnel.multiplexer import (
    MAX_STREAMS,
    WINDOW_BYTES,
    StreamClosedError,
    TunnelMultiplexer,
)

PAYLOADS = {
    FrameType.HEAD: st.binary(min_size=1),
    FrameType.DATA: st.binary(min_size=1),
    FrameType.CREDIT: st.binary(min_size=4, max_size=4),
}


def build_frame_strategy(stream_ids):
    return st.sampled_from(FrameType).flatmap(
        lambda frame_type: st.builds(
            Frame, st.just(frame_type), stream_ids, PAYLOADS.get(frame_type, st.just(b""))
        )
    )


def encode_message(frames):
    return b"".join(map(encode_frame, frames))


@given(st.lists(build_frame_strategy(st.integers(0, 2**64 - 1)), min_size=1))
def test_frames_round_trip(frames):
    assert list(decode_frames(encode_message(frames))) == frames


@settings(max_examples=300)
@given(
    st.lists(build_frame_strategy(st.integers(0, 3))),
    st.integers(0, 99),
    st.binary(max_size=20),
    st.integers(0, 9),
)
def test_corrupted_message_is_rejected_or_round_trips(frames, offset, random_bytes, removed_count):
    message = encode_message(frames)
    corrupted_message = message[:offset] + random_bytes + message[offset + removed_count :]
    with contextlib.suppress(ProtocolError):
        assert encode_message(decode_frames(corrupted_message)) == corrupted_message


@settings(max_examples=300)
@given(st.lists(build_frame_strategy(st.integers(0, 3)), max_size=12), st.booleans())
def test_frames_in_any_order_never_block_or_falsely_complete_a_reader(frames, is_agent):
    streams = []
    multiplexer = TunnelMultiplexer(streams.append if is_agent else None)
    streams += [] if is_agent else [multiplexer.open(b"1"), multiplexer.open(b"2")]
    with contextlib.suppress(ProtocolError):
        for frame in frames:
            multiplexer.receive(encode_frame(frame))
    multiplexer.close()

    async def is_complete(stream):
        with contextlib.suppress(StreamClosedError):
            await stream.read_head()
            while await stream.read():
                pass
            return True
        return False

    end_frame_count = sum(frame.type is FrameType.END for frame in frames)
    assert (
        sum(asyncio.run(asyncio.wait_for(is_complete(s), 30)) for s in streams) <= end_frame_count
    )


@given(st.dictionaries(st.text() | st.text().map("mcp-{}".format), st.text()), st.binary())
def test_decode_head_returns_only_allowlisted_headers(headers, random_bytes):
    headers |= {"Authorization": "x", "Host": "x", "content-length": "1", "Mcp-Name": "add"}
    head = decode_head(encode({"status": 200, "headers": headers}), ResponseHead)

    assert head.headers["mcp-name"] == "add"
    assert not head.headers.keys() & {"authorization", "host", "content-length"}
    for name, value in head.headers.items():
        assert (name + value).isascii() and not set(name + value) & set("\r\n\0")
    with pytest.raises(ProtocolError):
        decode_head(random_bytes, RequestHead)


def test_data_exceeding_the_window_is_rejected():
    multiplexer = TunnelMultiplexer()
    multiplexer.open(b"request")
    multiplexer.receive(encode_frame(Frame(FrameType.HEAD, 1, b"response")))
    for _ in range(WINDOW_BYTES // MAX_PAYLOAD_BYTES):
        multiplexer.receive(encode_frame(Frame(FrameType.DATA, 1, bytes(MAX_PAYLOAD_BYTES))))

    with pytest.raises(ProtocolError, match="window"):
        multiplexer.receive(encode_frame(Frame(FrameType.DATA, 1, b"x")))


def test_streams_over_the_limit_are_rejected():
    multiplexer = TunnelMultiplexer(lambda _stream: None)
    multiplexer.receive(
        encode_message(Frame(FrameType.HEAD, n + 1, b"x") for n in range(MAX_STREAMS))
    )

    with pytest.raises(ProtocolError, match="streams"):
        multiplexer.receive(encode_frame(Frame(FrameType.HEAD, MAX_STREAMS + 1, b"x")))


async def test_backpressure_is_per_stream():
    accepted_streams = asyncio.Queue()
    client, server = TunnelMultiplexer(), TunnelMultiplexer(accepted_streams.put_nowait)

    async def forward_messages(source, sink):
        while True:
            message = await source.get_next_message()
            assert len(message) <= MAX_TUNNEL_MESSAGE_BYTES
            sink.receive(message)

    async def send_body(body):
        stream = client.open(b"head")
        await stream.write(body)
        stream.end()

    async def read_chunks(stream):
        chunks = []
        while chunk := await stream.read():
            chunks.append(chunk)
        return chunks

    forwarders = asyncio.gather(forward_messages(client, server), forward_messages(server, client))
    body = bytes(range(256)) * (WINDOW_BYTES // 50)
    first_sender, second_sender = (
        asyncio.create_task(send_body(body)),
        asyncio.create_task(send_body(body)),
    )
    unread_stream = await accepted_streams.get()

    assert b"".join(await read_chunks(await accepted_streams.get())) == body
    assert second_sender.done() and not first_sender.done()
    chunks = await read_chunks(unread_stream)
    assert len(chunks[0]) == WINDOW_BYTES and b"".join(chunks) == body
    forwarders.cancel()
    await asyncio.gather(forwarders, return_exceptions=True)
