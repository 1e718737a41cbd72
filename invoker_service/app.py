"""Composes the invoker's server: its stores, telemetry, idempotency guard and gRPC service."""

from collections.abc import Callable
from typing import Any, cast

from invoker_service.service import InvokerService
from invoker_service.state import CacheStore, IdentifiedIdempotencyStore, PolicyStores
from invoker_service.state.idempotency_guard import IdempotencyGuard
from invoker_service.state.tasks import LEASE_SECONDS
from invoker_service.telemetry import Telemetry
from mesh_core.auth.authenticator import Authenticator
from mesh_core.errors import ConfigError
from mesh_core.interfaces.registry import ChangeSet, Registry
from mesh_core.runtime.lifecycle import ServiceRunner
from mesh_core.service_host import ServiceHost
from mesh_core.telemetry import alerts, metrics
lazy from invoker_service.detached.owned_task import TaskEnvironment
lazy from invoker_service.detached.task_access import TaskAccess
lazy from invoker_service.detached.task_drain import TaskDrain
lazy from invoker_service.detached.task_lease import TaskLease
lazy from invoker_service.detached.task_recovery import TaskRecovery
lazy from invoker_service.detached.task_runner import TaskRunner
lazy from invoker_service.detached.tasks import TaskService
lazy from invoker_service.rpc.servicer import add_invoker
lazy from mesh_core.rpc.server import RpcServer


async def start_invoker(
    host: ServiceHost, registry_address: str, grpc_port: int, redis_url: str | None
) -> None:
    """Starts a standalone invoker."""
    service_key = await host.wait_for_service_key()
    registry = host.connect_registry(registry_address, service_key)
    invoker = create_invoker(host.runner, registry, service_key, await open_redis_stores(redis_url))
    await serve_invoker(host, host.create_rpc_server(grpc_port), invoker, registry)


def create_invoker(
    runner: ServiceRunner,
    registry: Registry | None = None,
    service_key: str = "",
    stores: PolicyStores[CacheStore] | None = None,
) -> InvokerService:
    """Returns a started invoker with telemetry, which `runner` closes."""
    telemetry = Telemetry()
    invoker = InvokerService(registry, stores, telemetry, service_key)
    telemetry.register_gauges(invoker)
    runner.exit_stack.push_async_callback(invoker.close)
    register_held_calls(runner, invoker)
    invoker.start()
    return invoker


def register_held_calls(runner: ServiceRunner, invoker: InvokerService) -> None:
    """Lets the calls that wait for input delay the drain, and keeps them from blocking it."""
    runner.delay_conditions.append(invoker.held_calls.is_waiting_for_input)
    runner.servers.append(invoker.held_calls)


async def serve_invoker(
    host: ServiceHost,
    rpc_server: RpcServer,
    invoker: InvokerService,
    registry: Registry,
    *listeners: Callable[[ChangeSet], None],
    is_only_invoker: bool = False,
) -> None:
    """Starts `rpc_server` once the config is loaded. `listeners` share the registry watch."""
    guard = install_idempotency_guard(invoker, registry)
    await host.watch_registry("invoker", registry, invoker.apply, guard.apply, *listeners)
    await guard.start()
    task_runner = await start_tasks(invoker, guard, host.authenticator)
    host.runner.servers.append(TaskDrain(task_runner, can_receive_input=not is_only_invoker))
    add_invoker(rpc_server, invoker, host.authenticator)
    await host.runner.start_server(rpc_server)


async def start_tasks(
    invoker: InvokerService,
    guard: IdempotencyGuard,
    authenticator: Authenticator,
    lease_seconds: float = LEASE_SECONDS,
) -> TaskRunner:
    """Call once the config and the API keys are loaded, since recovered tasks need both."""
    store, snapshot = invoker.stores.open_task_store(guard.record_use), invoker.snapshot
    authorize_task = TaskAccess(authenticator, snapshot).authorize_task
    lease = TaskLease(store, lease_seconds)
    environment = TaskEnvironment(lease, invoker.run_call, authorize_task, snapshot.find_tool)
    runner = TaskRunner(store, environment, invoker.observer)
    tasks = TaskService(store, runner, snapshot.find_tool, guard.check_lease, invoker.observer)
    invoker.tasks, invoker.held_calls.adopt_call = tasks, tasks.adopt_call
    await runner.start(TaskRecovery(store, lease, runner, guard.check_lease).run)
    return runner


def install_idempotency_guard(invoker: InvokerService, registry: Registry) -> IdempotencyGuard:
    """Call before the invoker's first call. Start the guard once it is watching `registry`."""
    store = cast(IdentifiedIdempotencyStore, invoker.stores.idempotency)
    invoker.stores.idempotency = guard = IdempotencyGuard(store, registry)
    alerts.register_alert(metrics.IDEMPOTENCY_UNAVAILABLE, "invoker", guard.get_alert)
    return guard


async def open_redis_stores(url: str | None) -> PolicyStores[Any] | None:
    if not url:
        return None
    try:
        from invoker_service.state.redis import create_redis_stores
    except ImportError:
        raise ConfigError("--redis requires the `redis` extra. Install that extra.") from None
    stores = create_redis_stores(url)
    try:
        await stores.connection.check_topology()
    except ConfigError:
        await stores.close()
        raise
    return stores
