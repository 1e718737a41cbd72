"""API keys as the registry stores them, and each process's local copy."""

import hashlib

import msgspec

from mesh_core.errors import UnauthenticatedError
from mesh_core.interfaces.registry import ChangeSet, Kind
from mesh_core.model.policy import RateLimit
from mesh_core.model.principal import Principal, Role

_CLIENT_ROLES = (Role.CALLER, Role.COMPUTER)


class ApiKey(msgspec.Struct, frozen=True, omit_defaults=True):
    """An API key as the registry stores it."""

    name: str
    role: Role
    # See `hash_token`.
    digest: str = ""
    allow: tuple[str, ...] = ("*",)
    deny: tuple[str, ...] = ()
    quota: RateLimit | None = None
    revoked: bool = False

    def to_principal(self) -> Principal:
        # Stored idempotency records and cache entries use the digest as the principal's id.
        return Principal(self.name, self.role, self.digest, self.allow, self.deny, self.quota)


def hash_token(token: str) -> str:
    """Returns the SHA-256 digest of `token`. API keys are random, so a fast hash is enough."""
    return hashlib.sha256(token.encode(errors="replace")).hexdigest()


class ApiKeyStore:
    """Authenticates API keys against a local copy of the registry's key records."""

    def __init__(self) -> None:
        self._has_seen_client_key = False
        self._keys_by_name: dict[str, ApiKey] = {}
        self._keys_by_digest: dict[str, ApiKey] = {}
        # Fail closed until the first `ChangeSet` shows whether API keys exist.
        self.requires_key = True

    def apply(self, changes: ChangeSet) -> None:
        keys = dict(self._keys_by_name)
        changes.apply_to(keys, Kind.KEY, lambda r: msgspec.json.decode(r.spec, type=ApiKey))
        self._keys_by_name = keys
        self._keys_by_digest = {key.digest: key for key in keys.values()}
        # Never cleared, so a revocation or a replaced database cannot disable authentication.
        self._has_seen_client_key |= any(key.role in _CLIENT_ROLES for key in keys.values())
        self.requires_key = self._has_seen_client_key

    def authenticate(self, token: str) -> Principal:
        """Returns the principal for `token`. Raises `UnauthenticatedError` if there is none."""
        return _require_active_key(self._keys_by_digest.get(hash_token(token)))

    def has_token(self, token: str) -> bool:
        """Returns whether `token` is a registered API key, including a revoked one."""
        return hash_token(token) in self._keys_by_digest

    def get_principal(self, name: str) -> Principal:
        """Returns the principal `name`, for a call that a service relays."""
        return _require_active_key(self._keys_by_name.get(name))


def _require_active_key(key: ApiKey | None) -> Principal:
    if key is None or key.revoked:
        raise UnauthenticatedError("This API key is unknown or revoked. Contact an admin.")
    return key.to_principal()
