"""`tu up`, and the three commands that each run one of a cluster's services."""

import sys
from collections.abc import Awaitable, Callable
from dataclasses import asdict
from pathlib import Path

from mesh_core.auth.authenticator import Authenticator
from mesh_core.runtime.lifecycle import ServiceRunner
from mesh_core.runtime.network import is_loopback
from mesh_core.service_host import ServiceHost, get_local_address
from mesh_core.telemetry import logs, tracing
from tooluniverse.cli.server import flags, network
from tooluniverse.cli.server.flags import BridgeFlags, ServerFlags
from tooluniverse.cli.terminal import print_stderr, print_stdout
from tooluniverse.runtime.environment import read_dotenv
lazy from invoker_service.app import start_invoker
lazy from mcp_bridge.app import FrontendOptions, start_bridge
lazy from mesh_config import open_local_registry, read_configs
lazy from registry_service import RegistryService
lazy from registry_service.app import start_registry
lazy from tooluniverse.authoring.tool_discovery import load_python_files
lazy from tooluniverse.cli.server.banner import format_banner
lazy from tooluniverse.cli.server.single_node import start_single_node
lazy from tooluniverse.runtime.node_info import NodeInfo, publish_node_info


def run_mesh(
    *files: Path,
    grpc_port: flags.GrpcPort = 50051,
    database: flags.Database = None,
    redis: flags.Redis = None,
    server: ServerFlags = flags.DEFAULT_SERVER_FLAGS,
    http: BridgeFlags = flags.DEFAULT_BRIDGE_FLAGS,
) -> None:
    """Run the registry, the invoker and the bridge in one process.

    Args:
        files: Config files to apply first, and Python files whose tools to serve.
    """
    ports = {"--port": http.port, "--grpc-port": grpc_port}
    host = _create_host("mesh", server, ports, http.public_url)
    scripts = [path for path in files if path.suffix.lower() == ".py"]
    bundle = read_configs([path for path in files if path not in scripts])
    tools = load_python_files(scripts) if scripts else []
    for message in bundle.notes:
        print_stderr(message)

    async def start_node() -> None:
        registry, options = _open_registry(host, database), FrontendOptions(**asdict(http))
        frontend, admin_key = await start_single_node(
            host, registry, bundle, tools, grpc_port=grpc_port, redis_url=redis, options=options
        )
        address = get_local_address(server.host, grpc_port)
        tls = network.build_local_client_tls(server)
        node_info = NodeInfo(address, tls, has_own_database=bool(database))
        host.runner.exit_stack.enter_context(publish_node_info(node_info))
        # A non-terminal stdout may be a collected log, whose readers could sign in as admin.
        url, is_logged, link = frontend.url, not sys.stdout.isatty(), ""
        if not (is_logged and _is_exposed(server, http.public_url)):
            link = frontend.console.create_sign_in_link(url, admin_key, is_logged=is_logged)
        configs, needs_key = [tool.config for tool in tools], host.authenticator.requires_key
        print_stdout(format_banner(url, address, link, configs, needs_key=needs_key))

    _run_host(host, server, start_node)


def run_registry(
    *,
    grpc_port: flags.GrpcPort = 50051,
    database: flags.Database = None,
    server: ServerFlags = flags.DEFAULT_SERVER_FLAGS,
) -> None:
    """Store upstreams, tools and API keys, and stream their changes."""
    host = _create_host("registry", server, {"--grpc-port": grpc_port})
    _run_host(host, server, lambda: start_registry(host, _open_registry(host, database), grpc_port))


def run_invoker(
    *,
    registry: flags.RegistryAddress,
    grpc_port: flags.GrpcPort = 50051,
    redis: flags.Redis = None,
    server: ServerFlags = flags.DEFAULT_SERVER_FLAGS,
) -> None:
    """Execute tool calls. Ready once the config is loaded from the registry."""
    host = _create_host("invoker", server, {"--grpc-port": grpc_port})
    _run_host(host, server, lambda: start_invoker(host, registry, grpc_port, redis))


def run_bridge(
    *,
    invoker: flags.InvokerAddress,
    registry: flags.RegistryAddress,
    server: ServerFlags = flags.DEFAULT_SERVER_FLAGS,
    http: BridgeFlags = flags.DEFAULT_BRIDGE_FLAGS,
) -> None:
    """Serve the invokers' tools over MCP. Ready once the registry's API keys are loaded."""
    host = _create_host("bridge", server, {"--port": http.port}, http.public_url)
    options = FrontendOptions(**asdict(http))
    _run_host(host, server, lambda: start_bridge(host, registry, invoker, options))


def _create_host(
    service: str, server: ServerFlags, ports: dict[str, int], public_url: str | None = None
) -> ServiceHost:
    """Validates the flags, and configures logging and tracing."""
    network.check_exposure(server)
    network.check_ports(server.host, ports | {"--ops-port": server.ops_port})
    read_dotenv(None)
    default_format = "text" if service == "mesh" and sys.stderr.isatty() else "json"
    is_json = (server.log_format or default_format) == "json"
    logs.configure_logging(server.log_level, json=is_json, audit=server.audit)
    tracing.configure_tracing(f"tooluniverse-{service}")
    require_key = server.require_key or _is_exposed(server, public_url)
    return ServiceHost(
        runner=ServiceRunner(server.shutdown_delay, server.drain_timeout),
        authenticator=Authenticator(require_key=require_key),
        address=server.host,
        server_tls=network.build_server_tls(server),
        client_tls=network.build_client_tls(server),
    )


def _run_host(host: ServiceHost, server: ServerFlags, start: Callable[[], Awaitable[None]]) -> None:
    async def start_components() -> None:
        await host.start_ops_server(server.ops_port)
        await start()

    host.runner.run(start_components)


def _is_exposed(server: ServerFlags, public_url: str | None) -> bool:
    """Returns whether the server is reachable from other hosts."""
    return bool(public_url) or not is_loopback(server.host)


def _open_registry(host: ServiceHost, database: str | None) -> RegistryService:
    registry = RegistryService(database) if database else open_local_registry()
    host.runner.exit_stack.push_async_callback(registry.close)
    return registry
