"""Loopback detection, address formatting and listening sockets."""

import errno
import os
import socket
from ipaddress import ip_address
from urllib.parse import urlsplit

from mesh_core.errors import ConfigError


def is_loopback(host: str) -> bool:
    """Does no DNS lookup, so `localhost` is the only host name that matches."""
    try:
        return ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"


def is_loopback_url(url: str) -> bool:
    return is_loopback(urlsplit(url).hostname or "")


def join_address(host: str, port: int) -> str:
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"


def open_listener(host: str, port: int, hint: str = "choose another port") -> socket.socket:
    """Returns a listening socket. Raises `ConfigError`, with `hint` on how to change the port."""
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    is_dualstack = host == "::" and socket.has_dualstack_ipv6()
    try:
        return socket.create_server((host, port), family=family, dualstack_ipv6=is_dualstack)
    except (OSError, OverflowError) as error:
        code = getattr(error, "errno", None) or 0
    if code == errno.EADDRINUSE:
        raise ConfigError(f"Port {port} is already in use. Stop the process using it, or {hint}.")
    cause = os.strerror(code) if code in errno.errorcode else "there is no such address"
    raise ConfigError(f"Cannot listen on {host}:{port}: {cause}. Check the host, or {hint}.")
