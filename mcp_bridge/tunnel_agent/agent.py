"""The tunnel agent: maintains one outbound WebSocket to a mesh while tools are shared."""

import asyncio
import contextlib
import random
import secrets
import time
from collections.abc import Callable
from urllib.parse import urlencode

from websockets.asyncio.client import ClientConnection, connect
from websockets.exceptions import ConnectionClosed, InvalidStatus, WebSocketException
from websockets.frames import CloseCode
from websockets.http11 import Response
from websockets.typing import Subprotocol

from mcp_bridge.tunnel_agent.config import SharingConfig, validate_secure_url
from mcp_bridge.tunnel_agent.forwarder import Forwarder
from mcp_bridge.tunnel_agent.service_api import build_status_error
from mesh_core.errors import ConfigError, MeshError, UnavailableError
from mesh_core.runtime.asyncio_tasks import cancel_tasks, run_until_first_completes, wait_for_event
from mesh_core.runtime.backoff import compute_backoff
from mesh_core.runtime.http_client import HttpPool
from mesh_core.runtime.proxy import find_proxy
from mesh_core.sharing import tunnel as protocol
from mesh_core.sharing.platform import parse_error_detail
from mesh_core.sharing.tunnel.frames import ProtocolError
from mesh_core.sharing.tunnel.multiplexer import TunnelMultiplexer

_INITIAL_BACKOFF_SECONDS = 0.1
# Short, so that tools are available within seconds of a mesh restart.
_MAX_BACKOFF_SECONDS = 2.0
# The maximum time for a new API key to propagate to every bridge.
_KEY_PROPAGATION_SECONDS = 2.0


class _NoRedirectConnect(connect):
    def process_redirect(self, exc: Exception) -> Exception:
        """Disables redirects, so that the computer key is sent only to the configured mesh."""
        return exc


class _Tunnel:
    """One WebSocket connection, with its reader and writer tasks."""

    def __init__(self, socket: ClientConnection, forwarder: Forwarder) -> None:
        self._socket = socket
        self.multiplexer = TunnelMultiplexer(forwarder.accept)
        self.task = asyncio.create_task(self._run())

    async def _run(self) -> None:
        writer = asyncio.create_task(self._write_frames())
        code = CloseCode.GOING_AWAY
        try:
            with contextlib.suppress(ConnectionClosed):
                while True:
                    self.multiplexer.receive(await self._socket.recv(decode=False))
        except ProtocolError:
            code = CloseCode.PROTOCOL_ERROR
        finally:
            writer.cancel()
            self.multiplexer.close()
            await self._socket.close(code)

    async def _write_frames(self) -> None:
        with contextlib.suppress(ConnectionClosed):
            while True:
                await self._socket.send(await self.multiplexer.get_next_message())


class TunnelAgent:
    def __init__(
        self, config: SharingConfig, log: Callable[[str], None], max_concurrency: int | None = None
    ) -> None:
        self._max_concurrency = max_concurrency
        self._config = config
        self._log = log
        # Lets a bridge distinguish a reconnection from a second replica.
        self._instance_id = secrets.token_hex(16)
        self._tunnels: set[_Tunnel] = set()
        self._last_message = ""
        self._start_time = time.monotonic()
        self._has_connected = False

    async def run(self, url: str, stop_event: asyncio.Event, token: str = "") -> None:
        """Shares the MCP endpoint at `url` until `stop_event` is set and its calls have ended.

        Raises `ConfigError` if the mesh rejects the tunnel with a permanent error.
        """
        if token:
            validate_secure_url(url, self._config.allow_http)
        pool = HttpPool()
        forwarder = Forwarder(pool, url, token, self._max_concurrency)
        try:
            connection = self._maintain_connection(forwarder)
            await run_until_first_completes(connection, wait_for_event(stop_event, None))
            self._drain_tunnels()
            if self._tunnels:
                await asyncio.wait([tunnel.task for tunnel in self._tunnels])
        finally:
            await cancel_tasks(tunnel.task for tunnel in self._tunnels)
            await pool.close()

    async def _maintain_connection(self, forwarder: Forwarder) -> None:
        name, service = self._config.name, self._config.service
        failure_count = 0
        while True:
            try:
                socket = await self._open_socket()
            except UnavailableError as error:
                self._drain_tunnels()
                self._report_state(f"{error} Retrying.")
                failure_count += 1
            else:
                self._drain_tunnels()
                self._has_connected = True
                self._report_state(f"Sharing {name!r} through {service}.")
                await self._serve_tunnel(socket, forwarder)
                self._report_state("The tunnel closed. Reconnecting.")
                failure_count = 0
            delay = compute_backoff(failure_count, _INITIAL_BACKOFF_SECONDS, _MAX_BACKOFF_SECONDS)
            await asyncio.sleep(random.uniform(delay / 2, delay))

    async def _serve_tunnel(self, socket: ClientConnection, forwarder: Forwarder) -> None:
        """Returns when the bridge disconnects, or starts draining while calls still finish."""
        self._tunnels.add(tunnel := _Tunnel(socket, forwarder))
        tunnel.task.add_done_callback(lambda _: self._tunnels.discard(tunnel))
        await tunnel.multiplexer.draining.wait()
        if socket.close_code == protocol.EVICTED_CLOSE_CODE and socket.close_reason:
            raise ConfigError(socket.close_reason)

    def _drain_tunnels(self) -> None:
        """Signals the bridges to close the open tunnels once their calls have ended."""
        for tunnel in self._tunnels:
            tunnel.multiplexer.drain()

    async def _open_socket(self) -> ClientConnection:
        service = self._config.service
        query = urlencode({"name": self._config.name, "instance": self._instance_id})
        try:
            return await _NoRedirectConnect(
                f"ws{service[len('http') :]}{protocol.TUNNEL_PATH}?{query}",
                subprotocols=[Subprotocol(protocol.SUBPROTOCOL)],
                additional_headers={"Authorization": f"Bearer {self._config.key}"},
                proxy=find_proxy(service),
                compression=None,
                max_size=protocol.MAX_TUNNEL_MESSAGE_BYTES,
                ping_interval=10,
                close_timeout=2,
            )
        except InvalidStatus as error:
            raise self._build_rejection_error(error.response) from None
        except (OSError, WebSocketException) as error:
            cause = str(error) or type(error).__name__
            raise UnavailableError(f"{service} cannot be reached ({cause}).") from None
        except ValueError as error:
            # A proxy that is not supported, or a host name that cannot be encoded.
            raise ConfigError(f"Cannot connect to {service}: {error}.") from None

    def _build_rejection_error(self, response: Response) -> MeshError:
        status, body = response.status_code, bytes(response.body)
        # A proxy may return any status while the mesh behind it restarts.
        is_transient = (self._has_connected and not parse_error_detail(body)) or (
            status == 401 and time.monotonic() - self._start_time < _KEY_PROPAGATION_SECONDS
        )
        return build_status_error(self._config.service, status, body, is_transient=is_transient)

    def _report_state(self, message: str) -> None:
        if message != self._last_message:
            self._last_message = message
            self._log(message)
