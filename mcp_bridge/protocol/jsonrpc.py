"""Encodes JSON-RPC responses as buffers sent in chunks, so a large result is not copied whole."""

from collections.abc import Iterator, Sequence

from msgspec import Raw

from mesh_core.encoding import jsonio
from mesh_core.encoding.jsonio import JsonObject

Buffers = Sequence[bytes | Raw]
_RequestId = str | int | None

_CHUNK_BYTES = 256 * 1024


def encode_rpc_result(request_id: _RequestId, result: JsonObject) -> Buffers:
    prefix = b'{"jsonrpc":"2.0","id":%b,"result":{' % jsonio.encode(request_id)
    buffers: list[bytes | Raw] = [prefix]
    for index, (key, value) in enumerate(result.items()):
        buffers.append(b"%b%b:" % (b"," if index else b"", jsonio.encode(key)))
        buffers.append(value if isinstance(value, Raw) else jsonio.encode(value))
    buffers.append(b"}}")
    return buffers


def encode_rpc_error(request_id: _RequestId, code: int, message: str, data: object = None) -> bytes:
    error: JsonObject = {"code": code, "message": message}
    if data is not None:
        error["data"] = data
    return jsonio.encode({"jsonrpc": "2.0", "id": request_id, "error": error})


def iter_chunks(buffers: Buffers) -> Iterator[tuple[bytes, bool]]:
    """Yields each chunk with a flag that is true if more chunks follow."""
    if (remaining_bytes := sum(map(len, buffers))) <= _CHUNK_BYTES:
        yield b"".join(buffers), False
        return
    for buffer in buffers:
        for start in range(0, len(buffer), _CHUNK_BYTES):
            remaining_bytes -= len(chunk := bytes(memoryview(buffer)[start : start + _CHUNK_BYTES]))
            yield chunk, remaining_bytes > 0


def replace_line_breaks(json: bytes) -> bytes:
    """A line break is only whitespace in JSON, but it would terminate an SSE event or a message."""
    return json.replace(b"\n", b" ").replace(b"\r", b" ")
