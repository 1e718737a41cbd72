"""Accepts tunnels from agents, and exposes each to invokers as an ordinary MCP endpoint."""

import asyncio
import contextlib
import functools
import hmac
import secrets
from collections import defaultdict
from collections.abc import AsyncIterator

import msgspec
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import BaseRoute, WebSocketRoute
from starlette.websockets import WebSocket, WebSocketDisconnect

from mcp_bridge.http import json_api
from mcp_bridge.http.json_api import build_route, get_token_credentials, read_json
from mcp_bridge.relay.leases import LEASE_SECONDS, LeaseRenewer
from mcp_bridge.relay.name_reservations import NameReservations
from mcp_bridge.relay.platform_api import PlatformApi
from mcp_bridge.relay.tunnel import Tunnel, TunnelThrottle
from mcp_bridge.relay.tunnel_response import TunnelResponse, build_undelivered_response
from mesh_core.auth.authenticator import Authenticator, Credentials
from mesh_core.encoding.jsonio import encode
from mesh_core.errors import ConfigError, ConflictError, MeshError, UnavailableError
from mesh_core.interfaces.invoker import Invoker
from mesh_core.interfaces.registry import ChangeSet, Registry
from mesh_core.model.principal import Principal, Role
from mesh_core.model.upstream import check_url
from mesh_core.sharing.index import SharingIndex
from mesh_core.sharing.tunnel import EVICTED_CLOSE_CODE, PREFLIGHT_PATH, SUBPROTOCOL, TUNNEL_PATH
from mesh_core.telemetry import logs

ENDPOINTS_PATH = "/relay/endpoints/"
MAX_TUNNELS_PER_KEY = 256
# The time for an agent to reconnect to another bridge. After it, the tunnel closes once idle.
RECONNECT_TIMEOUT_SECONDS = 15.0


class _PreflightRequest(msgspec.Struct):
    name: str = ""


class Relay:
    """`advertise_url` is this process's address for invokers; `public_url` is that for users.

    Without `advertise_url`, the relay accepts no tunnels but still serves published tools.
    """

    def __init__(
        self,
        registry: Registry,
        invoker: Invoker,
        authenticator: Authenticator,
        *,
        advertise_url: str = "",
        public_url: str = "",
        lease_seconds: float = LEASE_SECONDS,
    ) -> None:
        self.sharing_index = SharingIndex()
        self._authenticator = authenticator
        self._reservations = NameReservations(registry, self.sharing_index)
        site = public_url or advertise_url
        self._leases = LeaseRenewer(registry, self.sharing_index, site, lease_seconds)
        self._tunnels: dict[str, Tunnel] = {}
        self._throttles: defaultdict[str, TunnelThrottle] = defaultdict(TunnelThrottle)
        self._salt = secrets.token_bytes(16)
        self._is_draining = False
        path = ENDPOINTS_PATH + "{tunnel}"
        # The only route that invokers use.
        self.endpoint_route = build_route(path, self._proxy_request, "GET", "POST", "DELETE")
        self.routes: list[BaseRoute] = [
            WebSocketRoute(TUNNEL_PATH, self._serve_tunnel),
            build_route(PREFLIGHT_PATH, self._handle_preflight, "POST"),
            self.endpoint_route,
            *PlatformApi(self.sharing_index, invoker, authenticator).routes,
        ]
        if advertise_url:
            self.set_advertise_url(advertise_url)

    def set_advertise_url(self, url: str) -> None:
        """Sets `advertise_url` after the port is bound. Call it before `run`."""
        check_url(url)
        self._leases.base_url = url.rstrip("/") + ENDPOINTS_PATH

    def apply(self, changes: ChangeSet) -> None:
        """A `RegistryWatcher` listener. Register it after `Authenticator.apply`."""
        self.sharing_index.apply(changes)
        for tunnel in self._tunnels.values():
            if reason := self._get_eviction_reason(tunnel):
                tunnel.close(EVICTED_CLOSE_CODE, reason)
                self._release_lease(tunnel)
        self._leases.apply(changes)

    @contextlib.asynccontextmanager
    async def run(self) -> AsyncIterator[None]:
        """Renews this bridge's leases and deletes expired ones, during the `with` block."""
        task = asyncio.create_task(self._leases.run())
        try:
            yield
        finally:
            task.cancel()
            await asyncio.wait([task])
            for tunnel in self._tunnels.values():
                tunnel.close()
                self._release_lease(tunnel)
            await self._leases.flush()

    @property
    def has_tunnels(self) -> bool:
        return bool(self._tunnels)

    async def drain(self) -> None:
        """Signals agents to move to other bridges, and waits for their calls here to finish."""
        self._is_draining = True
        tunnels = list(self._tunnels.values())
        for tunnel in tunnels:
            tunnel.multiplexer.drain()
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(RECONNECT_TIMEOUT_SECONDS):
                for tunnel in tunnels:
                    await tunnel.multiplexer.draining.wait()
        for tunnel in tunnels:
            tunnel.multiplexer.draining.set()
        for tunnel in tunnels:
            await tunnel.close_event.wait()

    async def _handle_preflight(self, request: Request) -> Response:
        principal = await self._authenticate_agent(get_token_credentials(request))
        if name := (await read_json(request, _PreflightRequest)).name:
            await self._reservations.check_name(name, principal)
        return json_api.build_response({"ok": True})

    async def _proxy_request(self, request: Request) -> Response:
        await self._authenticator.authenticate(get_token_credentials(request), [Role.SERVICE])
        if tunnel := self._tunnels.get(request.path_params["tunnel"]):
            return TunnelResponse(tunnel, request)
        return build_undelivered_response()

    async def _serve_tunnel(self, socket: WebSocket) -> None:
        try:
            tunnel = await self._authorize_tunnel(socket)
        except MeshError as error:
            await socket.send_denial_response(json_api.build_error_response(error))
            return
        if old_tunnel := self._tunnels.get(tunnel.id):
            old_tunnel.close()
        self._tunnels[tunnel.id] = tunnel
        self._leases.acquire(tunnel.id, tunnel.computer)
        drain_task = asyncio.create_task(self._close_after_drain(tunnel))
        try:
            # An agent closes its old tunnel once this one is accepted, so write the lease first.
            await self._leases.flush()
            with contextlib.suppress(WebSocketDisconnect, OSError):
                await socket.accept(SUBPROTOCOL)
                await tunnel.run(socket, self._throttles[tunnel.principal.name])
        finally:
            drain_task.cancel()
            tunnel.close()
            self._release_lease(tunnel)
            if self._tunnels.get(tunnel.id) is tunnel:
                del self._tunnels[tunnel.id]

    async def _authorize_tunnel(self, socket: WebSocket) -> Tunnel:
        credentials = get_token_credentials(socket)
        principal = await self._authenticate_agent(credentials)
        if SUBPROTOCOL not in socket.scope["subprotocols"]:
            raise ConfigError(f"Subprotocol {SUBPROTOCOL} is required. Use the mesh's `tu`.")
        name, instance = (socket.query_params.get(key, "") for key in ("name", "instance"))
        tunnel_id = self._compute_tunnel_id(principal, name, instance)
        tunnel = Tunnel(tunnel_id, name, principal, credentials)
        log_share = functools.partial(logs.log_audit_event, "share", principal=principal.name)
        try:
            tunnel.reserved_revision = await self._reservations.reserve(name, principal)
            self._check_can_accept(tunnel)
        except ConfigError, ConflictError:
            log_share(outcome="refused", name=name[:200])
            raise
        log_share(outcome="ok", name=name)
        return tunnel

    def _compute_tunnel_id(self, principal: Principal, name: str, instance: str) -> str:
        """Returns an id that is stable until this process or the agent restarts.

        So an agent that reconnects during a registry outage keeps the URL in its lease. After a
        restart the URL is new, so no circuit breaker is still open from the outage.
        """
        return hmac.digest(self._salt, encode([principal.id, name, instance]), "sha256")[:8].hex()

    async def _authenticate_agent(self, credentials: Credentials) -> Principal:
        principal = await self._authenticator.authenticate(credentials, [Role.COMPUTER])
        if not self._leases.base_url:
            hint = "An admin must start it with --advertise-url."
            raise ConfigError(f"This bridge has no URL at which invokers can reach it. {hint}")
        return principal

    def _check_can_accept(self, new_tunnel: Tunnel) -> None:
        if self._is_draining:
            raise UnavailableError("This bridge is shutting down.")
        if reason := self._get_eviction_reason(new_tunnel):
            raise ConflictError(reason)
        owners = [t.principal.name for t in self._tunnels.values() if t.id != new_tunnel.id]
        if owners.count(new_tunnel.principal.name) >= MAX_TUNNELS_PER_KEY:
            cause = f"This API key has reached its limit of {MAX_TUNNELS_PER_KEY} tunnels."
            raise ConflictError(f"{cause} Use a different API key.")

    def _release_lease(self, tunnel: Tunnel) -> None:
        """Does nothing if the agent has reconnected, and the lease belongs to its new tunnel."""
        if self._tunnels.get(tunnel.id) is tunnel:
            self._leases.release(tunnel.id)

    async def _close_after_drain(self, tunnel: Tunnel) -> None:
        await tunnel.multiplexer.draining.wait()
        self._release_lease(tunnel)
        await tunnel.wait_until_idle()
        tunnel.close()

    def _get_eviction_reason(self, tunnel: Tunnel) -> str:
        """Returns why `tunnel` must close, short enough for a close frame, or an empty string."""
        try:
            principal = self._authenticator.reauthenticate(tunnel.credentials, [Role.COMPUTER])
        except MeshError:
            return "The computer key was revoked. Request a new one from the mesh's admin."
        computer = self.sharing_index.computers.get(tunnel.computer)
        is_owner = computer is not None and computer.owner == principal.name
        if not is_owner and self.sharing_index.revision >= tunnel.reserved_revision:
            return "An admin removed this computer from the mesh."
        return ""
