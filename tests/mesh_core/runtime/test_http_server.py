import asyncio
import contextlib
import signal

import aiohttp
import pytest
from starlette.responses import PlainTextResponse
from starlette.routing import Route, Router, WebSocketRoute

from mesh_core.errors import ConfigError
from mesh_core.runtime.http_server import HttpServer
from tests.support.waiting import wait_until_async

POST = b"POST / HTTP/1.1\r\nHost: x\r\n"
H2C = b"Connection: Upgrade, HTTP2-Settings\r\nUpgrade: h2c\r\nHTTP2-Settings: AAMAAABk\r\n"
LONG_BODY = b"Content-Length: 99999\r\n\r\n"


class App(Router):
    def __init__(self):
        super().__init__(
            [
                Route("/", self.handle_post, methods=["POST"]),
                WebSocketRoute("/", self.echo_messages),
            ]
        )
        self.waiting_count = 0
        self.bodies = []
        self.release = asyncio.Event()

    async def handle_post(self, request):
        self.bodies.append(await request.body())
        self.waiting_count += 1
        await self.release.wait()
        return PlainTextResponse("done")

    async def echo_messages(self, websocket):
        await websocket.accept()
        async for text in websocket.iter_text():
            await websocket.send_text(text)


@contextlib.asynccontextmanager
async def run_server(**options):
    app = App()
    server = HttpServer(app, "127.0.0.1", 0, **options)
    await server.start()
    try:
        async with aiohttp.ClientSession(f"http://127.0.0.1:{server.port}") as http:
            yield app, server, http
    finally:
        await server.stop(0)


async def test_start_installs_no_signal_handler_and_reports_a_port_in_use():
    original_handler = signal.getsignal(signal.SIGTERM)
    async with run_server() as (app, server, _):
        assert signal.getsignal(signal.SIGTERM) is original_handler
        with pytest.raises(ConfigError, match=f"Port {server.port} .* in use"):
            await HttpServer(app, "127.0.0.1", server.port).start()


async def test_missing_certificate_error_includes_the_path(tmp_path):
    with pytest.raises(ConfigError, match=r"missing\.pem"):
        await HttpServer(App(), "127.0.0.1", 0, str(tmp_path / "missing.pem")).start()


async def test_websockets_stay_open_until_in_flight_requests_finish():
    async with run_server() as (app, server, http):
        websocket = await http.ws_connect("/")
        request = asyncio.ensure_future(http.post("/"))
        await wait_until_async(lambda: app.waiting_count)

        stop_task = asyncio.create_task(server.stop(100))
        await asyncio.sleep(0.4)
        await websocket.send_str("still here")
        assert await websocket.receive_str() == "still here"

        app.release.set()
        response = await request
        assert (await response.text(), response.headers["Connection"]) == ("done", "close")
        assert (await websocket.receive()).type is aiohttp.WSMsgType.CLOSE
        await asyncio.wait_for(stop_task, 30)


async def test_request_exceeding_the_grace_period_is_aborted():
    async with run_server() as (app, server, http):
        request = asyncio.ensure_future(http.post("/"))
        await wait_until_async(lambda: app.waiting_count)

        await server.stop(0.05)

        with pytest.raises(aiohttp.ClientError):
            await request


@pytest.mark.parametrize(
    "request_prefix",
    [b"", POST + b"X: ", POST + LONG_BODY, POST + H2C + LONG_BODY],
)
async def test_slow_request_is_dropped_but_slow_response_is_not(request_prefix):
    async with run_server(request_timeout=0.3) as (app, server, http):
        request = asyncio.ensure_future(http.post("/"))
        await wait_until_async(lambda: app.waiting_count)
        reader, writer = await asyncio.open_connection("127.0.0.1", server.port)
        writer.write(request_prefix)

        def send_byte_until_dropped():
            is_dropped = reader.at_eof() or writer.is_closing()
            if request_prefix and not is_dropped:
                writer.write(b"x")
            return is_dropped

        await wait_until_async(send_byte_until_dropped)
        writer.close()
        app.release.set()
        assert (await request).status == 200


async def test_a_client_that_stops_reading_is_dropped():
    response_ended = asyncio.Event()

    async def send_large_response(scope, receive, send):
        await send({"type": "http.response.start", "status": 200})
        for _ in range(64):
            await send({"type": "http.response.body", "body": bytes(1 << 20), "more_body": True})
        response_ended.set()

    server = HttpServer(send_large_response, "127.0.0.1", 0, request_timeout=0.1)
    await server.start()
    _, writer = await asyncio.open_connection("127.0.0.1", server.port)
    writer.write(b"GET / HTTP/1.1\r\nHost: x\r\n\r\n")

    await wait_until_async(response_ended.is_set)
    writer.close()
    await server.stop(0)


async def test_oversized_headers_are_rejected():
    async with run_server() as (_, server, _):
        reader, writer = await asyncio.open_connection("127.0.0.1", server.port)
        writer.write(b"POST / HTTP/1.1\r\nX: " + b"x" * 65_536)

        assert b"64 KiB" in await reader.read(1000)
        writer.close()


@pytest.mark.parametrize("chunk_size", [1, 7, 1000])
@pytest.mark.parametrize(
    "request_suffix",
    [
        b"Content-Length: 5\r\n\r\nhello",
        b"Transfer-Encoding: chunked\r\n\r\n5\r\nhello\r\n0\r\n\r\n",
    ],
)
async def test_h2c_upgrade_request_retains_its_body(request_suffix, chunk_size, caplog):
    async with run_server() as (app, server, _):
        app.release.set()
        reader, writer = await asyncio.open_connection("127.0.0.1", server.port)
        requests = (
            (POST + H2C + request_suffix) * 2
            + POST
            + H2C
            + b"Connection: close\r\n"
            + request_suffix
        )
        for start in range(0, len(requests), chunk_size):
            writer.write(requests[start : start + chunk_size])
            await asyncio.sleep(0)

        responses = await reader.read()
        writer.close()

    assert app.bodies == [b"hello"] * 3
    assert responses.count(b"HTTP/1.1 200 OK") == 3
    assert not [record for record in caplog.records if record.levelname == "WARNING"]
