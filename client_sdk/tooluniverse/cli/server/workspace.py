"""Serves the tools that a `ToolUniverse` has loaded, and watches the local registry."""

from dataclasses import replace
from typing import Any

from mesh_config import open_local_registry
from mesh_core.auth.authenticator import Authenticator
from mesh_core.interfaces.invoker import Invoker
from mesh_core.interfaces.registry_watcher import RegistryWatcher
from mesh_core.runtime.lifecycle import ServiceRunner
from mesh_core.service_host import get_local_address
from mesh_core.settings import Setting
from mesh_core.telemetry import logs
from tooluniverse import ToolUniverse
from tooluniverse.cli.terminal import print_stderr
lazy from invoker_service import InvokerService
lazy from invoker_service.app import install_idempotency_guard, register_held_calls
lazy from mcp_bridge import Bridge, BridgeOptions, BridgeServer


def configure_logging() -> None:
    """Logs to stderr without audit lines. These servers have no logging flags."""
    logs.configure_logging(Setting.LOG_LEVEL.read("info"), audit="off")


def load_universe(root: str | None = None, mesh: str | None = None, **filters: Any) -> ToolUniverse:
    universe = ToolUniverse(workspace=root, mesh=mesh)
    universe.load_tools(**filters, discover=False)
    return universe


async def start_stdio_server(
    runner: ServiceRunner, universe: ToolUniverse, options: BridgeOptions
) -> None:
    """Call `claim_stdio` before loading tools, so that their imports cannot write to stdout."""
    invoker, _ = _start_invoker(runner, universe, Authenticator())
    bridge = Bridge(invoker, None, _offer_tasks(options, invoker))
    runner.spawn_task(bridge.serve_stdio(compact=options.compact))
    runner.servers.append(bridge)


async def start_http_server(
    runner: ServiceRunner, universe: ToolUniverse, options: BridgeOptions, port: int
) -> None:
    authenticator = Authenticator()
    invoker, watcher = _start_invoker(runner, universe, authenticator)
    if watcher:
        await watcher.ready.wait()
    if isinstance(invoker, InvokerService) and invoker.registry:
        # Callers use the mesh's API keys, so this server must use its idempotency store.
        guard = install_idempotency_guard(invoker, invoker.registry)
        guard_watcher = RegistryWatcher(invoker.registry, guard.apply)
        runner.spawn_task(guard_watcher.run())
        await guard_watcher.ready.wait()
        await guard.start()
    bridge = Bridge(invoker, authenticator, _offer_tasks(options, invoker))
    await runner.exit_stack.enter_async_context(bridge.run())
    runner.delay_conditions.append(bridge.sessions.has_unanswered_requests)
    await runner.start_server(BridgeServer(bridge, options.host, port))
    print_stderr(f"Serving at http://{get_local_address(options.host, port)}/mcp")


def _offer_tasks(options: BridgeOptions, invoker: Invoker) -> BridgeOptions:
    """Only a mesh has a task store."""
    return replace(options, tasks=not isinstance(invoker, InvokerService))


def _start_invoker(
    runner: ServiceRunner, universe: ToolUniverse, authenticator: Authenticator
) -> tuple[Invoker, RegistryWatcher | None]:
    service = universe.as_invoker()
    if not isinstance(service, InvokerService):
        runner.exit_stack.push_async_callback(service.close)
        return service, None
    registry = service.registry = service.registry or open_local_registry()
    runner.exit_stack.push_async_callback(registry.close)
    runner.exit_stack.push_async_callback(service.close)
    watcher = RegistryWatcher(registry, authenticator.apply, service.apply)
    runner.spawn_task(watcher.run())
    register_held_calls(runner, service)
    service.start()
    return service, watcher
