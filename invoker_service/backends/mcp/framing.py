"""Splits byte streams into lines and server-sent events, in bounded memory and with no I/O."""

from io import BytesIO
from typing import NamedTuple

from mesh_core.errors import TooLargeError
from mesh_core.limits import MAX_MESSAGE_BYTES, TOO_LARGE

EVENT_STREAM = "text/event-stream"
# Added to each line's size, so that an endless stream of empty lines reaches the limit quickly.
_LINE_OVERHEAD_BYTES = 64


class LineSplitter:
    """A line ends in LF, CR or CRLF."""

    def __init__(self) -> None:
        self._buffer = BytesIO()
        self._is_after_cr = False

    def feed(self, chunk: bytes) -> list[bytes]:
        """Returns the lines that `chunk` completes. Raises `TooLargeError`."""
        if self._is_after_cr and chunk:
            chunk, self._is_after_cr = chunk.removeprefix(b"\n"), False
        # Searching for one byte is much faster than `splitlines`, which matters for long lines.
        if b"\n" not in chunk and b"\r" not in chunk:
            self._append_to_buffer(chunk)
            return []
        lines = chunk.splitlines()
        self._is_after_cr = chunk.endswith(b"\r")
        remainder = b"" if chunk.endswith((b"\n", b"\r")) else lines.pop()
        if self._buffer.tell():
            self._append_to_buffer(lines[0])
            lines[0], self._buffer = self._buffer.getvalue(), BytesIO()
        self._append_to_buffer(remainder)
        return lines

    def peek_partial(self, length: int) -> bytes:
        """Returns the first `length` bytes of the unterminated line."""
        return self._buffer.getvalue()[:length]

    def _append_to_buffer(self, chunk: bytes) -> None:
        self._buffer.write(chunk)
        if self._buffer.tell() > MAX_MESSAGE_BYTES:
            raise TooLargeError(TOO_LARGE)


class Event(NamedTuple):
    name: bytes
    data: bytes


class EventParser:
    """Parses `text/event-stream`. Events with no data are skipped."""

    def __init__(self) -> None:
        self.lines = LineSplitter()
        # The resume position and delay. `last_id` is updated only when an event is complete.
        self.last_id = self._id = ""
        self.retry_delay = 0.0
        self._name = b""
        self._data: list[bytes] = []
        self._size = 0

    def feed(self, chunk: bytes) -> list[Event]:
        """Returns the events that `chunk` completes. Raises `TooLargeError`."""
        events = []
        for line in self.lines.feed(chunk):
            self._size += len(line) + _LINE_OVERHEAD_BYTES
            if self._size > MAX_MESSAGE_BYTES:
                raise TooLargeError(TOO_LARGE)
            if line.startswith(b"data: "):
                self._data.append(line[6:])
            elif line:
                self._read_field(line)
            else:
                if data := b"\n".join(self._data):
                    events.append(Event(self._name or b"message", data))
                    self._size = 0
                self._name, self._data, self.last_id = b"", [], self._id
        return events

    @property
    def is_inside_event(self) -> bool:
        return bool(self._data or self._id != self.last_id or self.lines.peek_partial(1))

    def resume(self) -> None:
        """Discards the incomplete event of the previous stream before a new stream starts."""
        self.lines, self._name, self._data = LineSplitter(), b"", []
        self._id, self._size = self.last_id, 0

    def _read_field(self, line: bytes) -> None:
        field, _, value = line.partition(b":")
        value = value.removeprefix(b" ")
        field = field.removeprefix(b"\xef\xbb\xbf")
        if field == b"event":
            self._name = value
        elif field == b"data":
            self._data.append(value)
        elif field == b"id" and (event_id := value.decode(errors="replace")).isprintable():
            self._id = event_id
        elif field == b"retry" and value.isdigit() and len(value) < 10:
            self.retry_delay = int(value) / 1000
