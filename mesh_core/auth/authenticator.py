"""Resolves a request's credentials to a `Principal` and checks its role, for every server."""

import hmac
from collections.abc import Collection, Sequence
from dataclasses import KW_ONLY, dataclass, field
from typing import NamedTuple

from mesh_core.auth.api_keys import ApiKeyStore, hash_token
from mesh_core.errors import ForbiddenError, UnauthenticatedError
from mesh_core.interfaces.registry import ChangeSet
from mesh_core.model.principal import ANONYMOUS, Principal, Role
from mesh_core.runtime.peer_identity import IpAddress, Peer

ALL_ROLES = tuple(Role)
# The roles that may call tools.
CALLER_ROLES = (Role.CALLER, Role.ADMIN)


class Credentials(NamedTuple):
    """A request's credentials. If `peer` is None, `token` is required."""

    token: str
    peer: Peer | None = None
    header_names: Collection[bytes] = ()

    def __repr__(self) -> str:
        return f"Credentials(peer={self.peer})"


@dataclass(frozen=True, slots=True)
class Authenticator:
    """Subscribe `apply` to the registry. A server without a registry has no `key_store`."""

    key_store: ApiKeyStore | None = field(default_factory=ApiKeyStore)
    _: KW_ONLY
    require_key: bool = False
    # If set, the only token that is accepted.
    static_token: str = field(default="", repr=False)
    # Extends access without a token from loopback to every non-public address.
    allow_private_addresses: bool = False

    @property
    def requires_key(self) -> bool:
        if self.require_key or self.static_token:
            return True
        return self.key_store is not None and self.key_store.requires_key

    def apply(self, changes: ChangeSet) -> None:
        if self.key_store:
            self.key_store.apply(changes)

    async def authenticate(
        self, credentials: Credentials, roles: Sequence[Role] = ALL_ROLES, on_behalf_of: str = ""
    ) -> Principal:
        """Verifies a new request. Raises `UnauthenticatedError` or `ForbiddenError`.

        A service key may name the principal that it relays in `on_behalf_of`. A verifier that needs
        I/O must await it here, and cache its result for `reauthenticate`.
        """
        return self.reauthenticate(credentials, roles, on_behalf_of)

    def reauthenticate(
        self, credentials: Credentials, roles: Sequence[Role] = ALL_ROLES, on_behalf_of: str = ""
    ) -> Principal:
        """Repeats `authenticate` for an open stream, to detect a revocation or new permissions.

        It reads only local state and never suspends, so it cannot reorder a stream's calls.
        """
        principal = self._verify_token(credentials.token) or self._verify_peer(credentials)
        if on_behalf_of:
            principal = self._resolve_relayed_principal(principal, on_behalf_of)
        check_role(principal, roles)
        return principal

    def _verify_token(self, token: str) -> Principal | None:
        """Returns None if `token` is empty, or if this server accepts no tokens."""
        if token and self.static_token:
            if not hmac.compare_digest(token.encode("latin-1"), self.static_token.encode()):
                raise UnauthenticatedError("Invalid bearer token. Send this server's token.")
            # Clients read their API key from the same environment variable. If the token is an API
            # key, its limits still apply.
            if not (self.key_store and self.key_store.has_token(token)):
                return ANONYMOUS
        return self.key_store.authenticate(token) if token and self.key_store else None

    def _verify_peer(self, credentials: Credentials) -> Principal:
        if (peer := credentials.peer) is None:
            raise UnauthenticatedError("An API key is required. Send it as a bearer token.")
        hint = self._get_hint()
        if self.requires_key or not (peer.is_loopback or self._is_allowed_address(peer.client_ip)):
            raise UnauthenticatedError(f"This server needs an API key. {hint}")
        peer.check_trusted(credentials.header_names, hint)
        return ANONYMOUS

    def _is_allowed_address(self, address: IpAddress | None) -> bool:
        """An `address` of None means an in-process test client."""
        return self.allow_private_addresses and not (address and address.is_global)

    def _resolve_relayed_principal(self, sender: Principal, name: str) -> Principal:
        if sender.role is not Role.SERVICE or self.key_store is None:
            raise ForbiddenError("Only a service key may set `principal`. Omit that field.")
        if name != ANONYMOUS.name:
            return self.key_store.get_principal(name)
        if self.requires_key:
            raise UnauthenticatedError(f"This mesh needs an API key. {self._get_hint()}")
        return ANONYMOUS

    def _get_hint(self) -> str:
        if self.static_token:
            return "Send its token as a bearer token, or set TOOLUNIVERSE_API_TOKEN."
        if self.key_store:
            return (
                "Send one as a bearer token, or set TOOLUNIVERSE_API_TOKEN. An admin creates one"
                " with `tu key create NAME`."
            )
        return (
            "Restart the server after `export TOOLUNIVERSE_API_TOKEN=$(openssl rand -hex 32)`, and"
            " send that value as a bearer token."
        )


def check_role(principal: Principal, roles: Sequence[Role]) -> None:
    """Raises `ForbiddenError`, whose message recommends the first of `roles`."""
    if principal.role not in roles:
        raise ForbiddenError(
            f"An API key with the role {' or '.join(roles)} is required; {principal.name!r} has"
            f" the role {principal.role}. An admin can create one with"
            f" `tu key create NAME --role {roles[0]}`."
        )


def parse_bearer_token(authorization: str) -> str:
    """Returns the bearer token. Other schemes are returned whole, and fail authentication."""
    scheme, _, token = authorization.partition(" ")
    return (token if scheme.lower() == "bearer" else authorization).strip()


def get_principal_id(token: str) -> str:
    """Returns the `Principal.id` that a server assigns to a client that sends `token`."""
    return hash_token(token.strip()) if token else ANONYMOUS.id
