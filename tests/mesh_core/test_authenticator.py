import pytest

from mesh_core.auth.authenticator import CALLER_ROLES, Authenticator, Credentials, get_principal_id
from mesh_core.errors import ForbiddenError, UnauthenticatedError
from mesh_core.interfaces.registry import ChangeSet
from mesh_core.model.principal import ANONYMOUS
from mesh_core.runtime.peer_identity import Peer
from tests.support.records import build_key_record, get_token

# An in-process request, which has no socket to look up.
NO_KEY_CREDENTIALS = Credentials("", Peer(("127.0.0.1", 40000), None))
AGENT = Credentials(get_token("agent"))


def create_authenticator(*key_records):
    authenticator = Authenticator()
    authenticator.apply(ChangeSet(1, "store", True, key_records))
    return authenticator


async def test_keyless_request_is_rejected_before_the_first_snapshot():
    with pytest.raises(UnauthenticatedError, match="needs an API key"):
        await Authenticator().authenticate(NO_KEY_CREDENTIALS)


async def test_credentials_without_a_peer_always_need_a_token():
    authenticator = create_authenticator()

    assert await authenticator.authenticate(NO_KEY_CREDENTIALS) is ANONYMOUS
    with pytest.raises(UnauthenticatedError, match="bearer token"):
        await authenticator.authenticate(Credentials(""))


async def test_replaced_database_does_not_disable_authentication():
    authenticator = create_authenticator(build_key_record("agent"))

    authenticator.apply(ChangeSet(1, "another store", True, [], []))

    with pytest.raises(UnauthenticatedError, match="tu key create"):
        await authenticator.authenticate(NO_KEY_CREDENTIALS)


async def test_reauthenticate_detects_new_permissions_a_new_role_and_a_revocation():
    authenticator = create_authenticator(build_key_record("agent"))
    assert (await authenticator.authenticate(AGENT, CALLER_ROLES)).allow == ("*",)

    def update_key(**fields):
        authenticator.apply(ChangeSet(2, puts=[build_key_record("agent", **fields)]))
        return authenticator.reauthenticate(AGENT, CALLER_ROLES)

    assert update_key(allow=["echo"]).allow == ("echo",)
    with pytest.raises(ForbiddenError, match="'agent' has the role computer"):
        update_key(role="computer")
    with pytest.raises(UnauthenticatedError, match="revoked"):
        update_key(revoked=True)


async def test_client_derives_the_principal_id_that_the_server_assigns():
    principal = await create_authenticator(build_key_record("agent")).authenticate(AGENT)

    assert (get_principal_id(AGENT.token), get_principal_id("")) == (principal.id, ANONYMOUS.id)


def test_repr_omits_tokens():
    credentials = Credentials("sesame", None, {b"authorization": b"Bearer sesame"})

    assert "sesame" not in repr((credentials, Authenticator(static_token="sesame")))
