"""The service URLs of published tools, and which origins may receive the user's API key.

Consent is stored separately from tool configs, so that importing a file cannot grant it.
"""

import hashlib
from pathlib import Path
from urllib.parse import urlsplit

import msgspec

from mesh_core.encoding import jsonio
from mesh_core.errors import ConfigError, TooLargeError
from mesh_core.model.upstream import check_url
from mesh_core.runtime.data_directory import get_data_directory, write_private_file
from mesh_core.runtime.network import is_loopback_url
from mesh_core.settings import Setting

HOSTED_API = "https://tooluniverse-backend.onrender.com"
# The hosted platform serves discover pages from a separate host.
HOSTED_SITE = "connect.aiscientist.tools"

LOOKUP_PATH = "/expert-sessions/public"
CALL_PATH = "/tools/call"


class PlatformFields(msgspec.Struct, frozen=True):
    """The `fields` of a `PlatformTool` config."""

    base_url: str
    resource_id: str


def normalize_service_url(url: str, *, allow_http: bool = False) -> str:
    """Normalizes a mesh's base URL. Raises `ConfigError` if it is unsafe for an API key."""
    url = url.strip().rstrip("/")
    check_url(url)
    if "?" in url or "#" in url:
        raise ConfigError("The service URL must not contain a query or fragment. Use https://HOST.")
    if urlsplit(url).scheme == "http" and not (allow_http or is_loopback_url(url)):
        raise ConfigError(f"{url} is plain HTTP, which would expose the API key. Use https://.")
    return url


def get_configured_mesh_url() -> str:
    """Returns the sharing service's URL from the environment, or an empty string."""
    return Setting.SERVICE_URL.read() or Setting.PLATFORM_URL.read()


def trust_origin(base_url: str) -> None:
    """Records that the user approved the origin of `base_url` with `--service`."""
    write_private_file(_get_consent_path(base_url), _get_origin(base_url))


def get_api_key(base_url: str) -> str:
    """Returns the API key for `base_url`. Raises `ConfigError` if it is missing or untrusted."""
    origin = _get_origin(base_url)
    trusted_urls = (HOSTED_API, Setting.PLATFORM_URL.read())
    if origin not in map(_get_origin, trusted_urls) and not _get_consent_path(base_url).exists():
        raise ConfigError(
            f"TU_API_KEY is not sent to {base_url}, which is not a trusted origin. To trust it,"
            f" run `tu connect` again with `--service {base_url}`, or set TU_BASE_URL to it."
        )
    key = Setting.PLATFORM_KEY.read()
    # The hosted platform also issues API keys that are valid for both sharing and calling.
    if not key and origin == _get_origin(get_configured_mesh_url()):
        key = Setting.SERVICE_KEY.read()
    if not key:
        raise ConfigError(f"A published tool needs an API key for {base_url}. Set TU_API_KEY.")
    return validate_api_key(key)


def validate_api_key(key: str) -> str:
    if not (key.isascii() and key.isprintable()) or " " in key:
        raise ConfigError("The API key contains invalid characters. Copy it again.")
    return key


def parse_error_detail(body: bytes) -> str:
    """Returns the `detail` of an error response `body`, or an empty string."""
    try:
        response = jsonio.decode(body)
    except ValueError, TooLargeError:
        return ""
    detail = response.get("detail") if isinstance(response, dict) else None
    return str(detail)[:2000] if detail else ""


def _get_origin(url: str) -> str:
    try:
        parts = urlsplit(url.strip())
        port = parts.port or (443 if parts.scheme == "https" else 80)
    except ValueError:
        return ""
    return f"{parts.scheme}://{parts.hostname}:{port}"


def _get_consent_path(base_url: str) -> Path:
    origin_hash = hashlib.sha256(_get_origin(base_url).encode()).hexdigest()
    return get_data_directory() / "trusted" / origin_hash[:32]
