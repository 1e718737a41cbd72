"""Streams and their flow control. The multiplexer does no I/O: its owner transfers messages.

Each direction of a stream may have `WINDOW_BYTES` unread. So a slow reader blocks only its own
sender, and the data that a peer can make this process buffer is bounded.
"""

import asyncio
from collections import deque
from collections.abc import Callable

from mesh_core.sharing.tunnel import MAX_TUNNEL_MESSAGE_BYTES, frames
from mesh_core.sharing.tunnel.frames import MAX_PAYLOAD_BYTES, Frame, FrameType, ProtocolError

WINDOW_BYTES = 512 * 1024
MAX_STREAMS = 512


class StreamClosedError(Exception):
    """One side reset the stream, or the tunnel closed."""


class Stream:
    """One request and its response. One task uses it, and closes it when done."""

    def __init__(self, multiplexer: TunnelMultiplexer, stream_id: int) -> None:
        self._multiplexer = multiplexer
        self._stream_id = stream_id
        self.head = b""
        self._buffer = bytearray()
        self._send_window = WINDOW_BYTES
        self._receive_window = WINDOW_BYTES
        self.received_all = False
        self._closed = False
        self._change_event = asyncio.Event()
        self.sent_all = False
        # The tunnel agent reported that the request never reached the tool.
        self.rejected = False
        # Called if the peer resets the stream or the tunnel closes.
        self.on_reset: Callable[[], object] | None = None

    def write_head(self, head: bytes) -> None:
        self._send_frame(FrameType.HEAD, head)

    async def write(self, data: bytes) -> None:
        """Sends `data`, waiting while the send window is exhausted."""
        offset = 0
        while offset < len(data):
            await self._wait_until(lambda: self._send_window)
            chunk = data[offset : offset + min(self._send_window, MAX_PAYLOAD_BYTES)]
            self._send_frame(FrameType.DATA, chunk)
            self._send_window -= len(chunk)
            offset += len(chunk)

    def end(self) -> None:
        self._send_frame(FrameType.END)
        self.sent_all = True

    async def read_head(self) -> bytes:
        await self._wait_until(lambda: self.head)
        return self.head

    async def read(self) -> bytes:
        """Returns the buffered body bytes, or `b""` at the end of the body."""
        await self._wait_until(lambda: self._buffer or self.received_all)
        data = bytes(self._buffer)
        self._buffer.clear()
        credit = WINDOW_BYTES - self._receive_window
        if credit >= WINDOW_BYTES // 4 and not (self.received_all or self._closed):
            self._send_frame(FrameType.CREDIT, credit.to_bytes(4))
            self._receive_window = WINDOW_BYTES
        return data

    def close(self, *, rejected: bool = False) -> None:
        """Closes the stream, and notifies the peer unless both directions are complete."""
        if not (self._closed or (self.sent_all and self.received_all)):
            self._send_frame(FrameType.REJECT if rejected else FrameType.RESET)
        self._mark_closed()

    def _send_frame(self, frame_type: FrameType, payload: bytes = b"") -> None:
        if self._closed:
            raise StreamClosedError
        self._multiplexer._enqueue_frame(Frame(frame_type, self._stream_id, payload))

    async def _wait_until(self, condition: Callable[[], object]) -> None:
        while not condition():
            if self._closed:
                raise StreamClosedError
            self._change_event.clear()
            await self._change_event.wait()

    def _receive_frame(self, frame: Frame) -> None:
        in_body = bool(self.head) and not self.received_all
        match frame.type:
            case FrameType.HEAD if not self.head:
                self.head = frame.payload
            case FrameType.DATA if in_body:
                self._receive_window -= len(frame.payload)
                if self._receive_window < 0:
                    raise ProtocolError(f"{-self._receive_window} bytes beyond the receive window")
                self._buffer += frame.payload
            case FrameType.END if in_body:
                self.received_all = True
            case FrameType.CREDIT:
                self._send_window += int.from_bytes(frame.payload)
                if self._send_window > WINDOW_BYTES:
                    raise ProtocolError("credit for data that was never sent")
            case FrameType.RESET | FrameType.REJECT:
                self.rejected = frame.type is FrameType.REJECT and not self.head
                self._reset()
            case _:
                raise ProtocolError(f"a {frame.type.name} frame out of order")
        self._change_event.set()

    def _reset(self) -> None:
        self._mark_closed()
        if self.on_reset:
            self.on_reset()

    def _mark_closed(self) -> None:
        self._closed = True
        self._multiplexer._streams.pop(self._stream_id, None)
        self._change_event.set()


class TunnelMultiplexer:
    """One side of a tunnel. Only the side without `on_stream` opens streams."""

    def __init__(self, on_stream: Callable[[Stream], None] | None = None) -> None:
        self._on_stream = on_stream
        self._streams: dict[int, Stream] = {}
        self._last_stream_id = 0
        self._send_queue: deque[bytes] = deque()
        self._has_outgoing = asyncio.Event()
        self._closed = False
        # Set when the peer is shutting down or has disconnected.
        self.draining = asyncio.Event()

    @property
    def is_full(self) -> bool:
        return len(self._streams) >= MAX_STREAMS

    def open(self, head: bytes) -> Stream:
        if self._closed:
            raise StreamClosedError
        stream = self._add_stream(self._last_stream_id + 1)
        stream.write_head(head)
        return stream

    def drain(self) -> None:
        """Notifies the peer of shutdown. Open streams continue until the tunnel closes."""
        self._enqueue_frame(Frame(FrameType.DRAIN, 0))

    def receive(self, message: bytes) -> None:
        """Raises `ProtocolError`."""
        for frame in frames.decode_frames(message):
            if frame.type is FrameType.DRAIN:
                self.draining.set()
            elif stream := self._streams.get(frame.stream):
                stream._receive_frame(frame)
            elif frame.stream > self._last_stream_id:
                self._accept_stream(frame)
            # Any other frame was in transit when this side closed its stream.

    async def get_next_message(self) -> bytes:
        """Waits for queued frames, and returns as many as one WebSocket message can contain."""
        await self._has_outgoing.wait()
        batch, size = [], 0
        while self._send_queue and size + len(self._send_queue[0]) <= MAX_TUNNEL_MESSAGE_BYTES:
            batch.append(self._send_queue.popleft())
            size += len(batch[-1])
        if not self._send_queue:
            self._has_outgoing.clear()
        return b"".join(batch)

    def close(self) -> None:
        """Resets all streams. Call it after the WebSocket has closed."""
        self._closed = True
        self.draining.set()
        for stream in list(self._streams.values()):
            stream._reset()

    def _accept_stream(self, frame: Frame) -> None:
        if self._on_stream is None or frame.type is not FrameType.HEAD:
            raise ProtocolError("a frame for a stream that was never opened")
        if self.is_full:
            raise ProtocolError(f"more than {MAX_STREAMS} streams")
        stream = self._add_stream(frame.stream)
        stream._receive_frame(frame)
        self._on_stream(stream)

    def _add_stream(self, stream_id: int) -> Stream:
        self._last_stream_id = stream_id
        stream = self._streams[stream_id] = Stream(self, stream_id)
        return stream

    def _enqueue_frame(self, frame: Frame) -> None:
        self._send_queue.append(frames.encode_frame(frame))
        self._has_outgoing.set()
