"""Forwards TCP connections without reading them."""

import asyncio
import contextlib


def build_forwarder(connect, forwarding=None):
    """Returns a connection handler that forwards each client to the streams from `connect()`.

    Data is delayed while the event `forwarding`, if given, is clear.
    """

    async def copy_stream(reader, writer):
        with contextlib.suppress(OSError), contextlib.closing(writer):
            while data := await reader.read(65536):
                if forwarding:
                    await forwarding.wait()
                writer.write(data)
                await writer.drain()

    async def forward_connection(reader, writer):
        with contextlib.suppress(OSError), contextlib.closing(writer):
            target_reader, target_writer = await connect()
            await asyncio.gather(
                copy_stream(reader, target_writer), copy_stream(target_reader, writer)
            )

    return forward_connection


class TcpProxy:
    """A loopback proxy. Exiting its context aborts every connection, as if the target crashed.

    As with a DNS name or a virtual IP address, only new connections use a changed `target_port`.
    """

    def __init__(self, target_port, target_host="127.0.0.1", port=0):
        self.target_port, self._target_host, self.port = target_port, target_host, port
        self.forwarding = asyncio.Event()
        self.forwarding.set()
        self._target_writers = []

    @property
    def address(self):
        return f"127.0.0.1:{self.port}"

    async def __aenter__(self):
        forwarder = build_forwarder(self._connect_target, self.forwarding)
        self._server = await asyncio.start_server(forwarder, "127.0.0.1", self.port)
        self.port = self._server.sockets[0].getsockname()[1]
        return self

    async def __aexit__(self, *_):
        self._server.close()
        self._server.abort_clients()
        for writer in self._target_writers:
            writer.transport.abort()
        self.forwarding.set()

    async def _connect_target(self):
        reader, writer = await asyncio.open_connection(self._target_host, self.target_port)
        self._target_writers.append(writer)
        return reader, writer
