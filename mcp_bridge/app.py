"""Composes the bridge's server: the MCP endpoints, the relay for tunnel agents and the console."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, nullcontext
from dataclasses import dataclass
from functools import partial
from typing import cast

from starlette.routing import Router

from mcp_bridge.bridge import Bridge, BridgeServer
from mcp_bridge.console.console import Console
from mcp_bridge.console.sharing_api import RegistryOpener
from mcp_bridge.options import BridgeOptions
from mcp_bridge.relay import Relay
from mcp_bridge.tools.links import LinkRecordingInvoker
from mesh_core.interfaces.invoker import Invoker
from mesh_core.interfaces.registry import Registry
from mesh_core.runtime.http_server import HttpServer
from mesh_core.runtime.network import is_loopback
from mesh_core.runtime.shutdown import Drainable
from mesh_core.service_host import ServiceHost, get_local_address
lazy from mesh_core.rpc.invoker_client import InvokerClient
lazy from mesh_core.rpc.registry_client import RegistryClient


@dataclass(frozen=True, kw_only=True)
class FrontendOptions:
    port: int = 8080
    # The external URL behind a proxy.
    public_url: str | None = None
    # The URL at which invokers reach this replica's relay.
    advertise_url: str | None = None
    portable_schemas: bool = False
    # Whether the host's certificate, if any, also serves HTTP.
    https: bool = True


async def start_bridge(
    host: ServiceHost, registry_address: str, invoker_address: str, options: FrontendOptions
) -> None:
    """Starts a standalone bridge."""

    @asynccontextmanager
    async def open_registry(token: str) -> AsyncIterator[Registry]:
        client = RegistryClient(registry_address, token, host.client_tls)
        try:
            yield client
        finally:
            await client.close()

    service_key = await host.wait_for_service_key()
    registry = host.connect_registry(registry_address, service_key)
    invoker = InvokerClient(invoker_address, service_key, host.client_tls)
    host.runner.exit_stack.push_async_callback(invoker.close)
    frontend = HttpFrontend(host, registry, invoker, options, open_registry=open_registry)
    await host.watch_registry("bridge", registry, frontend.relay.apply)
    await frontend.start()


class HttpFrontend:
    """The constructor binds no port. Subscribe `relay.apply` to the registry before `start`.

    `open_registry` opens a remote registry with an admin key. Omit it for an in-process registry.
    """

    def __init__(
        self,
        host: ServiceHost,
        registry: Registry,
        invoker: Invoker,
        options: FrontendOptions,
        *,
        has_local_invoker: bool = False,
        open_registry: RegistryOpener | None = None,
    ) -> None:
        self._host, self._port = host, options.port
        auth, tls, public_url = host.authenticator, host.server_tls, options.public_url or ""
        self._tls_files = (tls.cert, tls.key) if tls and tls.cert and options.https else ()
        has_tls = bool(self._tls_files)
        scheme = "https" if has_tls else "http"
        listen_url = f"{scheme}://{get_local_address(host.address, options.port)}"
        self.url = (public_url or listen_url).rstrip("/")
        bridge_options = BridgeOptions(
            host=host.address,
            public_url=public_url,
            portable_schemas=options.portable_schemas,
            tasks=True,
        )
        if not has_local_invoker:
            invoker = cast(Invoker, LinkRecordingInvoker(invoker))
        self.bridge = Bridge(invoker, auth, bridge_options)
        invoker = self.bridge.invoker
        self._has_local_invoker = has_local_invoker
        invokers_are_local = has_local_invoker or is_loopback(host.address)
        # The certificate does not cover loopback, so local invokers get a plain HTTP port.
        self._needs_plain_port = invokers_are_local and has_tls and not options.advertise_url
        # With a wildcard host, remote invokers get this address only from --advertise-url.
        is_wildcard = host.address in ("0.0.0.0", "::")
        is_url_known = not self._needs_plain_port and (invokers_are_local or not is_wildcard)
        relay_url = options.advertise_url or (listen_url if is_url_known else "")
        self.relay = Relay(registry, invoker, auth, advertise_url=relay_url, public_url=self.url)
        open_registry = open_registry or (lambda _token: nullcontext(registry))
        self.console = Console(self.relay.sharing_index, invoker, auth, open_registry)
        self.bridge.mount([*self.relay.routes, *self.console.routes])

    async def start(self) -> None:
        runner, exit_stack = self._host.runner, self._host.runner.exit_stack
        # `tu up` may never have an MCP client, so it imports fastmcp lazily. A bridge preloads it.
        await exit_stack.enter_async_context(self.bridge.run(preload=not self._has_local_invoker))
        if self._needs_plain_port:
            plain_server = HttpServer(Router([self.relay.endpoint_route]), "127.0.0.1", 0)
            await plain_server.start()
            exit_stack.push_async_callback(plain_server.stop, 1.0)
            self.relay.set_advertise_url(f"http://127.0.0.1:{plain_server.port}")
        await exit_stack.enter_async_context(self.relay.run())
        bridge_server = BridgeServer(self.bridge, self._host.address, self._port, *self._tls_files)
        bridge_server.before_drain = partial(self._drain_tunnels, list(runner.servers))
        # A response to an input request needs the listener, unless there is another replica.
        runner.delay_conditions.append(self.bridge.sessions.has_unanswered_requests)
        await runner.start_server(bridge_server)

    async def _drain_tunnels(self, other_servers: list[Drainable]) -> None:
        if self._has_local_invoker and self.relay.has_tunnels:
            # An accepted call may still be queued for a tunnel that only this bridge serves.
            drains = (server.drain() for server in other_servers)
            await asyncio.gather(self.bridge.calls.wait_for_calls(), *drains)
        await self.relay.drain()
