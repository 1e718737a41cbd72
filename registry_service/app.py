"""Composes the registry's server: the gRPC service and the retirement of old service keys."""

from mesh_core.auth.api_keys import hash_token
from mesh_core.rpc.server import RpcServer
from mesh_core.service_host import ServiceHost
from registry_service.bootstrap import ensure_keys
from registry_service.key_retirement import KeyRetirement
from registry_service.rpc import add_registry
from registry_service.service import RegistryService


async def start_registry(host: ServiceHost, registry: RegistryService, grpc_port: int) -> None:
    """Starts a standalone registry."""
    _, service_key = await ensure_keys(registry)
    rpc_server = host.create_rpc_server(grpc_port)
    retirement = serve_registry(host, rpc_server, registry, service_key)
    await host.watch_registry("registry", registry, retirement.apply)
    await host.runner.start_server(rpc_server)


def serve_registry(
    host: ServiceHost, rpc_server: RpcServer, registry: RegistryService, service_key: str
) -> KeyRetirement:
    """The caller must subscribe the returned `KeyRetirement` to the changes of `registry`."""
    watch_counts = add_registry(rpc_server, registry, host.authenticator)
    # The registry uses its own service key for as long as it runs.
    watch_counts[hash_token(service_key)] += 1
    retirement = KeyRetirement(registry, lambda digest: watch_counts[digest] > 0)
    host.runner.spawn_task(retirement.run())
    return retirement
