"""How `tu connect` resolves a discover URL or a UUID."""

import json
import threading
import uuid
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest

from mesh_core.errors import ConfigError
from mesh_core.interfaces.registry import Kind
from mesh_core.sharing.platform import normalize_service_url
from registry_service.service import RegistryService
from tests.support.records import build_tool_record
from tooluniverse.cli import published_tools
from tooluniverse.cli.published_tools import is_published_target

RESOURCE_ID = str(uuid.UUID(int=7, version=4))
SCHEMA = {"type": "object", "properties": {"x": {"type": "string"}}}
LOOKUP_RESPONSE = {
    "tool_type": "hosted-sdk",
    "name": "Fold It!",
    "input_schema": json.dumps(SCHEMA),
}


class LookupHandler(BaseHTTPRequestHandler):
    def do_GET(self):
        self.server.requests.append((self.path, self.headers.get("Authorization")))
        status, body = self.server.response
        self.send_response(status)
        self.send_header("Location", "/elsewhere")
        self.end_headers()
        self.wfile.write(json.dumps(body).encode())

    def log_message(self, *_):
        pass


@pytest.fixture
def platform():
    with HTTPServer(("127.0.0.1", 0), LookupHandler) as server:
        server.requests, server.response = [], (200, LOOKUP_RESPONSE)
        server.url = f"http://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        yield server
        server.shutdown()


def test_only_uuids_and_discover_urls_are_published_targets():
    assert is_published_target(RESOURCE_ID.upper())
    assert is_published_target(f"https://mesh.example/discover/{RESOURCE_ID}?from=mail")
    assert not is_published_target(f"https://mcp.example/{RESOURCE_ID}/mcp")
    assert not is_published_target("https://mcp.example/discover/mcp")


def test_lookup_uses_the_discover_url_host_and_sends_no_api_key(platform, monkeypatch):
    monkeypatch.setenv("TU_API_KEY", "marker-api-key")

    config = published_tools.fetch_config(f"{platform.url}/discover/{RESOURCE_ID}", None, None)

    assert (config["name"], config["parameter"]) == ("remote_fold_it", SCHEMA)
    assert config["fields"] == {"base_url": platform.url, "resource_id": RESOURCE_ID}
    assert platform.requests == [(f"/expert-sessions/public/{RESOURCE_ID}", None)]


def test_service_flag_overrides_the_environment_which_overrides_the_url(platform, monkeypatch):
    url = f"{platform.url}/own/discover/{RESOURCE_ID}"
    monkeypatch.setenv("TU_BASE_URL", f"{platform.url}/env")

    assert published_tools.fetch_config(url, None, None)["fields"]["base_url"].endswith("/env")
    assert (
        published_tools.fetch_config(url, None, platform.url)["fields"]["base_url"] == platform.url
    )


@pytest.mark.parametrize(
    ("response", "message"),
    [
        ((200, LOOKUP_RESPONSE | {"tool_type": "human-expert"}), "not an automated tool"),
        ((200, LOOKUP_RESPONSE | {"input_schema": "{"}), "Invalid tool from"),
        ((200, []), "Invalid tool from"),
        ((404, {"detail": "No such tool."}), "No such tool"),
        ((302, {}), "302"),
    ],
)
def test_invalid_lookup_response_is_rejected(platform, response, message):
    platform.response = response

    with pytest.raises(ConfigError, match=message):
        published_tools.fetch_config(RESOURCE_ID, None, platform.url)
    assert len(platform.requests) == 1


@pytest.mark.parametrize(
    "url", ["http://mesh.example", "https://u:p@mesh.example", "https://m?k=1"]
)
def test_service_url_that_would_expose_an_api_key_is_rejected(url):
    with pytest.raises(ConfigError):
        normalize_service_url(url)


async def test_reconnecting_replaces_only_the_same_tool(platform):
    registry = RegistryService()
    await registry.apply([build_tool_record("remote_taken", type="BaseRESTTool")])

    async def connect_tool(name):
        return await published_tools.save_config(
            published_tools.fetch_config(RESOURCE_ID, name, platform.url), registry
        )

    assert [await connect_tool(name) for name in ("one", "one", "two")] == [True, False, True]
    with pytest.raises(ConfigError, match="--name"):
        await connect_tool("taken")
    assert [r.name for r in await registry.list(Kind.TOOL)] == ["remote_taken", "remote_two"]
    await registry.close()
