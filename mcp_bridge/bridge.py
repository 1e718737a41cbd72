"""Serves an invoker's tools over MCP, on HTTP and stdio. fastmcp is imported lazily."""

import asyncio
import contextlib
import dataclasses
from collections.abc import AsyncIterator, Awaitable, Callable, Iterable

from starlette.routing import BaseRoute, Route, Router
from starlette.types import ASGIApp, Receive, Scope, Send

from mcp_bridge.http.app import MCP_PATHS, serve_request
from mcp_bridge.http.asgi import Headers
from mcp_bridge.http.host_validation import HostValidator
from mcp_bridge.lazy_resource import LazyResource
from mcp_bridge.options import BridgeOptions
from mcp_bridge.protocol.sessions import SessionStore
from mcp_bridge.tools.list_cache import ToolListCache
from mesh_core.auth.authenticator import Authenticator
from mesh_core.interfaces.in_flight import InFlightCalls
from mesh_core.interfaces.invoker import Invoker
from mesh_core.model.principal import LOCAL, Principal
from mesh_core.runtime.http_server import HttpServer
lazy from mcp_bridge.http.rest_api import RestTools
lazy from mcp_bridge.protocol.endpoint_factory import EndpointFactory
lazy from mcp_bridge.protocol.http_endpoint import HttpEndpoint


class Bridge:
    """If `authenticator` is None, there are no API keys and `options` alone controls access."""

    def __init__(
        self,
        invoker: Invoker,
        authenticator: Authenticator | None = None,
        options: BridgeOptions | None = None,
    ) -> None:
        self.calls = InFlightCalls()
        # Mounted routes must call through this invoker, so that `abort` covers their calls.
        self.invoker = invoker = self.calls.track(invoker)
        self._options = options = options or BridgeOptions()
        authenticator = authenticator or Authenticator(key_store=None)
        self.authenticator = dataclasses.replace(
            authenticator,
            require_key=authenticator.require_key or options.requires_key,
            static_token=options.token,
            allow_private_addresses=options.private_callers,
        )
        self._validator = HostValidator(options)
        self._list_cache = ToolListCache(invoker, portable=options.portable_schemas)
        self._router = Router(redirect_slashes=False)
        self._version_watcher = LazyResource(self._list_cache.watch_versions)
        self._endpoints = LazyResource(self._open_endpoints)
        self.sessions = SessionStore(options.session_idle_timeout)
        if options.rest_routes:
            self.mount(RestTools(invoker, self._list_cache, self.authenticator).routes)

    @property
    def app(self) -> ASGIApp:
        """The ASGI app. It can be mounted, and starts on its first request if `run` is not used."""
        return self

    @property
    def routes(self) -> list[BaseRoute]:
        return [*(Route(path, self) for path in MCP_PATHS), *self._router.routes]

    def mount(self, routes: Iterable[BaseRoute]) -> None:
        """Adds `routes` behind the Host, Origin and size checks. Each must authenticate."""
        self._router.routes.extend(routes)

    @contextlib.asynccontextmanager
    async def run(self, *, preload: bool = True) -> AsyncIterator[None]:
        """Opens the HTTP endpoints for the `with` block. Stop the HTTP server before it exits.

        If `preload` is false, the time and memory to import fastmcp are deferred to the first MCP
        request.
        """
        try:
            await self._version_watcher.get()
            if preload:
                await self._endpoints.get()
            yield
        finally:
            await self.close()

    async def close(self) -> None:
        """Cancels the background tasks. The next request restarts them."""
        await self._endpoints.close()
        await self._version_watcher.close()

    async def serve_stdio(self, *, compact: bool = False, principal: Principal = LOCAL) -> None:
        """Serves until stdin closes and the calls with an idempotency key have ended.

        `protocol.stdio.claim_stdio` can be called earlier.
        """
        async with self.run(preload=False):
            factory = await asyncio.to_thread(self._create_endpoint_factory)
            try:
                await factory.serve_stdio(principal, compact=compact)
            except OSError:
                await self.calls.keyed_calls.wait_for_calls()
                raise
            await self.calls.keyed_calls.wait_for_calls()

    async def drain(self) -> None:
        """Rejects new calls and awaits in-flight calls. For stdio, which has no listener."""
        self.calls.is_accepting = False
        await self.calls.wait_for_calls()

    def abort(self) -> None:
        """Fails in-flight calls with `outcome_unknown`, and rejects new calls."""
        self.calls.abort()

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] == "lifespan":
            await Router(lifespan=lambda _: self.run())(scope, receive, send)
            return
        await self._version_watcher.get()
        await serve_request(self._validator, self._serve_mcp, self._router, scope, receive, send)

    async def _serve_mcp(
        self, path: str, scope: Scope, receive: Receive, send: Send, headers: Headers
    ) -> None:
        await (await self._endpoints.get())[path].serve(scope, receive, send, headers)

    @contextlib.asynccontextmanager
    async def _open_endpoints(self) -> AsyncIterator[dict[str, HttpEndpoint]]:
        factory = await asyncio.to_thread(self._create_endpoint_factory)
        async with factory.open_endpoints(self.authenticator) as endpoints:
            yield endpoints

    def _create_endpoint_factory(self) -> EndpointFactory:
        """The first call imports fastmcp, which is slow, so run this on a worker thread."""
        return EndpointFactory(self.invoker, self._list_cache, self.sessions, self._options)


class BridgeServer(HttpServer):
    """The HTTP server for a `Bridge`. Aborting it aborts the bridge's in-flight calls."""

    def __init__(self, bridge: Bridge, host: str, port: int, cert: str = "", key: str = "") -> None:
        super().__init__(bridge, host, port, cert, key)
        self._bridge = bridge
        # A hook to drain a tunnel, which requires this server to accept requests until it closes.
        self.before_drain: Callable[[], Awaitable[None]] | None = None

    async def drain(self) -> None:
        if self.before_drain:
            await self.before_drain()
        await super().drain()
        await self._bridge.calls.keyed_calls.wait_for_calls()

    def abort(self) -> None:
        self._bridge.abort()
