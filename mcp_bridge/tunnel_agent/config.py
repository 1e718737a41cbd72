"""The tunnel agent's config: the mesh URL, the computer name and the computer key."""

import getpass
import sys
from contextlib import suppress
from dataclasses import dataclass, field

from mesh_core.errors import ConfigError
from mesh_core.settings import Setting
from mesh_core.sharing import platform


@dataclass(frozen=True, slots=True)
class SharingConfig:
    service: str
    name: str
    key: str = field(repr=False)
    # Allows sending credentials over plain HTTP to a non-loopback host.
    allow_http: bool = False


def read_sharing_config(name: str, service: str | None, *, allow_http: bool) -> SharingConfig:
    """May prompt for the computer key. Raises `ConfigError`."""
    # There is no default: the hosted platform's relay uses a different protocol.
    if not (service := service or platform.get_configured_mesh_url()):
        raise ConfigError("Specify the mesh to share through with --service URL or TU_BASE_URL.")
    service = validate_secure_url(service, allow_http)
    return SharingConfig(service, name, _read_computer_key(), allow_http)


def validate_secure_url(url: str, allow_http: bool) -> str:
    """Returns `url` normalized. Raises `ConfigError` if it would expose credentials in transit."""
    url = platform.normalize_service_url(url, allow_http=True)
    try:
        return platform.normalize_service_url(url, allow_http=allow_http)
    except ConfigError as error:
        raise ConfigError(f"{error} On a trusted network, pass --allow-http.") from None


def _read_computer_key() -> str:
    """Reads the computer key from the environment, or prompts for it without echo."""
    key = Setting.SERVICE_KEY.read()
    if not key and sys.stdin and sys.stdin.isatty():
        with suppress(EOFError):
            key = getpass.getpass("Computer key: ").strip()
    if not key:
        raise ConfigError(
            f"Sharing requires a computer key. Set {Setting.SERVICE_KEY}, or run in a terminal to"
            " be prompted. The mesh's admin creates one with `tu key create NAME --role computer`."
        )
    return platform.validate_api_key(key)
