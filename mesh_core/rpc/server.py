"""A gRPC server with health checks and reflection, and helpers for its servicers."""

import asyncio
import contextlib
import functools
import logging
import math
from collections.abc import Awaitable, Callable
from typing import Any
from urllib.parse import unquote

from grpc import StatusCode, aio
from grpc_health.v1 import health, health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha import reflection

from mesh_core.auth.authenticator import Credentials, parse_bearer_token
from mesh_core.errors import ConfigError, MeshError, UnavailableError
from mesh_core.interfaces.in_flight import ABORT_CAUSE, InFlightCalls
from mesh_core.rpc.channel_options import SERVER_OPTIONS
from mesh_core.rpc.errors import abort_rpc, get_status_code
from mesh_core.rpc.tls import TlsConfig
from mesh_core.runtime.network import join_address, open_listener
from mesh_core.runtime.peer_identity import Peer

log = logging.getLogger(__name__)

# How long `drain` waits for RPCs outside our handlers. Health watches, reflection streams and
# requests whose message never arrives do not end by themselves.
_LINGER_SECONDS = 1.0

type Context = aio.ServicerContext[Any, Any]
type _Registrar = Callable[[Any, aio.Server], None]
type _Handler[Result] = Callable[[Any, Any, Context], Awaitable[Result]]


class RpcServer:
    """Call `add_service`, then `start`. Health checks report SERVING by default."""

    def __init__(self, host: str, port: int, tls: TlsConfig | None = None) -> None:
        self.host = host
        # If 0, `start` replaces it with the bound port.
        self.port = port
        self.drain_event = asyncio.Event()
        self.abort_event = asyncio.Event()
        self.calls = InFlightCalls()
        self._credentials = tls.build_server_credentials() if tls else None
        self._services: dict[str, Callable[[aio.Server], None]] = {}
        self._health = health.aio.HealthServicer()
        self._is_serving = True
        self._bound_ip = ""
        # The tasks of the added services' RPCs. Each ends once its response is written.
        self._rpc_tasks: set[asyncio.Task[Any]] = set()
        self._stop_task: asyncio.Task[None] | None = None
        # A strong reference, so that the task is not garbage collected before it runs.
        self._health_task: asyncio.Task[None] | None = None
        self._server: aio.Server | None = None

    def add_service(self, name: str, register: _Registrar, service: object) -> None:
        """`register` is the generated `add_..._to_server`."""
        tracked_service = _TrackedService(service, self._rpc_tasks)
        self._services[name] = functools.partial(register, tracked_service)

    async def start(self) -> None:
        """Raises `ConfigError` if `port` cannot be bound."""
        server = aio.server(options=SERVER_OPTIONS)
        for register in self._services.values():
            register(server)
        health_pb2_grpc.add_HealthServicer_to_server(self._health, server)
        names = (*self._services, health.SERVICE_NAME, reflection.SERVICE_NAME)
        reflection.enable_server_reflection(names, server)
        self._bind_port(server)
        await self._update_health_status()
        await server.start()
        self._server = server

    def set_serving(self, is_serving: bool) -> None:
        """Sets the status that health checks report. Requests are served regardless."""
        self._is_serving = is_serving
        if self._server:
            self._health_task = asyncio.create_task(self._update_health_status())

    async def drain(self) -> None:
        """Rejects new requests, and returns once the accepted ones have ended."""
        self.drain_event.set()
        if self._server is None:
            return
        await self._health.enter_graceful_shutdown()
        # gRPC treats `grace=None` as no grace period.
        self._stop_task = self._stop_task or asyncio.create_task(self._server.stop(math.inf))
        while True:
            await asyncio.wait([self._stop_task], timeout=_LINGER_SECONDS)
            if self._stop_task.done() or not self._rpc_tasks:
                break
            await asyncio.wait(self._rpc_tasks)
        await self.calls.keyed_calls.wait_for_calls()

    def abort(self) -> None:
        """Fails the running calls with an error stating that the tool may have run."""
        self.abort_event.set()
        self.calls.abort()

    async def stop(self, grace: float = 0) -> None:
        """Drains for at most `grace` seconds, and then cancels the remaining RPCs."""
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(grace):
                await self.drain()
        if self._server:
            await self._server.stop(0)
        self.calls.keyed_calls.cancel_calls()
        if self._stop_task:
            await self._stop_task

    async def raise_on_abort(self) -> None:
        """Ends a stream with `UNAVAILABLE`, so that its client fails repeatable calls over."""
        await self.abort_event.wait()
        raise UnavailableError(f"The replica stopped: {ABORT_CAUSE}, and their tools may have run.")

    def reject_if_draining(self) -> None:
        if self.drain_event.is_set():
            raise UnavailableError("This replica is stopping. Try again.")

    def get_credentials(self, context: Context) -> Credentials:
        """gRPC does not identify connections, and ports are reused, so this cannot be cached."""
        if token := get_bearer_token(context):
            return Credentials(token)
        # For example `ipv4:127.0.0.1:40000` or `ipv6:%5B::1%5D:40000`.
        host, _, port = unquote(context.peer().partition(":")[2]).rpartition(":")
        client = (host.strip("[]"), int(port)) if port.isdigit() else None
        header_names = [name.encode() for name, _ in context.invocation_metadata() or ()]
        return Credentials("", Peer(client, (self._bound_ip, self.port)), header_names)

    def _bind_port(self, server: aio.Server) -> None:
        # gRPC reports no cause for a bind failure, and succeeds if any address of a name binds.
        with open_listener(self.host.strip("[]"), self.port, "choose another gRPC port") as probe:
            self._bound_ip = probe.getsockname()[0]
        address = join_address(self._bound_ip, self.port)
        try:
            if self._credentials:
                self.port = server.add_secure_port(address, self._credentials)
            else:
                self.port = server.add_insecure_port(address)
        except RuntimeError:
            raise ConfigError(f"Cannot listen on {address}. Choose another gRPC port.") from None

    async def _update_health_status(self) -> None:
        statuses = health_pb2.HealthCheckResponse
        status = statuses.SERVING if self._is_serving else statuses.NOT_SERVING
        for name in ("", *self._services):
            await self._health.set(name, status)


class _TrackedService:
    """A proxy for a servicer that adds the task of each running RPC to `tasks`."""

    def __init__(self, service: object, tasks: set[asyncio.Task[Any]]) -> None:
        self._service = service
        self._tasks = tasks

    def __getattr__(self, name: str) -> Callable[[object, Context], Awaitable[object]]:
        method, tasks = getattr(self._service, name), self._tasks

        async def handle_rpc(request: object, context: Context) -> object:
            if task := asyncio.current_task():
                tasks.add(task)
                task.add_done_callback(tasks.discard)
            return await method(request, context)

        return handle_rpc


def get_bearer_token(context: Context) -> str:
    """Returns "" without an `authorization` header, and a non-bearer value unchanged."""
    for name, value in context.invocation_metadata() or ():
        if name == "authorization":
            return parse_bearer_token(str(value)) or str(value)
    return ""


async def begin_stream(context: Context) -> None:
    """Sends the initial metadata. Call this before writing from a task that may be cancelled.

    gRPC otherwise sends it with the first write. If that write is cancelled, gRPC fails to resend
    it with the status, and the client hangs.
    """
    await context.send_initial_metadata(())


def wrap_rpc_method[Result](
    on_end: Callable[[str, str], None] | None = None,
) -> Callable[[_Handler[Result]], _Handler[Result]]:
    """Maps a `MeshError` to its status. `on_end` receives the method and status code names."""

    def decorate_method(method: _Handler[Result]) -> _Handler[Result]:
        @functools.wraps(method)
        async def handle_rpc(service: object, request: object, context: Context) -> Result:
            code = StatusCode.UNKNOWN
            try:
                response = await method(service, request, context)
                code = StatusCode.OK
                return response
            except MeshError as error:
                code = get_status_code(error)
                await abort_rpc(context, error)
            except asyncio.CancelledError, aio.BaseError:
                # The client cancelled or disconnected, or the server stopped. gRPC handles these.
                code = StatusCode.CANCELLED
                raise
            except Exception:  # error boundary: gRPC would send the exception's message
                log.exception("%s failed unexpectedly.", method.__name__)
                await abort_rpc(context, MeshError("Internal error. See the service's log."))
            finally:
                if on_end:
                    on_end(method.__name__, code.name)

        return handle_rpc

    return decorate_method
