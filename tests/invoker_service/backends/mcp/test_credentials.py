"""Which credentials are sent to an upstream, and which are not."""

import pytest

from invoker_service.backends.base import BackendContext
from invoker_service.backends.mcp import McpBackend
from invoker_service.context import CallContext
from mesh_core.errors import ConfigError
from mesh_core.model.call import Call
from mesh_core.model.outcome import Fault
from mesh_core.model.principal import LOCAL
from mesh_core.model.tool import ToolSpec
from mesh_core.model.upstream import UpstreamSpec
from mesh_core.runtime.http_client import HttpPool
from mesh_core.secrets.detection import check_auth_config
from mesh_core.sharing.tunnel import UNDELIVERED_HEADER
from tests.support.records import build_caller
from tests.support.upstream import (
    MockUpstream,
    RpcError,
    Status,
    build_error_result,
    current_request,
    whoami,
)


async def test_upstream_receives_only_its_own_credential(invoker, upstream, monkeypatch):
    monkeypatch.setenv("UP_TOKEN", "own-token")
    monkeypatch.setenv("TOOLUNIVERSE_API_TOKEN", "mesh-token")
    async with MockUpstream(whoami) as open_upstream:
        await invoker.add_upstream(upstream.url, auth_env="UP_TOKEN", prefix="up_")
        await invoker.add_upstream(open_upstream.url, "keyless", prefix="keyless_")

        for tool in ("up_whoami", "keyless_whoami"):
            await invoker.call_for_value(tool, principal=build_caller("alice"))

        assert {r.headers.get("Authorization") for r in upstream.requests} == {"Bearer own-token"}
        assert {r.headers.get("Authorization") for r in open_upstream.requests} == {None}


async def test_missing_secret_is_reported_and_no_call_is_sent(
    invoker, stateless_server, monkeypatch
):
    monkeypatch.setenv("UP_TOKEN", "own-token")
    await invoker.add_upstream(stateless_server.url, auth_env="UP_TOKEN")
    monkeypatch.delenv("UP_TOKEN")

    failure = await invoker.call("count", principal=build_caller("alice"))

    assert "UP_TOKEN is not set" in failure.message
    assert (failure.fault, failure.error_type) == (Fault.REFUSED, "ToolConfigError")
    assert not stateless_server.calls


async def test_rotated_secret_is_used_after_a_401(invoker, stateless_server, monkeypatch):
    @stateless_server.add_tool
    async def check_api_key():
        if current_request().headers["X-Key"] != "second":
            raise Status(401)
        return "in"

    monkeypatch.setenv("UP_KEY", "first")
    await invoker.add_upstream(stateless_server.url, headers={"X-Key": "env:UP_KEY"})
    monkeypatch.setenv("UP_KEY", "second")

    assert (await invoker.call("check_api_key")).error_type == "ToolAuthError"
    assert await invoker.call_for_value("check_api_key") == "in"


async def test_secret_in_url_is_absent_from_errors(invoker, monkeypatch):
    monkeypatch.setenv("UP_KEY", "marker-secret")

    error = await invoker.discover(MockUpstream().url + "?key=${env:UP_KEY}")

    assert "refused the connection" in error
    assert "marker-secret" not in error + repr(invoker.get_status())


@pytest.mark.parametrize(
    ("query", "fields"),
    [
        ("", {"auth_env": "KEY"}),
        ("", {"headers": {"X-Anything": "env:KEY"}}),
        ("", {"headers": {"Authorization": "Basic abc"}}),
        ("?key=${env:KEY}", {}),
    ],
)
def test_credential_requires_tls_loopback_or_allow_http(query, fields, monkeypatch):
    monkeypatch.setenv("KEY", "value")

    def check_origin(origin, **extra_fields):
        url = f"{origin}/mcp{query}"
        check_auth_config(url, UpstreamSpec("up", (url,), **fields, **extra_fields))

    with pytest.raises(ConfigError, match="allow_http"):
        check_origin("http://gpu.invalid")
    check_origin("http://gpu.invalid", allow_http=True)
    check_origin("https://gpu.invalid")
    check_origin("http://localhost:8000")


@pytest.mark.parametrize(
    ("service_key", "fault"), [("mesh-key", Fault.UNREACHABLE), ("", Fault.ENDPOINT_FAILED)]
)
async def test_only_a_bridge_receives_the_service_key_and_is_trusted(
    stateless_server, service_key, fault
):
    async def respond_undelivered(_):
        raise Status(503, {UNDELIVERED_HEADER: "its tunnel is closed"})

    stateless_server.handlers["prompts/list"] = respond_undelivered
    pool, spec = HttpPool(), UpstreamSpec("up", owner="laptop")
    backend = McpBackend(
        BackendContext(spec, stateless_server.url, lambda: pool, lambda: None, service_key)
    )

    handler = backend.bind(ToolSpec("list", {}, "up", "list", method="prompts/list"))
    failure = await handler(CallContext(Call("list", {}, LOCAL), {}, ""))

    await backend.close()
    await pool.close()
    assert failure.fault is fault
    expected = f"Bearer {service_key}" if service_key else None
    assert {request.headers.get("Authorization") for request in stateless_server.requests} == {
        expected
    }


@pytest.mark.parametrize("upstream", ["http-sse"], indirect=True)
async def test_sse_endpoint_on_another_origin_is_rejected(invoker, upstream, stateless_server):
    upstream.messages_url = stateless_server.url

    assert "another origin" in await invoker.discover(upstream.url)
    assert not stateless_server.connections


@pytest.mark.parametrize("location", ["auth_env", "header", "query"])
async def test_secret_echoed_in_an_error_is_redacted(
    invoker, stateless_server, monkeypatch, location
):
    secret = 'marker/"secret"'
    monkeypatch.setenv("UP_KEY", secret)

    @stateless_server.add_tool
    async def echo_secret(as_result: bool = False):
        if as_result:
            return build_error_result(f"bad key {secret}", structuredContent={"key": secret})
        raise RpcError(-32000, f"bad key {secret}")

    url = stateless_server.url + ("?key=${env:UP_KEY}" if location == "query" else "")
    fields = {"auth_env": {"auth_env": "UP_KEY"}, "header": {"headers": {"X": "a ${env:UP_KEY}"}}}
    await invoker.add_upstream(url, **fields.get(location, {}))
    messages = [
        repr(await invoker.call("echo_secret", {"as_result": as_result}))
        for as_result in (False, True)
    ]
    stateless_server.handlers["tools/list"] = lambda _: echo_secret()
    messages.append((await invoker.service.discover(["up"]))["up"])

    for text in messages:
        assert "bad key ***" in text
        assert "marker" not in text
