"""Composes the apps of the registry, the invoker and the bridge in one process, for `tu up`."""

from collections.abc import Sequence

from invoker_service import LocalTool
from invoker_service.app import create_invoker, open_redis_stores, serve_invoker
from mcp_bridge.app import FrontendOptions, HttpFrontend
from mesh_config import ConfigBundle, apply_bundle
from mesh_core.service_host import ServiceHost
from registry_service import RegistryService, Writer, ensure_keys
from registry_service.app import serve_registry


async def start_single_node(
    host: ServiceHost,
    registry: RegistryService,
    bundle: ConfigBundle,
    local_tools: Sequence[LocalTool],
    *,
    grpc_port: int,
    redis_url: str | None,
    options: FrontendOptions,
) -> tuple[HttpFrontend, str]:
    """Applies `bundle` and starts the servers. Returns the frontend and the admin key."""
    admin_key, service_key = await ensure_keys(registry)
    invoker = create_invoker(host.runner, registry, service_key, await open_redis_stores(redis_url))
    invoker.update_overlay(local=local_tools)
    frontend = HttpFrontend(host, registry, invoker, options, has_local_invoker=True)
    rpc_server = host.create_rpc_server(grpc_port)
    await apply_bundle(registry.bind_writer(Writer.STARTUP), bundle, remote=False)
    retirement = serve_registry(host, rpc_server, registry, service_key)
    listeners = frontend.relay.apply, retirement.apply
    await serve_invoker(
        host, rpc_server, invoker, registry, *listeners, is_only_invoker=not redis_url
    )
    await frontend.start()
    return frontend, admin_key
