"""The WebSocket connection of one tunnel agent."""

import asyncio
import contextlib
import logging
from collections.abc import Iterator
from dataclasses import dataclass, field

from starlette.status import WS_1001_GOING_AWAY, WS_1002_PROTOCOL_ERROR
from starlette.websockets import WebSocket, WebSocketDisconnect

from mesh_core.auth.authenticator import Credentials
from mesh_core.model.principal import Principal
from mesh_core.runtime.read_throttle import ReadThrottle
from mesh_core.sharing.tunnel.frames import ProtocolError
from mesh_core.sharing.tunnel.multiplexer import TunnelMultiplexer

log = logging.getLogger(__name__)


class TunnelThrottle:
    """Limits all tunnels of one API key to half of the event loop's time."""

    def __init__(self) -> None:
        self._throttle = ReadThrottle()
        self._lock = asyncio.Lock()

    async def deliver_message(self, multiplexer: TunnelMultiplexer, message: bytes) -> None:
        """Raises `ProtocolError`."""
        async with self._lock:
            with self._throttle:
                multiplexer.receive(message)
            if delay := self._throttle.delay:
                await asyncio.sleep(delay)


@dataclass(eq=False)
class Tunnel:
    id: str
    computer: str
    principal: Principal
    credentials: Credentials
    # A registry revision at which `computer` was reserved for `principal`.
    reserved_revision: int = 0
    multiplexer: TunnelMultiplexer = field(default_factory=TunnelMultiplexer)
    close_event: asyncio.Event = field(default_factory=asyncio.Event)
    _close_frame: tuple[int, str] = (WS_1001_GOING_AWAY, "")
    _call_count: int = 0
    _idle_event: asyncio.Event = field(default_factory=asyncio.Event)

    @contextlib.contextmanager
    def track_call(self) -> Iterator[None]:
        """Counts a request as in flight, so that draining waits for it."""
        self._call_count += 1
        self._idle_event.clear()
        try:
            yield
        finally:
            self._call_count -= 1
            if not self._call_count:
                self._idle_event.set()

    async def wait_until_idle(self) -> None:
        while self._call_count:
            await self._idle_event.wait()

    def close(self, code: int = WS_1001_GOING_AWAY, reason: str = "") -> None:
        if not self.close_event.is_set():
            self._close_frame = (code, reason)
            self.close_event.set()
            self.multiplexer.close()

    def close_with_error(self, error: ProtocolError) -> None:
        log.warning("Closing the tunnel of %r, which sent %s.", self.computer, error)
        self.close(WS_1002_PROTOCOL_ERROR)

    async def run(self, socket: WebSocket, throttle: TunnelThrottle) -> None:
        """Reads and writes messages until either side closes."""
        async with asyncio.TaskGroup() as group:
            read_task = group.create_task(self._read_messages(socket, throttle))
            write_task = group.create_task(self._write_messages(socket))
            await self.close_event.wait()
            read_task.cancel()
            write_task.cancel()
        # Starlette raises RuntimeError if the socket is already closed, and sending the close frame
        # blocks if the agent has stopped reading.
        with contextlib.suppress(WebSocketDisconnect, RuntimeError, TimeoutError):
            async with asyncio.timeout(1):
                await socket.close(*self._close_frame)

    async def _read_messages(self, socket: WebSocket, throttle: TunnelThrottle) -> None:
        try:
            while (event := await socket.receive())["type"] == "websocket.receive":
                await throttle.deliver_message(self.multiplexer, event.get("bytes") or b"")
        except ProtocolError as error:
            self.close_with_error(error)
        self.close()

    async def _write_messages(self, socket: WebSocket) -> None:
        with contextlib.suppress(WebSocketDisconnect, RuntimeError):
            while True:
                await socket.send_bytes(await self.multiplexer.get_next_message())
        self.close()
