"""Connections that the server closes while they are idle."""

import asyncio
import contextlib
import math
from random import Random

import pytest
from hypothesis import given, strategies
from yarl import URL

from mesh_core.runtime.http_client import TRANSPORT_ERRORS, HttpPool
from mesh_core.runtime.idle_timeout import IdleTimeoutEstimate, parse_max_idle_seconds

# The time that the server's FIN takes to arrive. A request sent meanwhile is lost.
CLOSE_DELAY_SECONDS = 0.08


class IdleClosingServer:
    def __init__(self):
        self.idle_timeout, self.headers = None, b""
        self.connection_count = self.request_count = 0
        self.url = self.listener = None

    async def handle_connection(self, reader, writer):
        self.connection_count += 1
        with contextlib.closing(writer), contextlib.suppress(OSError, EOFError):
            head = await reader.readuntil(b"\r\n\r\n")
            while b"/drop" not in head:
                self.request_count += 1
                if b"/hang" not in head:
                    writer.write(b"HTTP/1.1 200 OK\r\nContent-Length: 0\r\n%b\r\n" % self.headers)
                try:
                    head = await asyncio.wait_for(reader.readuntil(b"\r\n\r\n"), self.idle_timeout)
                except TimeoutError:
                    await asyncio.sleep(CLOSE_DELAY_SECONDS)
                    break


@pytest.fixture
async def server():
    server = IdleClosingServer()
    server.listener = await asyncio.start_server(server.handle_connection, "127.0.0.1", 0)
    server.url = URL(f"http://127.0.0.1:{server.listener.sockets[0].getsockname()[1]}")
    yield server
    server.listener.close()
    server.listener.abort_clients()


@pytest.fixture
async def post(server):
    """Sends a request after `delay` seconds. Returns whether it got a response."""
    pool = HttpPool()

    async def send_request(delay=0, path=""):
        await asyncio.sleep(delay)
        try:
            await (await pool.request("POST", server.url / path, {})).read_body()
        except TRANSPORT_ERRORS:
            return False
        return True

    yield send_request
    await pool.close()


async def test_a_request_that_races_with_the_close_reveals_the_timeout(server, post):
    server.idle_timeout = 0.15
    delay = server.idle_timeout + CLOSE_DELAY_SECONDS / 2
    assert await post()
    is_answered = await post(delay)

    assert await post() and await post(delay)
    assert server.request_count == 3 + is_answered


@pytest.mark.slow
@pytest.mark.parametrize("idle_timeout", [0.5, 2, 3])
async def test_no_request_is_lost_once_the_timeout_has_been_observed(server, post, idle_timeout):
    server.idle_timeout, random = idle_timeout, Random(1)
    assert await post() and await post(idle_timeout + 0.3)

    for _ in range(math.ceil(10 / idle_timeout)):
        assert await post(idle_timeout + random.uniform(-0.03, CLOSE_DELAY_SECONDS))

    connection_count = server.connection_count
    assert await post(idle_timeout / 4)
    assert server.connection_count == connection_count


@pytest.mark.slow
async def test_the_keep_alive_header_applies_before_any_close(server, post):
    server.idle_timeout, server.headers = 1, b"Keep-Alive: timeout=1, max=100\r\n"

    assert await post() and await post(0.1) and await post(1 + CLOSE_DELAY_SECONDS / 2)
    assert server.connection_count == 2


@pytest.mark.slow
@pytest.mark.parametrize("cause", ["restart", "dropped-request"])
async def test_keep_alive_resumes_after_an_unrelated_close(server, post, cause):
    await post()
    await asyncio.sleep(0.1)
    if cause == "restart":
        server.listener.abort_clients()
    else:
        assert not await post(path="drop")
    for _ in range(20):
        assert await post(0.3)
    connection_count = server.connection_count

    assert await post(0.3) and await post(2)
    assert server.connection_count == connection_count


@pytest.mark.slow
async def test_a_cancelled_request_is_not_evidence_of_a_timeout(server, post):
    await post()
    with pytest.raises(TimeoutError):
        await asyncio.wait_for(post(0.2, "hang"), 0.4)

    assert await post() and await post(0.5)
    assert server.connection_count == 2


def test_repeated_losses_outweigh_a_connection_that_appears_open():
    now = 0
    estimate = IdleTimeoutEstimate(lambda: now)

    for expected_seconds in (4, 1):
        estimate.record_lost_request(2)
        now += 5
        estimate.record_close(5)
        assert estimate.max_idle_seconds == expected_seconds
        now += 1

    now += 600
    estimate.record_close(5)
    assert estimate.max_idle_seconds == 4


@given(strategies.lists(strategies.floats(0.1, 10), min_size=1))
def test_reuse_ends_before_the_latest_observed_close(samples):
    estimate = IdleTimeoutEstimate(float)
    for idle_seconds in samples:
        estimate.record_close(idle_seconds)

    assert 0.05 <= estimate.max_idle_seconds <= min(4, samples[-1] - 0.05)


@pytest.mark.parametrize(
    ("header", "expected"),
    [
        ("timeout=5, max=1000", 4),
        ('max=3,Timeout="1"', 0.5),
        ("timeout=0", 0.05),
        ("timeout=-1", math.inf),
        ("read-timeout=1", math.inf),
        ("300", math.inf),
    ],
)
def test_keep_alive_header_parsing(header, expected):
    assert parse_max_idle_seconds(header) == expected
