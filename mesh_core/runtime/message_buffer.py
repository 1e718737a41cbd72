"""Assembles a chunked message in one buffer, with no extra copy."""

from io import BytesIO

from mesh_core.limits import check_size


class MessageBuffer:
    """`size_hint` only preallocates. Raises `TooLargeError` if it or the size exceeds the limit."""

    __slots__ = ("_buffer",)

    def __init__(self, size_hint: int = 0) -> None:
        check_size(size_hint)
        self._buffer = BytesIO(bytes(size_hint))

    def add(self, chunk: bytes) -> None:
        check_size(self._buffer.tell() + len(chunk))
        self._buffer.write(chunk)

    def to_bytes(self) -> bytes:
        self._buffer.truncate()
        return self._buffer.getvalue()
