"""`SMCP`: an MCP server for Python functions, standalone or mounted in an ASGI app."""

import asyncio
import signal
import time
from collections.abc import Callable
from contextlib import suppress
from functools import cached_property
from typing import Any, Unpack, overload

lazy from starlette.types import ASGIApp

from invoker_service import InvokerService, LocalTool, Telemetry
from mesh_core.errors import ConfigError
from mesh_core.runtime.asyncio_tasks import run_until_first_completes
from mesh_core.runtime.file_descriptors import raise_descriptor_limit
from mesh_core.runtime.shutdown import INTERRUPT_DRAIN_TIMEOUT, GracefulShutdown
from mesh_core.settings import Setting
from mesh_core.telemetry import tracing
from tooluniverse.authoring.functions import ToolOptions, declare_function
from tooluniverse.runtime import event_loop
lazy from mcp_bridge import Bridge, BridgeOptions, BridgeServer

HostList = tuple[str, ...] | list[str]
_POLL_INTERVAL_SECONDS = 0.1

# The instances that are serving HTTP.
_running_instances: set[SMCP] = set()


class SMCP:
    """An MCP server that serves only the tools added to it.

    With a `token`, which defaults to `TOOLUNIVERSE_API_TOKEN`, every request must include it.
    Without one, it serves this OS user and other hosts with a private address, under an IP address,
    a local name or one of `allowed_hosts`, and rejects requests that a proxy forwarded.
    """

    def __init__(
        self, name: str | None = None, *, token: str | None = None, allowed_hosts: HostList = ()
    ) -> None:
        self.name = name or "tooluniverse"
        self._token = token
        self._allowed_hosts = tuple(allowed_hosts)
        self._service = InvokerService(observer=Telemetry())
        self._tool_names: set[str] = set()
        self._server: BridgeServer | None = None

    @overload
    def tool[F: Callable[..., Any]](self, name: F) -> F: ...
    @overload
    def tool[F: Callable[..., Any]](
        self, name: str | None = None, **options: Unpack[ToolOptions]
    ) -> Callable[[F], F]: ...
    def tool[F: Callable[..., Any]](
        self, name: F | str | None = None, **options: Unpack[ToolOptions]
    ) -> F | Callable[[F], F]:
        """Registers a function with the options of `@remote_tool`, and returns it unchanged."""
        if callable(name):
            return self.tool(None, **options)(name)

        def add_function(function: F) -> F:
            declaration = declare_function(function, name, options)
            if declaration.name in self._tool_names:
                raise ValueError(f"This server already has a tool named {declaration.name!r}.")
            self.add(declaration.build())
            return function

        return add_function

    def add(self, tool: LocalTool) -> None:
        self._service.update_overlay(local=[tool])
        self._tool_names.add(tool.config["name"])

    @property
    def app(self) -> ASGIApp:
        """The ASGI app that serves `/mcp`, `GET /mcp/tools` and `POST /mcp/tools/NAME`."""
        return self._bridge

    @cached_property
    def _bridge(self) -> Bridge:
        tracing.configure_tracing(self.name)
        token = Setting.API_TOKEN.read() if self._token is None else self._token
        options = BridgeOptions(
            name=self.name,
            # The parent app chooses the bind address, so assume all interfaces.
            host="0.0.0.0",
            private_callers=True,
            token=token,
            allowed_hosts=self._allowed_hosts,
            rest_routes=True,
        )
        return Bridge(self._service, None, options)

    def start(self, host: str = "127.0.0.1", port: int = 8000) -> None:
        """Serves HTTP in the background. Raises `ConfigError` if `port` is in use."""
        if self._server is None:
            raise_descriptor_limit()
            server = BridgeServer(self._bridge, host, port)
            event_loop.run_blocking(server.start())
            self._server = server
            _running_instances.add(self)

    def stop(self) -> None:
        """Drains in-flight calls for one second, then fails the remaining ones."""
        _stop_servers([self], GracefulShutdown(drain_timeout=INTERRUPT_DRAIN_TIMEOUT))

    def run(self, transport: str = "http", host: str = "127.0.0.1", port: int = 8000) -> None:
        """Serves `http` until Ctrl-C, or `stdio` until EOF on stdin.

        On SIGTERM it drains accepted calls, and then raises `SystemExit`.
        """
        if transport not in ("http", "streamable-http", "stdio"):
            raise ConfigError(f"transport must be http or stdio, not {transport!r}.")
        shutdown = GracefulShutdown()
        with suppress(KeyboardInterrupt), shutdown.install_missing_handlers():
            if transport == "stdio":
                asyncio.run(self._serve_stdio(shutdown))
            else:
                self.start(host, port)
                while self._server and not shutdown.signals:
                    time.sleep(_POLL_INTERVAL_SECONDS)
            # SIGTERM terminates the process, so also stop the servers on its other ports.
            is_exiting = signal.SIGTERM in shutdown.signals
            _stop_servers(list(_running_instances) if is_exiting else [self], shutdown)
        self.stop()
        if signal.SIGTERM in shutdown.signals:
            raise SystemExit(0)

    run_simple = run

    async def _serve_stdio(self, shutdown: GracefulShutdown) -> None:
        async def drain_on_signal() -> None:
            while not shutdown.signals:
                await asyncio.sleep(_POLL_INTERVAL_SECONDS)
            await shutdown.drain([self._bridge])

        try:
            await run_until_first_completes(self._bridge.serve_stdio(), drain_on_signal())
        finally:
            self._bridge.calls.is_accepting = True


def _stop_servers(instances: list[SMCP], shutdown: GracefulShutdown) -> None:
    servers = {instance: instance._server for instance in instances if instance._server}
    for instance in servers:
        instance._server = None
        _running_instances.discard(instance)

    async def stop_all() -> None:
        await shutdown.drain(list(servers.values()))
        for instance, server in servers.items():
            await server.stop()
            await instance._bridge.close()
            # Accept calls again: the instance can be restarted, and may also be mounted.
            instance._bridge.calls.is_accepting = True

    if servers:
        event_loop.run_blocking(stop_all())
