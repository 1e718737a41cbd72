"""State shared by one process's services: the API keys, the ops server and one registry watch."""

import asyncio
import logging
from dataclasses import dataclass, field

from mesh_core.auth.authenticator import Authenticator
from mesh_core.auth.bootstrap_keys import SERVICE_KEY
from mesh_core.errors import ConfigError
from mesh_core.interfaces.registry import Registry
from mesh_core.interfaces.registry_watcher import Listener, RegistryWatcher
from mesh_core.rpc.tls import TlsConfig
from mesh_core.runtime.lifecycle import ServiceRunner
from mesh_core.runtime.network import is_loopback, join_address
from mesh_core.telemetry import alerts, metrics
lazy from mesh_core.rpc.registry_client import RegistryClient
lazy from mesh_core.rpc.server import RpcServer
lazy from mesh_core.telemetry.ops_server import OpsServer

log = logging.getLogger(__name__)

_KEY_POLL_INTERVAL_SECONDS = 0.1


@dataclass(frozen=True, kw_only=True)
class ServiceHost:
    runner: ServiceRunner = field(default_factory=ServiceRunner)
    authenticator: Authenticator = field(default_factory=Authenticator)
    # The address that every server of the process listens on.
    address: str = "127.0.0.1"
    server_tls: TlsConfig | None = None
    # For connections to the other services.
    client_tls: TlsConfig | None = None

    async def start_ops_server(self, port: int) -> None:
        server = OpsServer(self.address, port, lambda: self.runner.ready)
        await server.start()
        self.runner.exit_stack.push_async_callback(server.stop)

    def create_rpc_server(self, port: int) -> RpcServer:
        server = RpcServer(self.address, port, self.server_tls)
        self.runner.readiness_listeners.append(server.set_serving)
        return server

    async def wait_for_service_key(self) -> str:
        """On loopback, waits for a registry to write the key to the shared data directory."""
        path, env_var = SERVICE_KEY.path, SERVICE_KEY.env_var
        if not SERVICE_KEY.read_token():
            if not is_loopback(self.address):
                raise ConfigError(f"Set {env_var} to the registry's service key.")
            log.warning("Waiting for a registry to write %s. Or set %s.", path, env_var)
        while not (service_key := SERVICE_KEY.read_token()):
            await asyncio.sleep(_KEY_POLL_INTERVAL_SECONDS)
        return service_key

    def connect_registry(self, address: str, service_key: str) -> RegistryClient:
        client = RegistryClient(address, service_key, self.client_tls)
        self.runner.exit_stack.push_async_callback(client.close)
        return client

    async def watch_registry(self, service: str, registry: Registry, *listeners: Listener) -> None:
        """Passes changes to `authenticator`, then `listeners`. Returns after the first config."""
        watcher = RegistryWatcher(registry, self.authenticator.apply, *listeners)
        if service != "registry":
            metrics.register_revision(service, lambda: watcher.revision)
            metrics.register_dependency(service, "registry", lambda: watcher.connected)
        alerts.register_alert(metrics.CONFIG_RETAINED, service, lambda: watcher.alert)
        self.runner.spawn_task(watcher.run())
        await watcher.ready.wait()


def get_local_address(host: str, port: int) -> str:
    """Returns the address at which local clients reach a server that listens on `host`."""
    return join_address({"0.0.0.0": "127.0.0.1", "::": "::1"}.get(host, host), port)
