import asyncio
import stat

import pytest

from mesh_core.auth.api_keys import ApiKeyStore, hash_token
from mesh_core.auth.bootstrap_keys import ADMIN_KEY, generate_token, read_service_token
from mesh_core.errors import ConfigError, UnauthenticatedError
from mesh_core.model.principal import Role
from registry_service.bootstrap import ensure_keys
from registry_service.default_path import get_default_path
from registry_service.service import RegistryService
from tests.support.records import build_key_record, get_token


def get_role(token, registry):
    key_store = ApiKeyStore()
    key_store.apply(registry.get_changes_since())
    return key_store.authenticate(token).role


async def test_concurrently_started_replicas_create_the_same_two_private_key_files(
    open_replica, home
):
    assert (ADMIN_KEY.read_token(), read_service_token()) == ("", "")
    replicas = [open_replica() for _ in range(5)]

    startups = (asyncio.to_thread(asyncio.run, ensure_keys(replica)) for replica in replicas)

    assert set(await asyncio.gather(*startups)) == {(ADMIN_KEY.read_token(), read_service_token())}
    assert get_role(ADMIN_KEY.read_token(), replicas[0]) is Role.ADMIN
    assert get_role(read_service_token(), replicas[0]) is Role.SERVICE
    assert replicas[0].get_changes_since().revision == 1
    modes = {path.name: stat.S_IMODE(path.stat().st_mode) for path in home.iterdir()}
    assert modes == {"admin.key": 0o600, "service.key": 0o600}


async def test_environment_variable_rotates_its_key_and_only_a_hash_is_stored(monkeypatch):
    registry = RegistryService()
    old_token, service_token = await ensure_keys(registry)
    monkeypatch.setenv("TOOLUNIVERSE_ADMIN_KEY", (new_token := generate_token()) + "\n")

    assert await ensure_keys(registry) == (new_token, service_token)
    assert get_role(new_token, registry) is Role.ADMIN
    with pytest.raises(UnauthenticatedError):
        get_role(old_token, registry)
    assert new_token.encode() not in get_default_path().read_bytes()


async def test_restart_does_not_restore_a_revoked_key(home):
    registry = RegistryService()
    old_token, _ = await ensure_keys(registry)
    await registry.apply(
        [build_key_record("admin", "admin", digest=hash_token(old_token), revoked=True)]
    )

    with pytest.raises(ConfigError, match=r"admin.key was revoked. Delete"):
        await ensure_keys(registry)
    (home / "admin.key").unlink()
    new_token, _ = await ensure_keys(registry)
    assert new_token != old_token and get_role(new_token, registry) is Role.ADMIN


@pytest.mark.parametrize(
    ("admin_token", "service_token", "expected_message"),
    [
        ("short", "", "16 or more"),
        (get_token("ann"), "", "has the role caller"),
        (get_token("both"), get_token("both"), "have the same value"),
    ],
)
async def test_invalid_bootstrap_key_is_rejected(
    monkeypatch, admin_token, service_token, expected_message
):
    registry = RegistryService()
    await registry.apply([build_key_record("ann")])
    monkeypatch.setenv("TOOLUNIVERSE_ADMIN_KEY", admin_token)
    monkeypatch.setenv("TOOLUNIVERSE_MESH_KEY", service_token)

    with pytest.raises(ConfigError, match=expected_message):
        await ensure_keys(registry)
    assert registry.get_changes_since().revision == 1


async def test_a_replica_without_the_shared_keys_does_not_replace_them(
    postgres, monkeypatch, tmp_path
):
    registry = RegistryService(postgres.create_database())
    admin_token, _ = await ensure_keys(registry)
    monkeypatch.setenv("TOOLUNIVERSE_HOME", str(tmp_path / "another"))

    with pytest.raises(ConfigError, match="TOOLUNIVERSE_ADMIN_KEY"):
        await ensure_keys(registry)
    assert get_role(admin_token, registry) is Role.ADMIN
    await registry.close()
