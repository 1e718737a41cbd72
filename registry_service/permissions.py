"""Registry permissions by role. A config can run a command, so only admins may write one."""

from mesh_core.errors import ForbiddenError
from mesh_core.interfaces.registry import Kind, Ref
from mesh_core.model.principal import Role
from mesh_core.model.upstream import UpstreamSpec
from registry_service.validation import decode_upstream

READER_ROLES = (Role.ADMIN, Role.SERVICE)


def is_service_change(ref: Ref, stored_spec: bytes | None, new_spec: bytes | None) -> bool:
    """Whether it changes only a manifest, a lease or a tunnel agent's placeholder upstream."""
    if ref.kind is Kind.UPSTREAM:
        upstreams = [decode_upstream(spec) for spec in (stored_spec, new_spec) if spec]
        return all(map(_is_placeholder, upstreams)) and len({u.owner for u in upstreams}) <= 1
    return ref.kind in (Kind.MANIFEST, Kind.LEASE)


def authorize_service_write(ref: Ref, stored_spec: bytes | None, new_spec: bytes | None) -> None:
    if not is_service_change(ref, stored_spec, new_spec):
        message = f"A service key cannot change the {ref.kind} {ref.name!r}. Use an admin key."
        raise ForbiddenError(message)


def _is_placeholder(upstream: UpstreamSpec) -> bool:
    return bool(upstream.owner) and upstream == UpstreamSpec(upstream.name, owner=upstream.owner)
