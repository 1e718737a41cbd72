"""Reserves each computer name for one API key."""

import asyncio

import msgspec

from mesh_core.encoding.jsonio import encode
from mesh_core.errors import ConfigError, ConflictError
from mesh_core.interfaces.registry import Kind, Record, Registry
from mesh_core.model.principal import Principal
from mesh_core.model.upstream import UpstreamSpec
from mesh_core.sharing.index import SharingIndex
from mesh_core.sharing.publication import PUBLISHED_PREFIX

MAX_NAME_LENGTH = 64
# With the tool limit per computer, this keeps one API key far below the mesh's tool limit.
MAX_NAMES_PER_KEY = 16


class NameReservations:
    def __init__(self, registry: Registry, sharing_index: SharingIndex) -> None:
        self._registry = registry
        self._sharing_index = sharing_index
        self._lock = asyncio.Lock()

    async def reserve(self, name: str, principal: Principal) -> int:
        """Reserves `name` for `principal`, and returns a revision that includes the reservation.

        An existing reservation is not rewritten, since an admin may have added a policy to it. That
        case does not access the registry, so an agent can reconnect during a registry outage.
        """
        computer = self._sharing_index.computers.get(name)
        if computer and computer.owner == principal.name:
            return self._sharing_index.revision
        async with self._lock:
            if record := await self.check_name(name, principal):
                return record.revision
            spec = encode(UpstreamSpec(name, owner=principal.name))
            return (await self._registry.apply([Record(Kind.UPSTREAM, name, spec)])).revision

    async def check_name(self, name: str, principal: Principal) -> Record | None:
        """Returns `principal`'s record for `name`, if any. Raises if it cannot reserve `name`."""
        if not (name.strip() and name.isprintable() and len(name) <= MAX_NAME_LENGTH):
            raise ConfigError(f"--name must be 1 to {MAX_NAME_LENGTH} printable characters.")
        if UpstreamSpec(name, owner=principal.name).tool_prefix.startswith(PUBLISHED_PREFIX):
            raise ConfigError("The name prefix 'published' is reserved. Use a different --name.")
        record = await self._registry.get(Kind.UPSTREAM, name)
        if record and msgspec.json.decode(record.spec, type=UpstreamSpec).owner != principal.name:
            raise ConflictError(f"The name {name!r} is already in use. Choose another with --name.")
        owners = [computer.owner for computer in self._sharing_index.computers.values()]
        if not record and owners.count(principal.name) >= MAX_NAMES_PER_KEY:
            cause = f"This API key has reached its limit of {MAX_NAMES_PER_KEY} names."
            hint = "Reuse a reserved --name, or have an admin release one with `tu disconnect`."
            raise ConflictError(f"{cause} {hint}")
        return record
