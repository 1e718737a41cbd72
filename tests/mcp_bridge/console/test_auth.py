from types import SimpleNamespace

import pytest

from mcp_bridge.console.auth import CODE_TTL_SECONDS, SESSION_TTL_SECONDS, ConsoleAuth
from mesh_core.auth.authenticator import Authenticator
from mesh_core.errors import UnauthenticatedError
from mesh_core.interfaces.registry import ChangeSet
from tests.support.records import build_key_record, get_token


@pytest.fixture
def auth():
    auth = SimpleNamespace(now=0, authenticator=Authenticator())
    auth.authenticator.apply(ChangeSet(1, reset=True, puts=[build_key_record("ada", "admin")]))
    auth.sign_in = ConsoleAuth(auth.authenticator, lambda: auth.now)
    auth.code = auth.sign_in.create_code(get_token("ada"))
    return auth


def test_sign_in_code_expires(auth):
    auth.now = CODE_TTL_SECONDS
    with pytest.raises(UnauthenticatedError, match="expired"):
        auth.sign_in.redeem_code(auth.code)


async def test_sign_in_code_is_rejected_as_a_token(auth):
    with pytest.raises(UnauthenticatedError):
        await auth.sign_in.authenticate(auth.code)


async def test_session_expires(auth):
    session = auth.sign_in.redeem_code(auth.code)
    auth.now = SESSION_TTL_SECONDS - 1
    assert (await auth.sign_in.authenticate(session)).principal.name == "ada"
    auth.now += 1
    with pytest.raises(UnauthenticatedError, match="expired"):
        await auth.sign_in.authenticate(session)


async def test_session_ends_when_its_api_key_is_revoked(auth):
    session = auth.sign_in.redeem_code(auth.code)
    auth.authenticator.apply(ChangeSet(2, puts=[build_key_record("ada", "admin", revoked=True)]))
    with pytest.raises(UnauthenticatedError, match="revoked"):
        await auth.sign_in.authenticate(session)
