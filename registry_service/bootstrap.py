"""Stores the bootstrap admin and service keys, which are needed to create other API keys."""

import contextlib
import logging
import time
import uuid
from collections.abc import Iterator, Mapping, Sequence
from functools import partial

import msgspec
from msgspec.structs import replace

from mesh_core.auth.api_keys import ApiKey, hash_token
from mesh_core.auth.bootstrap_keys import ADMIN_KEY, SERVICE_KEY, BootstrapKey, generate_token
from mesh_core.encoding import jsonio
from mesh_core.errors import ConfigError, ConflictError
from mesh_core.interfaces.registry import Kind, Record
from mesh_core.model.principal import Role
from mesh_core.runtime.data_directory import write_private_file
from registry_service.service import RegistryService
from registry_service.store import Writer

log = logging.getLogger(__name__)

# API keys are stored as a fast hash, which is secure only for high-entropy values.
MIN_TOKEN_LENGTH = 16


class StoredKey(ApiKey, frozen=True, omit_defaults=True):
    """An API key's record, with the fields that only registries read."""

    # A key from `tu key create` that a registry was then started with.
    is_adopted: bool = False
    # Set on a replaced service key: the last Unix time at which a service still used it.
    retiring_heartbeat: float = 0.0

    @property
    def is_bootstrap(self) -> bool:
        """Whether it has been the value of a registry's environment variable or key file."""
        return self.is_adopted or self.name == self.role

    def to_record(self) -> Record:
        return Record(Kind.KEY, self.name, jsonio.encode(self))


async def ensure_keys(registry: RegistryService) -> tuple[str, str]:
    """Returns the admin key and the service key, once the registry accepts both.

    Each comes from its environment variable, else from its file, which is created if missing. A new
    value invalidates every earlier one, so changing the variable rotates the key.
    """
    stored_keys = await list_keys(registry)
    tokens = {key: _read_token(key, stored_keys, registry) for key in (ADMIN_KEY, SERVICE_KEY)}
    await _store_tokens(registry, tokens)
    registry.on_database_replaced = partial(_restore_tokens, registry, tokens)
    return tokens[ADMIN_KEY], tokens[SERVICE_KEY]


async def list_keys(registry: RegistryService) -> list[StoredKey]:
    return [msgspec.json.decode(r.spec, type=StoredKey) for r in await registry.list(Kind.KEY)]


async def _store_tokens(registry: RegistryService, tokens: Mapping[BootstrapKey, str]) -> None:
    while True:
        with contextlib.suppress(ConflictError):
            revision, stored_keys = await registry.get_revision(), await list_keys(registry)
            puts = [
                update.to_record()
                for key, token in tokens.items()
                for update in _plan_rotation(key, token, stored_keys, is_local=registry.is_local)
            ]
            if puts:
                await registry.bind_writer(Writer.SERVICE).apply(puts, if_revision=revision)
            return


async def _restore_tokens(registry: RegistryService, tokens: Mapping[BootstrapKey, str]) -> None:
    try:
        await _store_tokens(registry, tokens)
    except ConfigError as error:
        log.warning("This registry's keys were not stored in the replaced database. %s", error)


def _read_token(key: BootstrapKey, stored_keys: Sequence[ApiKey], registry: RegistryService) -> str:
    if token := key.read_env_var():
        return token
    token = key.read_file()
    digests = {k.digest for k in stored_keys if k.role is key.role and not k.revoked}
    # Replicas that each generated their own key would reject one another's clients.
    if not registry.is_local and digests and hash_token(token) not in digests:
        cause = f"The database has a stored {key.role} key that this process was not started with"
        raise ConfigError(f"{cause}. Set {key.env_var} to the same value on every replica.")
    return token or _create_key_file(key)


def _create_key_file(key: BootstrapKey) -> str:
    """Creating a hard link is atomic and exclusive, so racing processes get the same key."""
    temp_path = key.path.with_suffix(f".{uuid.uuid4().hex}")
    try:
        write_private_file(temp_path, generate_token() + "\n")
        with contextlib.suppress(FileExistsError):
            key.path.hardlink_to(temp_path)
        temp_path.unlink()
    except OSError as error:
        message = f"Cannot write {key.path}: {error.strerror}."
        raise ConfigError(f"{message} Make it writable, or set {key.env_var}.") from None
    return key.read_file()


def _plan_rotation(
    key: BootstrapKey, token: str, stored_keys: Sequence[StoredKey], *, is_local: bool
) -> Iterator[StoredKey]:
    """Yields the records to write so that `token` is valid and its predecessors are not."""
    digest = hash_token(token)
    existing_key = next((other for other in stored_keys if other.digest == digest), None)
    _check_token(key, token, existing_key)
    if existing_key and existing_key.retiring_heartbeat and not is_local:
        # A replica that the rollout has not reached must not undo the rotation.
        return
    if existing_key is None:
        yield StoredKey(key.role.value, key.role, digest)
    elif existing_key.retiring_heartbeat or not existing_key.is_bootstrap:
        yield replace(existing_key, is_adopted=True, retiring_heartbeat=0.0)
    for old_key in stored_keys:
        if old_key.role is not key.role or not old_key.is_bootstrap or old_key is existing_key:
            continue
        if existing_key is None and old_key.name == key.role:
            # The new value reuses this name. A revoked record prevents reuse of the old value.
            if old_key.revoked or not is_local:
                name = f"{old_key.name}-{old_key.digest[:8]}"
                yield StoredKey(name, old_key.role, old_key.digest, revoked=True)
        elif old_key.revoked:
            continue
        elif existing_key and key.role is Role.SERVICE:
            # Created in advance for a rollout, during which services still use the old value.
            yield replace(old_key, retiring_heartbeat=old_key.retiring_heartbeat or time.time())
        else:
            yield replace(old_key, revoked=True)


def _check_token(key: BootstrapKey, token: str, existing_key: ApiKey | None) -> None:
    if key.read_env_var():
        source = str(key.env_var)
        hint = "Set it to the current value, or to a new one from `openssl rand -hex 32`."
    else:
        source, hint = str(key.path), "Delete that file to get a new key."
    if len(token) < MIN_TOKEN_LENGTH or not (token.isascii() and token.isprintable()):
        cause = f"must have {MIN_TOKEN_LENGTH} or more ASCII characters"
        raise ConfigError(f"The key in {source} {cause}. {hint}")
    if existing_key and (existing_key.revoked or existing_key.role is not key.role):
        cause = "was revoked" if existing_key.revoked else f"has the role {existing_key.role}"
        raise ConfigError(f"The key in {source} {cause}. {hint}")
