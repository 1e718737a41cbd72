"""A pooled HTTP client, and the errors that it raises."""

import contextlib
import ssl
from collections.abc import Mapping
from functools import cache, lru_cache
from typing import cast

import aiohttp
from aiohttp import ClientConnectorError, ClientHttpProxyError, ConnectionTimeoutError
from yarl import URL

from mesh_core import __version__
from mesh_core.errors import ConfigError
from mesh_core.limits import MAX_HEADER_BYTES, MAX_HEADER_COUNT
from mesh_core.runtime.http_connector import IdleAwareConnector
from mesh_core.runtime.http_response import ACCEPT_ENCODING, HttpResponse
from mesh_core.runtime.proxy import find_proxy

CONNECT_TIMEOUT_SECONDS = 5.0
_USER_AGENT = f"tooluniverse-mesh/{__version__}"

TRANSPORT_ERRORS = (aiohttp.ClientError, OSError)
# These occur before any byte of the request is written.
ConnectError = ClientConnectorError | ConnectionTimeoutError | ClientHttpProxyError


class HttpPool:
    """A shared `aiohttp.ClientSession`. Must be created on the event loop."""

    def __init__(self) -> None:
        self._connector = IdleAwareConnector()
        self._session = aiohttp.ClientSession(
            connector=self._connector,
            timeout=aiohttp.ClientTimeout(total=None, connect=CONNECT_TIMEOUT_SECONDS),
            # All callers share this pool, so it must not store cookies.
            cookie_jar=aiohttp.DummyCookieJar(),
            headers={"User-Agent": _USER_AGENT, "Accept-Encoding": ACCEPT_ENCODING},
            response_class=HttpResponse,
            auto_decompress=False,
            max_field_size=MAX_HEADER_BYTES,
            max_headers=MAX_HEADER_COUNT,
        )
        # aiohttp would resend a dropped GET, PUT or DELETE, bypassing the retry policy.
        self._session._retry_connection = False
        # Not aiohttp's `trust_env`, which also sends the credentials in `.netrc`.
        self._find_proxy = lru_cache(1024)(_find_proxy_url)

    async def request(
        self,
        method: str,
        url: URL,
        headers: Mapping[str, str],
        body: bytes | memoryview | None = None,
        tls: ssl.SSLContext | bool = True,
        *,
        use_proxy: bool = True,
    ) -> HttpResponse:
        """Follows no redirect, so credentials stay on one origin. Raises `ConfigError`."""
        proxy = self._find_proxy(url.scheme, url.raw_authority) if use_proxy else None
        pending_response = self._session.request(
            method, url, headers=headers, data=body, ssl=tls, proxy=proxy, allow_redirects=False
        )
        response = cast("HttpResponse", await pending_response)
        self._connector.record_response(response)
        return response

    async def close(self) -> None:
        await self._session.close()


def _find_proxy_url(scheme: str, authority: str) -> URL | None:
    if (proxy := find_proxy(f"{scheme}://{authority}")) is None:
        return None
    with contextlib.suppress(ValueError):
        if (url := URL(proxy)).raw_host:
            return url
    # The message omits the URL, which may contain a password.
    raise ConfigError(f"The proxy URL in {scheme.upper()}_PROXY or ALL_PROXY is not valid.")


@cache
def get_tls_context(ca_file: str) -> ssl.SSLContext | bool:
    """Returns aiohttp's `ssl` argument for `ca_file`. Raises `ConfigError`."""
    if not ca_file:
        return True
    try:
        return ssl.create_default_context(cafile=ca_file)
    except OSError as error:
        raise ConfigError(f"The CA file {ca_file} cannot be loaded: {error.strerror}.") from None
