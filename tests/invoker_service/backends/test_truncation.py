"""A detectably truncated response is never a success, and is never cached."""

import asyncio
import gzip
import json
import socket
import struct
import zlib
from compression import zstd
from random import Random

import pytest
from aiohttp import web

from mesh_core.model.outcome import Fault, Reason, Success
from mesh_core.model.result_values import to_plain_value
from tests.support.upstream import MockUpstream, echo

POLICY = {"cache": True, "retries": 0, "breaker": {"failures": 1_000_000}}
ROWS = [{"id": n, "name": f"gène {n * 7919 % 1009}", "score": n / 8} for n in range(200)]
CSV = "".join(f"{row['id']},{row['name']},{row['score']}\n" for row in ROWS)
ENCODERS = {
    "identity": bytes,
    "gzip": gzip.compress,
    "deflate": zlib.compress,
    "raw deflate": lambda data: zlib.compress(data, wbits=-15),
    "zstd": zstd.compress,
}
MEDIA_TYPES = {
    "mcp json": "application/json",
    "mcp events": "text/event-stream",
    "rest json": "application/json",
    "rest csv": "text/csv",
}
# With these framings, the HTTP message is complete regardless of its body's length.
UNDETECTABLE_FRAMINGS = ["length of the truncated body", "last chunk sent", "closed"]
FRAMINGS = [*UNDETECTABLE_FRAMINGS, "length of the whole body", "chunked", "reset"]


def build_body(kind, request_id):
    if kind.startswith("rest"):
        return (CSV if kind == "rest csv" else json.dumps(ROWS, ensure_ascii=False)).encode()
    result = {"content": [], "structuredContent": {"data": ROWS}}
    message = json.dumps({"id": request_id, "result": result}, ensure_ascii=False).encode()
    return b"data: %b\n\n" % message if kind == "mcp events" else message


def frame_body(full_body, offset, framing):
    """Returns the framing header and the framed body, truncated at `offset` unless it is None."""
    body = full_body[:offset]
    if framing.startswith("length"):
        return f"Content-Length: {len(full_body if 'whole' in framing else body)}\r\n", body
    if framing in ("closed", "reset"):
        return "", body
    chunks = [body[start : start + 700] for start in range(0, len(body), 700)]
    if offset is None or framing == "last chunk sent":
        chunks.append(b"")
    return "Transfer-Encoding: chunked\r\n", b"".join(b"%x\r\n%b\r\n" % (len(c), c) for c in chunks)


class TruncatingServer(MockUpstream):
    def __init__(self, kind, random):
        super().__init__(echo)
        self._kind, self._random = kind, random
        self.encoding, self.framing, self.should_truncate = "identity", "closed", False
        self.request_count = 0
        self.intercept = self._write_raw_response

    async def _write_raw_response(self, http):
        request = await http.json() if http.method == "POST" else {"method": "tools/call"}
        if request["method"] != "tools/call":
            return None
        self.request_count += 1
        full_body = ENCODERS[self.encoding](build_body(self._kind, request.get("id")))
        # Half of the offsets are in the last bytes, where only a trailer or terminator is lost.
        start = self._random.choice([1, len(full_body) - 12])
        offset = self._random.randrange(start, len(full_body)) if self.should_truncate else None
        header, body = frame_body(full_body, offset, self.framing)
        head = (
            f"HTTP/1.1 200 OK\r\nContent-Type: {MEDIA_TYPES[self._kind]}\r\nConnection: close\r\n"
            f"Content-Encoding: {self.encoding.split()[-1]}\r\n{header}\r\n"
        )
        http.transport.write(head.encode() + body)
        if self.should_truncate and self.framing == "reset":
            await asyncio.sleep(0)
            no_linger = struct.pack("ii", 1, 0)
            peer = http.transport.get_extra_info("socket")
            peer.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, no_linger)
        http.transport.close()
        return web.Response()


async def add_tool(invoker, kind, server):
    if kind.startswith("mcp"):
        config = {"type": "RemoteTool", "remote_info": {"url": server.url}}
    else:
        config = {"type": "BaseRESTTool", "fields": {"endpoint": f"{server.url}/rows"}}
    schema = {"type": "object", "properties": {"case": {"type": "integer"}}}
    config |= {"name": "echo", "parameter": schema, "settings": POLICY | {"repeatable": True}}
    invoker.service.update_overlay(tools=[config])


@pytest.mark.parametrize(
    ("seed", "case_count"), [(1, 90), pytest.param(2, 500, marks=pytest.mark.slow)]
)
@pytest.mark.parametrize("kind", MEDIA_TYPES)
async def test_truncated_response_is_a_transport_failure_and_is_not_cached(
    invoker, kind, seed, case_count
):
    random = Random(f"{kind} {seed}")
    async with TruncatingServer(kind, random) as server:
        await add_tool(invoker, kind, server)
        for case in range(case_count):
            server.encoding = random.choice(list(ENCODERS))
            server.framing = random.choice(FRAMINGS)
            if (kind, server.encoding) == ("rest csv", "identity"):
                # Uncompressed CSV has no end marker.
                server.framing = random.choice(FRAMINGS[len(UNDETECTABLE_FRAMINGS) :])
            label = f"case {case}: {server.encoding}, {server.framing}"

            server.should_truncate = True
            outcome = await invoker.call("echo", {"case": case})
            # A complete event is valid even if the rest of the stream is lost.
            if not (kind == "mcp events" and isinstance(outcome, Success)):
                assert getattr(outcome, "fault", None) is Fault.ENDPOINT_FAILED, (label, outcome)
                server.should_truncate = False
                outcome = await invoker.call("echo", {"case": case}, explain=True)
                assert outcome.report.cache == "miss", label

            assert isinstance(outcome, Success), (label, outcome)
            assert to_plain_value(outcome.result)["data"] == (CSV if "csv" in kind else ROWS), label


@pytest.mark.parametrize("padding", [b"", b"\n", b"\0" * 8], ids=["none", "newline", "zeros"])
@pytest.mark.parametrize("encoding", ["gzip", "zstd"])
async def test_every_frame_of_a_compressed_body_is_read(invoker, encoding, padding):
    async def send_two_frames(_):
        body = b"".join(map(ENCODERS[encoding], (b"a" * 200_000, b"b"))) + padding
        return web.Response(
            body=body, headers={"Content-Encoding": encoding}, content_type="text/csv"
        )

    async with MockUpstream() as server:
        server.intercept = send_two_frames
        await add_tool(invoker, "rest csv", server)

        assert to_plain_value((await invoker.call("echo")).result)["data"] == "a" * 200_000 + "b"


@pytest.mark.parametrize(("count", "size"), [(300, 1), (1, 70_000)])
async def test_oversized_headers_are_not_classified_as_a_connection_failure(invoker, count, size):
    async def send_headers(_):
        return web.Response(headers={f"X-{index}": "x" * size for index in range(count)})

    async with MockUpstream() as server:
        server.intercept = send_headers
        await add_tool(invoker, "rest csv", server)
        failure = await invoker.call("echo")

    assert (failure.reason, failure.report.attempts) == (Reason.TOO_LARGE, 1)
    assert "256 headers of 64 KiB" in failure.message
