"""Which current and previous values of the bootstrap keys still authenticate."""

import asyncio

import pytest

from mesh_core.auth.api_keys import ApiKeyStore, hash_token
from mesh_core.auth.bootstrap_keys import ADMIN_KEY, SERVICE_KEY
from mesh_core.errors import ConfigError, UnauthenticatedError
from mesh_core.interfaces.registry_watcher import RegistryWatcher
from registry_service import key_retirement
from registry_service.bootstrap import ensure_keys
from registry_service.key_retirement import KeyRetirement
from registry_service.service import RegistryService
from tests.support.records import build_key_record, get_token
from tests.support.waiting import wait_until_async

BOTH_KEYS = pytest.mark.parametrize("source", [ADMIN_KEY, SERVICE_KEY], ids=["admin", "service"])
VALUES = ("first", "staged", "fresh", "unrelated")


def get_valid_values(registry):
    key_store = ApiKeyStore()
    key_store.apply(registry.get_changes_since())

    def is_valid(name):
        try:
            return bool(key_store.authenticate(get_token(name)))
        except UnauthenticatedError:
            return False

    return [name for name in VALUES if is_valid(name)]


@pytest.fixture
def start_registry(registry, monkeypatch):
    async def start_registry(source, value):
        monkeypatch.setenv(source.env_var, get_token(value))
        await ensure_keys(registry)

    return start_registry


async def revoke_key(registry, name, source, value):
    await registry.apply(
        [build_key_record(name, source.role, digest=hash_token(get_token(value)), revoked=True)]
    )


@BOTH_KEYS
@pytest.mark.parametrize("is_revoked", [True, False])
async def test_new_value_invalidates_every_earlier_value(
    registry, start_registry, source, is_revoked
):
    await start_registry(source, "first")
    await registry.apply(
        [build_key_record("staged", source.role), build_key_record("unrelated", source.role)]
    )
    await start_registry(source, "staged")
    if is_revoked:
        await revoke_key(registry, source.role.value, source, "first")

    await start_registry(source, "fresh")

    assert get_valid_values(registry) == ["fresh", "unrelated"]


@BOTH_KEYS
async def test_key_file_rotates_like_an_environment_variable(source):
    registry = RegistryService()
    await registry.apply([build_key_record("staged", source.role)])
    for value in ("first", "staged"):
        source.path.write_text(get_token(value))
        await ensure_keys(registry)

    source.path.unlink()
    await ensure_keys(registry)

    assert get_valid_values(registry) == []


async def test_staged_admin_key_invalidates_the_old_one_immediately(registry, start_registry):
    await start_registry(ADMIN_KEY, "first")
    await registry.apply([build_key_record("staged", "admin")])
    await start_registry(ADMIN_KEY, "staged")
    assert get_valid_values(registry) == ["staged"]


@BOTH_KEYS
async def test_revoked_value_stays_invalid_after_its_name_is_reused(
    registry, start_registry, source
):
    await start_registry(source, "first")
    await revoke_key(registry, source.role.value, source, "first")
    await start_registry(source, "fresh")

    with pytest.raises(ConfigError, match="revoked"):
        await start_registry(source, "first")
    assert get_valid_values(registry) == ["fresh"]


async def test_deleting_the_file_of_a_revoked_admin_key_generates_a_new_key(registry):
    revoked_token, _ = await ensure_keys(registry)
    await registry.apply(
        [build_key_record("admin", "admin", digest=hash_token(revoked_token), revoked=True)]
    )
    with pytest.raises(ConfigError, match="Delete that file"):
        await ensure_keys(registry)

    ADMIN_KEY.path.unlink()
    new_token, _ = await ensure_keys(registry)

    key_store = ApiKeyStore()
    key_store.apply(registry.get_changes_since())
    assert key_store.authenticate(new_token).role == "admin"


@BOTH_KEYS
async def test_only_a_local_database_can_revert_to_a_replaced_value(
    registry, start_registry, source
):
    await start_registry(source, "first")
    await start_registry(source, "fresh")

    if registry.is_local:
        await start_registry(source, "first")
        assert get_valid_values(registry) == ["first"]
    else:
        with pytest.raises(ConfigError, match=f"{source.env_var} was revoked.*current value"):
            await start_registry(source, "first")
        assert get_valid_values(registry) == ["fresh"]


@pytest.mark.slow
async def test_replaced_service_key_is_valid_until_no_replica_reports_it_in_use(
    registry, open_replica, start_registry, monkeypatch
):
    monkeypatch.setattr(key_retirement, "CHECK_INTERVAL_SECONDS", 0.02)
    await start_registry(SERVICE_KEY, "first")
    await registry.apply([build_key_record("staged", "service")])
    await start_registry(SERVICE_KEY, "staged")
    if not registry.is_local:
        # A replica restarts before the rollout reaches it.
        await start_registry(SERVICE_KEY, "first")
    digests_in_use, tasks = {hash_token(get_token("first"))}, []
    for is_in_use in (digests_in_use.__contains__, lambda _: False):
        replica = open_replica()
        retirement = KeyRetirement(replica, is_in_use)
        tasks += map(
            asyncio.create_task,
            (retirement.run(), RegistryWatcher(replica, retirement.apply).run()),
        )

    # Each heartbeat is a revision.
    target_revision = await registry.get_revision() + key_retirement.MAX_UNUSED_CHECKS + 5
    await wait_until_async(lambda: registry.get_changes_since().revision > target_revision)
    assert get_valid_values(registry) == ["first", "staged"]

    digests_in_use.clear()
    await wait_until_async(lambda: get_valid_values(registry) == ["staged"])
    for task in tasks:
        task.cancel()
