"""Every HTTP backend refreshes its credentials after a 401, and resends only a repeatable call."""

import uuid

import pytest
from aiohttp import web

from invoker_service.backends.credentials import ApiKeySource, CredentialProvider
from mesh_core.errors import ConfigError
from mesh_core.model.outcome import Success
from mesh_core.model.policy import Policy
from mesh_core.sharing.platform import trust_origin
from tests.support.upstream import MockUpstream, echo

OLD_TOKEN, NEW_TOKEN = "old-marker-token", "new-marker-token"
KINDS = ["stateless", "session", "query", "sse", "rest", "platform"]


class TokenServer(MockUpstream):
    """Records each call's token. Rejects `revoked_tokens`, after running `on_rejection`."""

    def __init__(self, kind):
        super().__init__(echo, protocol="legacy" if kind in ("session", "sse") else "modern")
        self.tokens, self.revoked_tokens = [], {OLD_TOKEN}
        self.on_rejection = lambda: None
        self.intercept = self._check_token

    async def _check_token(self, http):
        request = await http.json() if http.method == "POST" else {"method": ""}
        if request.get("method", "tools/call") != "tools/call":
            return None
        token = http.query.get("key") or http.headers["Authorization"].removeprefix("Bearer ")
        self.tokens.append(token)
        if token in self.revoked_tokens:
            self.on_rejection()
            message = f"{token} is revoked"
            body = {"detail": message, "error": {"code": 1, "message": message}}
            return web.json_response(body, status=401)
        return None if "method" in request else web.json_response({})


@pytest.fixture
def set_token(monkeypatch):
    def set_variables(token):
        monkeypatch.setenv("UP_TOKEN", token)
        monkeypatch.setenv("TU_API_KEY", token)

    set_variables(OLD_TOKEN)
    return set_variables


async def add_echo_tool(invoker, kind, server, repeatable):
    origin, policy = server.url.removesuffix("/mcp"), Policy(repeatable=repeatable)
    config = {"name": "echo", "settings": {"repeatable": repeatable}}
    if kind == "rest":
        fields = {"endpoint": origin, "method": "POST", "auth_env": "UP_TOKEN"}
        invoker.service.update_overlay(tools=[config | {"type": "BaseRESTTool", "fields": fields}])
    elif kind == "platform":
        trust_origin(origin)
        fields = {"base_url": origin, "resource_id": str(uuid.UUID(int=7, version=4))}
        invoker.service.update_overlay(tools=[config | {"type": "PlatformTool", "fields": fields}])
    elif kind == "query":
        await invoker.add_upstream(server.url + "?key=${env:UP_TOKEN}", policy=policy)
    else:
        url = server.sse_url if kind == "sse" else server.url
        await invoker.add_upstream(url, auth_env="UP_TOKEN", policy=policy)


@pytest.mark.parametrize("kind", KINDS)
async def test_repeatable_call_is_resent_once_and_only_with_a_changed_token(
    invoker, set_token, kind
):
    async with TokenServer(kind) as server:
        await add_echo_tool(invoker, kind, server, repeatable=True)

        assert (await invoker.call("echo", {"a": 1})).error_type == "ToolAuthError"
        assert server.tokens == [OLD_TOKEN]

        server.revoked_tokens.add("also-revoked")
        server.on_rejection = lambda: set_token(NEW_TOKEN if server.tokens[2:] else "also-revoked")
        assert (await invoker.call("echo", {"a": 1})).error_type == "ToolAuthError"
        assert server.tokens[1:] == [OLD_TOKEN, "also-revoked"]

        server.revoked_tokens.add(NEW_TOKEN)
        server.on_rejection = lambda: set_token("valid-token")
        assert isinstance(await invoker.call("echo", {"a": 1}), Success)
        assert server.tokens[3:] == [NEW_TOKEN, "valid-token"]


@pytest.mark.parametrize("kind", KINDS)
async def test_non_repeatable_call_is_not_resent_and_its_replaced_token_is_redacted(
    invoker, set_token, kind
):
    async with TokenServer(kind) as server:
        await add_echo_tool(invoker, kind, server, repeatable=False)
        server.on_rejection = lambda: set_token(NEW_TOKEN)

        failure = await invoker.call("echo", {"a": 1})

        assert "*** is revoked" in failure.text and OLD_TOKEN not in repr(failure)
        assert server.tokens == [OLD_TOKEN]
        assert isinstance(await invoker.call("echo", {"a": 1}), Success)
        assert server.tokens == [OLD_TOKEN, NEW_TOKEN]


async def test_provider_rebuilds_credentials_only_when_a_secret_file_changes(home):
    (path := home / "secrets" / "token").parent.mkdir(parents=True)
    path.write_text("first-value\n")
    provider = CredentialProvider({"Authorization": "Bearer ${secret:token}"})
    credentials = await provider.load()

    assert await provider.load() is credentials
    assert await provider.refresh(credentials) is None
    assert "first-value" not in repr(credentials)
    path.write_text("${env:HOME}")
    assert (await provider.refresh(credentials)).headers == {"Authorization": "Bearer ${env:HOME}"}
    path.unlink()
    assert await provider.refresh(credentials) is None


async def test_header_with_a_line_break_is_rejected_without_showing_its_value():
    provider = CredentialProvider({}, (), [ApiKeySource(lambda: "marker\r\nX: 1")])

    with pytest.raises(ConfigError, match=r"^The header 'Authorization' must not contain"):
        await provider.load()
