"""An embedded uvicorn server that installs no signal handlers and supports draining."""

import asyncio
import contextlib
import errno
import signal
import socket
from typing import Any

import httptools
import uvicorn
from starlette.types import ASGIApp, Receive, Scope, Send
from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol

from mesh_core.errors import ConfigError
from mesh_core.limits import MAX_MESSAGE_BYTES, MAX_WEBSOCKET_MESSAGE_BYTES
from mesh_core.runtime.file_descriptors import check_descriptor_usage
from mesh_core.runtime.network import open_listener
from mesh_core.runtime.peer_identity import Peer

_MAX_HEAD_BYTES = 64 * 1024
# The minimum upload rate: each multiple of it extends the request timeout by one second.
_MIN_BYTES_PER_SECOND = 16 * 1024
# Exceeds the 60 s idle timeout of common proxies, so that the proxy closes first.
_KEEP_ALIVE_SECONDS = 75
# A connection that was used this recently may have its next request in transit.
_MIN_IDLE_SECONDS = 0.25
_DRAINING_KEY = "toolmesh.draining"
_PEER_KEY = "toolmesh.peer"


def get_peer(scope: Scope) -> Peer:
    """Returns the connection's `Peer`. `HttpServer` caches it, so its uid is looked up once."""
    return scope.get("state", {}).get(_PEER_KEY) or Peer(scope.get("client"), scope.get("server"))


def is_draining(scope: Scope) -> bool:
    """Returns whether the server is draining. Unbounded streaming responses poll this."""
    if (drain_event := scope.get("state", {}).get(_DRAINING_KEY)) is not None:
        return bool(drain_event.is_set())
    # An external uvicorn waits for all responses to end, without notifying the app first.
    server = getattr(signal.getsignal(signal.SIGTERM), "__self__", None)
    return isinstance(server, uvicorn.Server) and server.should_exit


class _Listener(socket.socket):
    """A listening socket that ends asyncio's accept loop on the first EMFILE or ENFILE.

    Otherwise asyncio logs a traceback for each backlog slot. It retries after a second anyway.
    """

    _has_failed = False

    def accept(self) -> tuple[socket.socket, Any]:
        if self._has_failed:
            self._has_failed = False
            raise BlockingIOError
        try:
            return super().accept()
        except OSError as error:
            self._has_failed = error.errno in (errno.EMFILE, errno.ENFILE)
            raise


class _Parser(httptools.HttpRequestParser):
    """Works around httptools skipping the body of an upgrade request, as from `curl --http2`.

    A new parser reads the request again without `Upgrade`, which a server may ignore.
    """

    def __init__(self, connection: _Connection) -> None:
        super().__init__(connection)
        # Matches the setting of uvicorn's own parser.
        self.set_dangerous_leniencies(lenient_data_after_close=True)
        self._connection = connection

    def feed_data(self, data: bytes | memoryview) -> None:  # type: ignore[override]
        connection, feed = self._connection, httptools.HttpRequestParser.feed_data
        while True:
            try:
                return feed(connection.parser, data)
            except httptools.HttpParserUpgrade as upgrade:
                if not (head := connection.head_to_reparse):
                    raise
                connection.parser = _Parser(connection)
                feed(connection.parser, head)
                data = memoryview(data)[upgrade.args[0] :]


class _Connection(HttpToolsProtocol):
    """Adds the request header size limit and the request timeout that uvicorn lacks."""

    receiving_since: float | None = None
    received_bytes = 0
    head_to_reparse = b""
    _in_body = False
    _responded_at = 0.0
    _unsent_bytes = 0
    _unsent_since = 0.0

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        check_descriptor_usage()
        self.app_state = self.app_state | {_PEER_KEY: Peer(self.client, self.server)}
        self.parser = _Parser(self)
        self.receiving_since = self._responded_at = self.loop.time()

    def data_received(self, data: bytes | memoryview) -> None:
        if self.receiving_since is None:
            self.receiving_since, self.received_bytes = self.loop.time(), 0
        self.received_bytes += len(data)
        super().data_received(data)
        if self.receiving_since is None or self not in self.connections:
            return
        if not self._in_body and self.received_bytes > _MAX_HEAD_BYTES:
            self.send_400_response("The request's headers are larger than the limit of 64 KiB.")
        elif self.received_bytes > 2 * MAX_MESSAGE_BYTES:
            # The request is already rejected. Reading up to here lets the client receive the error.
            self.transport.abort()

    def on_headers_complete(self) -> None:
        self._in_body, self.head_to_reparse = True, b""
        parser = self.parser
        is_ignored_upgrade = parser.should_upgrade() and not self._should_upgrade()
        if is_ignored_upgrade and parser.get_method() != b"CONNECT":
            version = parser.get_http_version().encode()
            lines = [b"%b %b HTTP/%b" % (parser.get_method(), self.url, version)]
            lines += [b"%b: %b" % header for header in self.headers if header[0] != b"upgrade"]
            self.head_to_reparse = b"\r\n".join([*lines, b"\r\n"])
        else:
            super().on_headers_complete()

    def on_message_complete(self) -> None:
        if not self.head_to_reparse:
            self._in_body, self.receiving_since = False, None
            super().on_message_complete()

    def on_response_complete(self) -> None:
        self._responded_at = self.loop.time()
        super().on_response_complete()

    def is_stalled(self, timeout: float) -> bool:
        """Returns whether the client has stalled in sending a request or reading a response."""
        now, unsent_bytes = self.loop.time(), self.transport.get_write_buffer_size()
        if unsent_bytes == 0 or unsent_bytes != self._unsent_bytes:
            self._unsent_bytes, self._unsent_since = unsent_bytes, now
        if now - self._unsent_since > 3 * timeout:
            return True
        allowed_seconds = timeout + self.received_bytes / _MIN_BYTES_PER_SECOND
        return self.receiving_since is not None and now - self.receiving_since > allowed_seconds

    def is_busy(self) -> bool:
        is_responding = self.cycle is not None and not self.cycle.response_complete
        return is_responding or self.loop.time() - self._responded_at < _MIN_IDLE_SECONDS


class HttpServer:
    """Serves an ASGI app, without lifespan events.

    `request_timeout` is the seconds allowed to send a request, plus an allowance for its size.
    """

    def __init__(
        self,
        app: ASGIApp,
        host: str,
        port: int,
        cert: str = "",
        key: str = "",
        *,
        request_timeout: float = 20.0,
    ) -> None:
        self.host, self.port = host, port
        self._app = app
        self._request_timeout = request_timeout
        self._drain_event = asyncio.Event()
        self._timeout_task: asyncio.Task[None] | None = None
        config = uvicorn.Config(
            self._handle_request,
            interface="asgi3",
            http=_Connection,
            lifespan="off",
            log_config=None,
            access_log=False,
            proxy_headers=False,
            # Otherwise a trace context could leak into the connection's next request.
            reset_contextvars=True,
            server_header=False,
            date_header=False,
            timeout_keep_alive=_KEEP_ALIVE_SECONDS,
            ssl_certfile=cert or None,
            ssl_keyfile=key or None,
            ws="websockets-sansio",
            ws_max_size=MAX_WEBSOCKET_MESSAGE_BYTES,
            ws_per_message_deflate=False,
            ws_ping_interval=10,
        )
        self._server = uvicorn.Server(config)

    async def start(self) -> None:
        """Raises `ConfigError` if the address or the certificate cannot be used."""
        server, config = self._server, self._server.config
        try:
            config.load()
        except OSError as error:
            message = f"The certificate {config.ssl_certfile} and its key cannot be loaded"
            raise ConfigError(f"{message}: {error.strerror}. Both must be PEM files.") from None
        listener = _Listener(fileno=open_listener(self.host, self.port).detach())
        # Accepted sockets inherit this. asyncio sets it only on sockets with an explicit `proto`.
        listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self.port = listener.getsockname()[1]
        server.lifespan = config.lifespan_class(config)
        server.lifespan.state[_DRAINING_KEY] = self._drain_event
        await server.startup([listener])
        self._timeout_task = asyncio.create_task(self._drop_slow_clients())

    async def drain(self) -> None:
        """Stops accepting connections, and waits for all in-flight requests to finish."""
        self._drain_event.set()
        for listener in self._server.servers:
            listener.close()
        state = self._server.server_state
        state.lame_duck = True
        for connection in self._get_connections():
            connection.retire(within=0)
        # WebSockets close last, since in-flight calls may be using them.
        while any(connection.is_busy() for connection in self._get_connections()):
            await asyncio.sleep(0.02)
        for open_connection in list(state.connections):
            open_connection.shutdown()
        while state.connections or state.tasks:
            await asyncio.sleep(0.02)

    async def stop(self, grace: float = 0) -> None:
        """Drains for at most `grace` seconds, and then aborts the remaining connections."""
        if self._timeout_task is None:
            return
        state = self._server.server_state
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(grace):
                await HttpServer.drain(self)
        for connection in list(state.connections):
            connection.transport.abort()
        for task in state.tasks:
            task.cancel()
        self._timeout_task.cancel()
        await asyncio.wait([self._timeout_task, *state.tasks], timeout=1)
        self._timeout_task = None

    async def _handle_request(self, scope: Scope, receive: Receive, send: Send) -> None:
        try:
            await self._app(scope, receive, send)
        except asyncio.CancelledError:
            # uvicorn would log a traceback for each request that `stop` cancels.
            if not self._drain_event.is_set():
                raise

    async def _drop_slow_clients(self) -> None:
        # One periodic scan of all connections avoids a timer per request.
        while True:
            await asyncio.sleep(self._request_timeout / 4)
            for connection in self._get_connections():
                if connection.is_stalled(self._request_timeout):
                    connection.transport.abort()

    def _get_connections(self) -> list[_Connection]:
        return [c for c in self._server.server_state.connections if isinstance(c, _Connection)]
