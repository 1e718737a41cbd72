"""Upstreams behind an HTTP proxy."""

import base64
import os
import ssl

import pytest
import trustme
from aiohttp import web

from mesh_core.errors import ConfigError
from mesh_core.model.outcome import Reason
from mesh_core.model.result_values import to_plain_value
from mesh_core.runtime.proxy import find_proxy
from tests.support.http_proxy import HttpProxy
from tests.support.upstream import STANDARD_TOOLS, MockUpstream, build_upstream_command

HOST = "tools.test"


@pytest.fixture(autouse=True)
def clear_proxy_variables(monkeypatch):
    for name in [name for name in os.environ if name.lower().endswith("_proxy")]:
        monkeypatch.delenv(name)


@pytest.fixture
async def proxy(monkeypatch):
    async with HttpProxy() as proxy:
        monkeypatch.setenv("HTTPS_PROXY", f"http://user:p%40ssword@{proxy.address}")
        monkeypatch.setenv("http_proxy", proxy.address)
        yield proxy


@pytest.fixture
async def secure_upstream(tmp_path):
    ca, context = trustme.CA(), ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
    ca.issue_cert(HOST).configure_cert(context)
    ca.cert_pem.write_to_path(tmp_path / "ca.pem")
    async with MockUpstream(*STANDARD_TOOLS, ssl=context) as upstream:
        upstream.url = upstream.url.replace("127.0.0.1", HOST)
        upstream.ca_file = str(tmp_path / "ca.pem")
        yield upstream


async def test_https_uses_a_connect_tunnel_and_netrc_is_not_read(
    invoker, proxy, secure_upstream, tmp_path, monkeypatch
):
    (tmp_path / "netrc").write_text(f"machine {HOST} login me password private\n")
    monkeypatch.setenv("NETRC", str(tmp_path / "netrc"))

    await invoker.add_upstream(secure_upstream.url, ca_file=secure_upstream.ca_file)

    assert (await invoker.call_for_value("whoami"))["authorization"] is None
    assert "Proxy-Authorization" not in secure_upstream.calls[0].headers
    credential = f"Basic {base64.b64encode(b'user:p@ssword').decode()}"
    assert set(proxy.requests) == {(f"CONNECT {HOST}:{secure_upstream.port}", credential)}


@pytest.mark.parametrize("path", ["/mcp", "/sse"])
async def test_plain_http_uses_the_proxy(invoker, proxy, path):
    async with MockUpstream(*STANDARD_TOOLS, protocol="legacy") as upstream:
        await invoker.add_upstream(f"http://{HOST}:{upstream.port}{path}")

        assert await invoker.call_for_value("count") == 1
    assert proxy.requests[0][0].endswith(f" http://{HOST}:{upstream.port}{path}")


@pytest.mark.parametrize(("host", "proxied_count"), [(HOST, 1), ("127.0.0.1", 0), ("localhost", 0)])
async def test_a_rest_tool_uses_the_proxy_except_on_loopback(invoker, proxy, host, proxied_count):
    async def send_response(_):
        return web.json_response({"gene": "TP53"})

    async with MockUpstream() as server:
        server.intercept = send_response
        fields = {"endpoint": f"http://{host}:{server.port}/genes"}
        invoker.service.update_overlay(
            tools=[{"name": "gene", "type": "BaseRESTTool", "fields": fields}]
        )

        assert to_plain_value((await invoker.call("gene")).result)["data"] == {"gene": "TP53"}
    assert len(proxy.requests) == proxied_count


async def test_rejected_tunnel_error_mentions_the_proxy_but_not_its_password(invoker, proxy):
    proxy.connect_status = 407
    fields = {"endpoint": f"https://{HOST}/orders", "method": "POST"}
    invoker.service.update_overlay(
        tools=[{"name": "order", "type": "BaseRESTTool", "fields": fields}]
    )

    failure = await invoker.call("order")

    assert failure.reason is Reason.UNAVAILABLE
    assert "the proxy responded to CONNECT with HTTP 407" in failure.text
    assert "ssword" not in str(failure.to_dict())


async def test_a_subprocess_inherits_the_proxy_and_ca_variables(invoker, tmp_path, monkeypatch):
    inherited_env = {"HTTPS_PROXY": "http://proxy.test:3128", "NODE_EXTRA_CA_CERTS": "/etc/ca.pem"}
    for name, value in (inherited_env | {"NO_PROXY": ".corp", "http_proxy": "proxy.test"}).items():
        monkeypatch.setenv(name, value)
    script = tmp_path / "script.py"
    script.write_text("@upstream.add_tool\nasync def get_environment(): return dict(os.environ)")

    await invoker.add_upstream(
        build_upstream_command("--script", script), env={"HTTP_PROXY": "other.test"}
    )
    environment = await invoker.call_for_value("get_environment")

    assert environment.items() >= inherited_env.items()
    assert environment["NO_PROXY"] == environment["no_proxy"] == ".corp,localhost,127.0.0.1,::1"
    assert (environment["HTTP_PROXY"], environment.get("http_proxy")) == ("other.test", None)


@pytest.mark.parametrize(
    ("no_proxy", "url", "is_direct"),
    [
        ("", "https://api.example.org", False),
        ("", "https://[::1]:8000", True),
        ("", "https://127.8.0.1", True),
        ("", "https://app.localhost", True),
        ("*", "https://api.example.org", True),
        ("example.org", "https://API.example.org", True),
        (".example.org", "https://example.org", True),
        ("a.test, *.example.org", "https://api.example.org", True),
        ("a.test example.org", "https://example.org", True),
        ("example.org", "https://badexample.org", False),
        ("example.org:8443", "https://example.org:8443", True),
        ("example.org:8443", "https://example.org", False),
        ("10.0.0.0/8", "https://10.2.3.4", True),
        ("10.0.0.0/8", "https://11.2.3.4", False),
        ("fd00::/8", "https://[fd00::5]", True),
    ],
)
def test_no_proxy_is_parsed_as_in_curl_and_go(monkeypatch, no_proxy, url, is_direct):
    monkeypatch.setenv("ALL_PROXY", "proxy.test:3128")
    monkeypatch.setenv("NO_PROXY", no_proxy)

    assert find_proxy(url) == (None if is_direct else "http://proxy.test:3128")


def test_socks_proxy_error_names_the_environment_variable(monkeypatch):
    monkeypatch.setenv("HTTPS_PROXY", "socks5://proxy.test:1080")

    with pytest.raises(ConfigError, match="Set HTTPS_PROXY to an HTTP proxy"):
        find_proxy("https://api.example.org")
