"""An HTTP response that raises an error if its body is incomplete.

aiohttp accepts a truncated gzip or zstd stream, and treats a connection reset as the end of a body
of unknown length. Both would return a partial body as if it were complete.
"""

import zlib
from collections.abc import Iterator
from typing import Any
lazy from compression import zstd

import aiohttp
from aiohttp.connector import Connection

from mesh_core.runtime.message_buffer import MessageBuffer
from mesh_core.runtime.read_throttle import CHUNK_BYTES

ACCEPT_ENCODING = "gzip, deflate, zstd"
_SUPPORTED_ENCODINGS = frozenset({"gzip", "x-gzip", "deflate", "zstd"})
# Other values, such as `utf-8` or `none`, are server errors and denote no compression.
_COMPRESSED_ENCODINGS = _SUPPORTED_ENCODINGS | {"br", "compress"}
# Some servers send these after the last frame.
_PADDING = b"\0\t\n\r "


class IncompleteBodyError(aiohttp.ClientPayloadError):
    """The body is truncated or cannot be decoded. The message is safe to show."""


class HttpResponse(aiohttp.ClientResponse):
    """Needs `auto_decompress=False`. Read its body only through these methods."""

    _decoder: _Decoder | None = None

    async def start(self, connection: Connection) -> HttpResponse:
        # A finished response has released its connection.
        self.protocol = connection.protocol
        await super().start(connection)
        if "Content-Encoding" in self.headers:
            names = ",".join(self.headers.getall("Content-Encoding")).lower().split(",")
            if encodings := [n for n in map(str.strip, names) if n in _COMPRESSED_ENCODINGS]:
                self._decoder = _Decoder(", ".join(encodings))
        return self

    async def __aenter__(self) -> HttpResponse:
        await super().__aenter__()
        return self

    async def read_chunk(self) -> bytes:
        """Returns up to `CHUNK_BYTES` of the decoded body, or empty bytes at EOF."""
        if (decoder := self._decoder) is None:
            return await self.content.read(CHUNK_BYTES) or self._check_complete()
        while not (chunk := next(decoder.output, b"")):
            if not (data := await self.content.read(CHUNK_BYTES)):
                return self._check_complete()
            decoder.feed(data)
        return chunk

    async def read_body(self) -> bytes:
        """Raises `TooLargeError` as soon as the decoded body exceeds the limit."""
        body = MessageBuffer(self.content_length or 0)
        if self._decoder:
            while chunk := await self.read_chunk():
                body.add(chunk)
            return body.to_bytes()
        while not self.content.at_eof():
            # `readany` would first join the buffered chunks.
            chunk, _ = await self.content.readchunk()
            body.add(chunk)
        self._check_complete()
        return body.to_bytes()

    def _check_complete(self) -> bytes:
        if decoder := self._decoder:
            expects_body = self.status == 200 and self.method == "GET"
            if decoder.is_inside_frame or (expects_body and not decoder.has_input):
                raise IncompleteBodyError(f"its {decoder.encoding} body is truncated")
        elif (
            self.protocol is not None
            and isinstance(self.protocol.exception(), aiohttp.ClientOSError)
            and self.status not in (204, 304)
            and self.content_length is None
            and "Transfer-Encoding" not in self.headers
        ):
            raise IncompleteBodyError("it was reset while reading a body of unknown length")
        return b""


class _Decoder:
    """Decompresses lazily, so that a small input never expands all at once."""

    def __init__(self, encoding: str) -> None:
        self.encoding = encoding
        self.has_input = False
        self.output: Iterator[bytes] = iter(())
        self._decompressor: Any = None
        self._has_complete_frame = False

    @property
    def is_inside_frame(self) -> bool:
        return self._decompressor is not None

    def feed(self, data: bytes) -> None:
        """Supplies compressed `data`. Call it only after `output` is exhausted."""
        self.has_input = True
        self.output = self._decompress(data)

    def _decompress(self, data: bytes) -> Iterator[bytes]:
        while True:
            if self._has_complete_frame and not self.is_inside_frame:
                data = data.lstrip(_PADDING)
                if not data:
                    return
            decompressor = self._decompressor = self._decompressor or self._start_frame(data)
            try:
                chunk = decompressor.decompress(data, CHUNK_BYTES)
            except zlib.error, zstd.ZstdError:
                raise IncompleteBodyError(f"its {self.encoding} body is corrupt") from None
            if chunk:
                yield chunk
            if decompressor.eof:
                # Another frame may follow.
                self._decompressor, data = None, decompressor.unused_data
                self._has_complete_frame = True
            else:
                # zstd buffers its unconsumed input; zlib returns it.
                data = getattr(decompressor, "unconsumed_tail", b"")
                if not (data or chunk):
                    return

    def _start_frame(self, data: bytes) -> Any:
        if self.encoding not in _SUPPORTED_ENCODINGS:
            raise IncompleteBodyError(f"its Content-Encoding {self.encoding[:40]} is unsupported")
        if self.encoding == "zstd":
            return zstd.ZstdDecompressor()
        if self.encoding != "deflate":
            return zlib.decompressobj(zlib.MAX_WBITS | 16)
        # RFC 9110 notes that some servers omit the zlib header, whose low four bits are 8.
        return zlib.decompressobj(zlib.MAX_WBITS if data[0] & 0x0F == 8 else -zlib.MAX_WBITS)
