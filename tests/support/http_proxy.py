"""A forward HTTP proxy that resolves every host name to loopback."""

import asyncio
import contextlib
from urllib.parse import urlsplit

from tests.support.tcp_proxy import build_forwarder


class HttpProxy:
    """`requests` records each connection's first request line and its `Proxy-Authorization`."""

    def __init__(self, connect_status=200):
        self.connect_status = connect_status
        self.requests = []

    async def __aenter__(self):
        self._server = await asyncio.start_server(self._handle_connection, "127.0.0.1", 0)
        self.address = f"127.0.0.1:{self._server.sockets[0].getsockname()[1]}"
        return self

    async def __aexit__(self, *_):
        self._server.close()
        self._server.abort_clients()

    async def _handle_connection(self, reader, writer):
        with contextlib.suppress(OSError, asyncio.IncompleteReadError), contextlib.closing(writer):
            head = await reader.readuntil(b"\r\n\r\n")
            line, *fields = head.decode().split("\r\n")
            headers = {
                name.lower(): value for name, _, value in (f.partition(": ") for f in fields)
            }
            method, target, _ = line.split()
            self.requests.append((f"{method} {target}", headers.get("proxy-authorization")))
            if method == "CONNECT":
                writer.write(b"HTTP/1.1 %d Status\r\n\r\n" % self.connect_status)
                target, head = f"//{target}", b""

            async def connect_target():
                streams = await asyncio.open_connection("127.0.0.1", urlsplit(target).port)
                streams[1].write(head)
                return streams

            if method != "CONNECT" or self.connect_status == 200:
                await build_forwarder(connect_target)(reader, writer)
