"""The proxy and CA environment variables: which proxy a URL uses, and what subprocesses inherit."""

import contextlib
import re
from ipaddress import ip_address, ip_network
from urllib.parse import urlsplit
lazy import urllib.request

from mesh_core.errors import ConfigError
from mesh_core.runtime.network import is_loopback, join_address
from mesh_core.settings import read_variable, read_variables

_PROXY_VARIABLES = ("HTTP_PROXY", "HTTPS_PROXY", "ALL_PROXY")
_NETWORK_VARIABLES = (
    *_PROXY_VARIABLES,
    *map(str.lower, _PROXY_VARIABLES),
    *("NO_PROXY", "no_proxy", "NODE_USE_ENV_PROXY", "NODE_USE_SYSTEM_CA", "UV_NATIVE_TLS"),
    *("SSL_CERT_FILE", "SSL_CERT_DIR", "REQUESTS_CA_BUNDLE", "CURL_CA_BUNDLE", "PIP_CERT"),
    *("NODE_EXTRA_CA_CERTS", "GIT_SSL_CAINFO", "AWS_CA_BUNDLE", "DENO_CERT"),
    "GRPC_DEFAULT_SSL_ROOTS_FILE_PATH",
)
_LOOPBACK_HOSTS = "localhost,127.0.0.1,::1"
_PASSWORD = re.compile(r"(?:\w+://)?[^:/]*:(?!//)(.+)@")


def find_proxy(url: str) -> str | None:
    """Returns the proxy URL for `url`, or None to connect directly. Raises `ConfigError`."""
    parts = urlsplit(url)
    scheme, host = parts.scheme, parts.hostname or ""
    port = parts.port or (443 if scheme == "https" else 80)
    proxies = urllib.request.getproxies_environment()
    proxy = (proxies.get(scheme) or proxies.get("all") or "").strip()
    if not proxy or _is_local(host) or _is_excluded(host, port, proxies.get("no", "")):
        return None
    proxy = proxy if "://" in proxy else f"http://{proxy}"
    if not proxy.lower().startswith(("http://", "https://")):
        hint = f"Set {scheme.upper()}_PROXY to an HTTP proxy, or add the host to NO_PROXY."
        raise ConfigError(f"The proxy for {host} is not an http:// or https:// URL. {hint}")
    return proxy


def get_network_environment() -> dict[str, str]:
    """Returns the proxy and CA environment variables, with loopback added to NO_PROXY."""
    environment = read_variables(_NETWORK_VARIABLES)
    if any(name.upper() in _PROXY_VARIABLES for name in environment):
        no_proxy = environment.get("no_proxy") or environment.get("NO_PROXY", "")
        if no_proxy.strip() != "*":
            no_proxy = f"{no_proxy},{_LOOPBACK_HOSTS}".lstrip(",")
        environment |= {"NO_PROXY": no_proxy, "no_proxy": no_proxy}
    return environment


def get_proxy_passwords() -> set[str]:
    """Returns proxy passwords to redact: a subprocess often prints the proxy URL on failure."""
    urls = (read_variable(name) for name in _NETWORK_VARIABLES)
    return {match[1] for url in urls if (match := _PASSWORD.match(url))}


def _is_local(host: str) -> bool:
    return is_loopback(host) or host in ("0.0.0.0", "::") or host.endswith(".localhost")


def _is_excluded(host: str, port: int, no_proxy: str) -> bool:
    """Matches `no_proxy` as urllib does, plus CIDR blocks, `*.domain` and spaces (curl, Go)."""
    entries = no_proxy.replace(",", " ").split()
    for entry in entries:
        with contextlib.suppress(ValueError):
            if entry == "*" or ip_address(host) in ip_network(entry.strip("[]"), strict=False):
                return True
    suffixes = ",".join(entry.removeprefix("*") for entry in entries)
    is_bypassed = urllib.request.proxy_bypass_environment  # type: ignore[attr-defined]
    return bool(is_bypassed(join_address(host, port), {"no": suffixes}))
