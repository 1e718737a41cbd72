"""The Host and Origin checks, which prevent a web page from accessing the bridge.

The Host check prevents DNS rebinding, in which a web page's domain resolves to this machine. The
Origin check blocks cross-origin requests that address this machine directly.
"""

import socket
from functools import cache
from urllib.parse import urlsplit

from mcp_bridge.http.asgi import Headers
from mcp_bridge.options import BridgeOptions
from mesh_core.errors import ForbiddenError, MeshError
from mesh_core.model.upstream import check_url
from mesh_core.runtime.network import is_loopback
from mesh_core.runtime.peer_identity import parse_ip_address

# Reserved suffixes, under which no public domain can be registered.
_LOCAL_SUFFIXES = (".local", ".internal", ".home.arpa")
_DEFAULT_PORTS = {"http": ":80", "https": ":443"}


class MisdirectedError(MeshError):
    """The Host header does not match this server."""


class HostValidator:
    def __init__(self, options: BridgeOptions) -> None:
        self._allow_private = options.private_callers
        # A non-loopback server cannot enumerate its host names; a rebinding page has no API key.
        self._allow_any_host = options.requires_key and not is_loopback(options.host)
        self._allowed_hosts = {"localhost", *map(str.lower, options.allowed_hosts)}
        self._public_origin = ""
        if options.public_url:
            check_url(options.public_url)
            scheme, netloc, *_ = urlsplit(options.public_url.lower())
            self._public_origin = f"{scheme}://{netloc.removesuffix(_DEFAULT_PORTS[scheme])}"
            self._allowed_hosts.add(_parse_host_name(netloc))

    def check_host_and_origin(self, headers: Headers) -> None:
        """Raises `MisdirectedError` or `ForbiddenError`."""
        host = headers.get(b"host", b"").decode("latin-1").lower()
        if not (self._allow_any_host or self._is_allowed_host(_parse_host_name(host))):
            raise MisdirectedError(
                "The Host header does not match this server. Use its IP address, or start it with"
                " --public-url."
            )
        if (origin_header := headers.get(b"origin")) is not None:
            origin = origin_header.decode("latin-1").lower()
            allowed_origins = (f"http://{host}", f"https://{host}", self._public_origin)
            if not origin or origin not in allowed_origins:
                raise ForbiddenError("The Origin header does not match this server's origin.")

    def _is_allowed_host(self, name: str) -> bool:
        # DNS rebinding requires a host name, so any IP literal is allowed.
        if name in self._allowed_hosts or parse_ip_address(name) is not None:
            return True
        if not (self._allow_private and name):
            return False
        return "." not in name or name.endswith(_LOCAL_SUFFIXES) or name == _get_local_fqdn()


def _parse_host_name(host: str) -> str:
    name, colon, port = host.rpartition(":")
    return (name if colon and port.isdigit() else host).strip("[]")


@cache
def _get_local_fqdn() -> str:
    return socket.getfqdn().lower()
