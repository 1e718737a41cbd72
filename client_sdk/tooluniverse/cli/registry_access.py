"""Selects and opens the registry for admin commands."""

import asyncio
import random
from collections.abc import Awaitable, Callable
from contextlib import suppress
from functools import cache

from mesh_config import get_registry_address, open_local_registry
from mesh_core.auth.bootstrap_keys import ADMIN_KEY, SERVICE_KEY
from mesh_core.errors import ConfigError, ConflictError
from mesh_core.interfaces.registry import Registry
from mesh_core.settings import Setting
from registry_service import get_default_path
from tooluniverse.cli.mesh_target import MeshTarget, resolve_mesh
from tooluniverse.cli.terminal import print_stderr
lazy from mesh_core.rpc.registry_client import RegistryClient
lazy from registry_service import append_to_local_log
lazy from tooluniverse.runtime.node_info import find_running_node

_MAX_RETRIES = 100


@cache
def select_registry() -> MeshTarget:
    """Returns the registry to use, and prints it to stderr once. Raises `ConfigError`."""
    configured_address = get_registry_address()
    if (target := resolve_mesh(configured_address, "admin")).address:
        suffix = "" if configured_address else " (the running `tu up`)"
        print_stderr(f"Registry: {target.address}{suffix}")
        return target
    path = get_default_path().absolute()
    if Setting.DATABASE.read() not in ("", f"sqlite:///{path}"):
        raise ConfigError(
            "TOOLUNIVERSE_DATABASE is set, but no registry address is. Set TOOLUNIVERSE_REGISTRY to"
            " the host:port of a registry that serves that database, or unset"
            f" TOOLUNIVERSE_DATABASE to use the local database {path}."
        )
    print_stderr(f"Registry: the local database {path}")
    keys = [key for key in (ADMIN_KEY, SERVICE_KEY) if key.read_env_var()]
    if keys and not find_running_node():
        print_stderr(
            f"Warning: {keys[0].env_var} is set, but the local database needs no API key. To use a"
            " cluster, set TOOLUNIVERSE_REGISTRY to its registry's host:port."
        )
    return target


def _open_registry() -> Registry:
    if (target := select_registry()).address:
        return RegistryClient(target.address, target.token, target.tls)
    registry = open_local_registry()
    registry.on_applied = append_to_local_log
    return registry


def run_admin_action[T](action: Callable[[Registry], Awaitable[T]]) -> T:
    """Runs `action` on the registry, and retries it if an `if_revision` write conflicts."""

    async def run_with_retries() -> T:
        registry = _open_registry()
        try:
            for _ in range(_MAX_RETRIES):
                with suppress(ConflictError):
                    return await action(registry)
                await asyncio.sleep(random.uniform(0, 0.1))
            return await action(registry)
        finally:
            await registry.close()

    return asyncio.run(run_with_retries())


async def get_current_revision(registry: Registry) -> int:
    return (await registry.apply()).revision
