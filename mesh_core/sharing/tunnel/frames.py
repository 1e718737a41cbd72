"""The tunnel's wire format.

A binary WebSocket message contains whole frames. Each is a type (1 byte), a stream id (8 bytes),
a length (4 bytes) and that many bytes of payload. Numbers are big-endian.
"""

import struct
from collections.abc import Iterator
from enum import IntEnum
from typing import NamedTuple

from mesh_core.sharing.tunnel import MAX_TUNNEL_MESSAGE_BYTES

MAX_PAYLOAD_BYTES = 64 * 1024

_FRAME_HEADER = struct.Struct("!BQI")


class ProtocolError(Exception):
    """The peer violated the tunnel protocol, and the tunnel must be closed."""


class FrameType(IntEnum):
    HEAD = 1  # opens a stream, or starts its response
    DATA = 2  # a chunk of a body
    END = 3  # the body is complete
    CREDIT = 4  # grants this many more bytes of flow-control window
    RESET = 5  # aborts a stream
    REJECT = 6  # aborts a stream whose request never reached the tool
    DRAIN = 7  # the sender is shutting down; the stream id is 0


class Frame(NamedTuple):
    type: FrameType
    stream: int
    payload: bytes = b""


_VALID_PAYLOAD_SIZES = {
    FrameType.HEAD: range(1, MAX_PAYLOAD_BYTES + 1),
    FrameType.DATA: range(1, MAX_PAYLOAD_BYTES + 1),
    FrameType.CREDIT: range(4, 5),
}


def encode_frame(frame: Frame) -> bytes:
    return _FRAME_HEADER.pack(frame.type, frame.stream, len(frame.payload)) + frame.payload


def decode_frames(message: bytes) -> Iterator[Frame]:
    """Raises `ProtocolError` at the first frame that is malformed."""
    if not 0 < len(message) <= MAX_TUNNEL_MESSAGE_BYTES:
        raise ProtocolError(f"a message of {len(message)} bytes")
    offset = 0
    while offset < len(message):
        try:
            code, stream, size = _FRAME_HEADER.unpack_from(message, offset)
            frame_type = FrameType(code)
        except struct.error, ValueError:
            raise ProtocolError(f"a truncated or unknown frame header at byte {offset}") from None
        start = offset + _FRAME_HEADER.size
        offset = start + size
        if offset > len(message) or size not in _VALID_PAYLOAD_SIZES.get(frame_type, (0,)):
            raise ProtocolError(f"a {frame_type.name} frame with invalid length {size}")
        yield Frame(frame_type, stream, message[start:offset])
