"""Tools that exceed the mesh's limits. Serve them with `build_upstream_command(*FLAGS)`."""

import asyncio
import itertools
import sys
import zlib

from tests.support.upstream_script import Result, Status, current_request, encode_json

FLAGS = ("--script", __file__)
MIB = 1 << 20


def gzip_repeated(block, repeat_count):
    compressor = zlib.compressobj(1, wbits=31)
    return b"".join(compressor.compress(block) for _ in range(repeat_count)) + compressor.flush()


async def _write_raw(blocks):
    """Writes `blocks` to the response stream, with no framing."""
    stream = getattr(current_request().send, "__self__", None)
    for block in blocks:
        if stream:
            await stream.write(block)
        else:
            sys.stdout.buffer.write(block)
        await asyncio.sleep(0)


async def write_unbounded_body():
    await _write_raw(itertools.repeat(b"x" * MIB, 1024))


async def return_nested_result():
    return Result(b'{"content":[],"structuredContent":{"a":%b}}' % (b"[" * 5000 + b"]" * 5000))


async def return_gzip_bomb():
    headers = {"Content-Type": "application/json", "Content-Encoding": "gzip"}
    raise Status(200, headers, gzip_repeated(b" " * MIB, 400))


async def write_slow_body():
    while True:
        await _write_raw([b" "])
        await asyncio.sleep(0.05)


async def repeat_notification(method: str, compressed: bool = False):
    """Sends one notification repeatedly, until cancelled."""
    request = current_request()
    params = {"progressToken": request.meta.get("progressToken"), "progress": 1}
    line = encode_json({"jsonrpc": "2.0", "method": f"notifications/{method}", "params": params})
    block = (b"data: %b\n\n" if request.headers else b"%b\n") % line * 1000
    if compressed:
        headers = {"Content-Type": "text/event-stream", "Content-Encoding": "gzip"}
        raise Status(200, headers, itertools.repeat(gzip_repeated(block, 100)))
    await _write_raw(itertools.repeat(block))


# The mock server executes this file with the global `upstream` set to itself.
if server := globals().get("upstream"):
    server.add_tool(write_unbounded_body, name="endless")
    server.add_tool(return_nested_result, name="deep")
    server.add_tool(return_gzip_bomb, name="bomb")
    server.add_tool(write_slow_body, name="trickle")
    server.add_tool(repeat_notification, name="flood")
