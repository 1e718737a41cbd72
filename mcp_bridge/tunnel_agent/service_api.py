"""The two HTTP requests that commands send to a mesh or the hosted platform."""

import http.client
import urllib.error
import urllib.request

import msgspec

from mcp_bridge.tunnel_agent.config import SharingConfig
from mesh_core import __version__
from mesh_core.encoding import jsonio
from mesh_core.encoding.jsonio import JsonObject
from mesh_core.errors import ConfigError, MeshError, TooLargeError, UnavailableError
from mesh_core.runtime.proxy import find_proxy
from mesh_core.sharing.platform import LOOKUP_PATH, parse_error_detail
from mesh_core.sharing.tunnel import PREFLIGHT_PATH

_DEFAULT_HEADERS = {"Accept": "application/json", "User-Agent": f"tooluniverse-mesh/{__version__}"}
_TIMEOUT_SECONDS = 15.0
_MAX_BODY_BYTES = 16 * 1024 * 1024


class PublishedTool(msgspec.Struct, frozen=True):
    tool_type: str
    name: str | None = None
    description: str | None = None
    # The hosted platform may send the schema as a JSON string.
    input_schema: JsonObject | str | None = None


class _NoRedirects(urllib.request.HTTPRedirectHandler):
    def redirect_request(self, *_args: object, **_options: object) -> None:
        return None


def run_preflight(config: SharingConfig) -> None:
    """Raises a `MeshError` unless the mesh accepts `config.key` and, if set, `config.name`."""
    headers = {"Authorization": f"Bearer {config.key}", "Content-Type": "application/json"}
    body = jsonio.encode({"name": config.name} if config.name else {})
    _fetch_body(config.service, PREFLIGHT_PATH, headers, body)


def fetch_published_tool(base_url: str, resource_id: str) -> PublishedTool:
    """Returns a published tool's public description. Sends no API key."""
    try:
        body = _fetch_body(base_url, f"{LOOKUP_PATH}/{resource_id}", {}, None)
        tool = msgspec.convert(jsonio.decode(body), PublishedTool)
        if isinstance(schema := tool.input_schema or {}, str):
            schema = msgspec.convert(jsonio.decode(schema.encode()), JsonObject)
    except (ValueError, TooLargeError) as error:
        raise ConfigError(f"Invalid tool from {base_url} ({error}). Check the URL.") from None
    if tool.tool_type not in ("remote-mcp", "hosted-sdk"):
        raise ConfigError(f"{resource_id} is not an automated tool, so it cannot be connected.")
    return msgspec.structs.replace(tool, input_schema=schema)


def build_status_error(url: str, status: int, body: bytes, *, is_transient: bool) -> MeshError:
    """Returns an `UnavailableError` for 429, 5xx or `is_transient`, and else a `ConfigError`."""
    detail = parse_error_detail(body) or "Check that this is the address of a mesh."
    error_type = UnavailableError if is_transient or status >= 500 or status == 429 else ConfigError
    return error_type(f"{url} returned HTTP {status}. {detail}")


def _fetch_body(base_url: str, path: str, headers: dict[str, str], body: bytes | None) -> bytes:
    try:
        status, response_body = _send_request(base_url + path, headers, body)
    except (OSError, http.client.HTTPException, UnicodeError) as error:
        cause = error.reason if isinstance(error, urllib.error.URLError) else error
        hint = "Check the URL, and that the mesh is running."
        raise UnavailableError(f"{base_url} cannot be reached ({cause}). {hint}") from None
    if len(response_body) > _MAX_BODY_BYTES:
        raise TooLargeError(f"The response from {base_url} exceeds {_MAX_BODY_BYTES >> 20} MiB.")
    if status >= 300:
        raise build_status_error(base_url, status, response_body, is_transient=False)
    return response_body


def _send_request(url: str, headers: dict[str, str], body: bytes | None) -> tuple[int, bytes]:
    proxy = find_proxy(url)
    proxies = urllib.request.ProxyHandler({"http": proxy, "https": proxy} if proxy else {})
    opener = urllib.request.build_opener(proxies, _NoRedirects)
    request = urllib.request.Request(url, body, _DEFAULT_HEADERS | headers)
    try:
        response = opener.open(request, None, _TIMEOUT_SECONDS)
    except urllib.error.HTTPError as error:
        response = error
    with response:
        return response.status, response.read(_MAX_BODY_BYTES + 1)
