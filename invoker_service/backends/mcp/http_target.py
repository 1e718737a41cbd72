"""Sends one session's HTTP requests, with its credentials and cookies, and classifies errors."""

import asyncio
import contextlib
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from urllib.parse import urlsplit

import aiohttp
from msgspec.structs import replace
from yarl import URL

from invoker_service.backends.credentials import Credentials, Headers, build_endpoint_provider
from invoker_service.backends.http import build_status_failure, build_transport_failure
from invoker_service.backends.mcp import messages
from invoker_service.backends.mcp.framing import EventParser
from invoker_service.backends.mcp.messages import McpRequestError
from invoker_service.backends.mcp.transport import Transport
from invoker_service.backends.quota_headers import report_quota
from mesh_core.errors import ConfigError, TooLargeError
from mesh_core.model.outcome import Failure, Fault, Reason
from mesh_core.runtime.http_client import TRANSPORT_ERRORS, get_tls_context
from mesh_core.runtime.http_response import HttpResponse
from mesh_core.runtime.read_throttle import ReadThrottle
from mesh_core.secrets.detection import check_auth_config
from mesh_core.secrets.redaction import strip_url_credentials
from mesh_core.sharing.tunnel import UNDELIVERED_HEADER

_SHORT_BODY_BYTES = 16_384


class HttpTarget:
    """The URL, credentials and cookies of one session."""

    def __init__(self, transport: Transport) -> None:
        self._transport = transport
        self._context = transport.backend_context
        self._provider = build_endpoint_provider(self._context)
        # Replaces `url` once an HTTP+SSE stream has announced it.
        self.post_url: URL | None = None
        self._is_redirected = False
        # A load balancer may route a session by a cookie. Created by the first `Set-Cookie`.
        self.cookies: aiohttp.CookieJar | None = None

    async def open(self) -> None:
        """Raises `ConfigError`."""
        check_auth_config(self._context.address, self._context.upstream)
        self._set_credentials(await self._provider.load())
        self._tls = get_tls_context(self._context.upstream.ca_file)
        self._pool = self._context.get_http_pool()

    def _set_credentials(self, credentials: Credentials) -> None:
        address = self._context.address
        try:
            url = URL(credentials.resolve(address).strip())
        except ValueError:
            raise ConfigError(f"{strip_url_credentials(address)!r} is not a valid URL.") from None
        self.url = _toggle_trailing_slash(url) if self._is_redirected else url
        self._credentials = credentials
        # Replaced secrets stay in the set, since the response that rejects one may echo it.
        self._transport.secrets.update(credentials.secrets, credentials.values.values())

    async def request(
        self, method: str, headers: Headers, body: bytes | None = None, request_id: int = 0
    ) -> HttpResponse:
        """Raises `McpRequestError` for a status of 300 or more, or any of `TRANSPORT_ERRORS`."""
        # A server can return a 401 after the tool has run.
        can_resend = (call := self._transport.calls.get(request_id)) is None or call.repeatable
        can_redirect = self._transport.per_request and not self._transport.is_established
        while True:
            credentials = self._credentials
            response = await self._send_once(method, headers, body)
            if call:
                report_quota(response.headers)
            if "Set-Cookie" in response.headers:
                self._store_cookies(response)
            if response.status < 300:
                return response
            with contextlib.closing(response):
                if can_redirect and self._follow_trailing_slash(response):
                    can_redirect = False
                    continue
                is_refreshed = response.status in (401, 403) and await self._refresh_auth(
                    credentials
                )
                if not (is_refreshed and can_resend and response.status == 401):
                    raise McpRequestError(await self._read_failure(response))
                can_resend = False

    def _send_once(
        self, method: str, headers: Headers, body: bytes | None
    ) -> Awaitable[HttpResponse]:
        url, headers = self.post_url or self.url, {**self._credentials.headers, **headers}
        if self.cookies:
            _add_cookies(headers, self.cookies, url)
        # A tunnel's endpoint is one of the mesh's own bridges.
        use_proxy = not self._context.service_key
        return self._pool.request(method, url, headers, body, self._tls, use_proxy=use_proxy)

    def _store_cookies(self, response: HttpResponse) -> None:
        if self.cookies is None:
            # `unsafe` only allows a host that is an IP address.
            self.cookies = aiohttp.CookieJar(unsafe=True, quote_cookie=False)
        headers = response.headers.getall("Set-Cookie")
        self.cookies.update_cookies_from_headers(headers, response.url)

    async def _refresh_auth(self, rejected_credentials: Credentials) -> bool:
        """Returns whether a secret has been rotated since `rejected_credentials` were loaded."""
        with contextlib.suppress(ConfigError):
            if credentials := await self._provider.refresh(rejected_credentials):
                self._set_credentials(credentials)
        return self._credentials is not rejected_credentials

    def _follow_trailing_slash(self, response: HttpResponse) -> bool:
        """Follows only the redirect from `/mcp` to `/mcp/` or back, which web frameworks send."""
        url, location = _toggle_trailing_slash(self.url), response.headers.get("Location", "")
        if response.status not in (307, 308) or urlsplit(location).path != url.raw_path:
            return False
        self.url, self._is_redirected = url, not self._is_redirected
        return True

    async def _read_failure(self, response: HttpResponse) -> Failure:
        """Classifies a status of 300 or more. `ExpiryDetector` detects an expired session."""
        upstream, status, error = self._transport.upstream, response.status, None
        # Reading a short body also returns the connection to the pool.
        if status in (400, 404, 500) or 0 < (response.content_length or 0) < _SHORT_BODY_BYTES:
            with contextlib.suppress(TooLargeError, ValueError, *TRANSPORT_ERRORS):
                error = messages.parse_message(await response.read_body()).error
        # Only a bridge is trusted to report that a request was not delivered.
        if self._context.service_key and (cause := response.headers.get(UNDELIVERED_HEADER)):
            message = f"Upstream {upstream!r} cannot be reached: {cause}."
            return Failure(Reason.UNAVAILABLE, message, Fault.UNREACHABLE, ("Try again later.",))
        failure = build_status_failure(upstream, status, response.headers)
        if not self._transport.is_established:
            # A handshake precedes the call, which has therefore not been sent.
            failure = replace(failure, may_have_run=False)
        if error is None:
            return failure
        rpc_error = messages.build_rpc_failure(upstream, error)
        details = (rpc_error.details or {}) | {"status_code": status}
        if status in (400, 404):
            return replace(rpc_error, details=details)
        text = f"{failure.message} Its error is {error.code}: {error.message}"
        return replace(failure, message=text, details=details)


@dataclass(slots=True)
class ErrorTranslator:
    """A context manager that converts transport and parse errors to `McpRequestError`."""

    upstream: str

    def __enter__(self) -> None: ...

    def __exit__(self, _type: object, error: BaseException | None, _traceback: object) -> None:
        if error is None or isinstance(error, ConfigError):
            return
        if isinstance(error, TRANSPORT_ERRORS):
            raise McpRequestError(build_transport_failure(self.upstream, error)) from None
        if isinstance(error, TooLargeError | ValueError):
            raise McpRequestError(messages.build_parse_failure(self.upstream, error)) from None


async def read_events[T](
    response: HttpResponse, parser: EventParser, name: bytes, handle: Callable[[bytes], T | None]
) -> T | None:
    """Passes the data of each event called `name` to `handle`, until that returns a value."""
    throttle = ReadThrottle()
    while chunk := await response.read_chunk():
        with throttle:
            for event in parser.feed(chunk):
                if event.name == name and (result := handle(event.data)) is not None:
                    return result
        if throttle.delay:
            await asyncio.sleep(throttle.delay)
    return None


def _toggle_trailing_slash(url: URL) -> URL:
    path = url.raw_path[:-1] if url.raw_path.endswith("/") else f"{url.raw_path}/"
    return url.with_path(path, encoded=True, keep_query=True)


def _add_cookies(headers: dict[str, str], jar: aiohttp.CookieJar, url: URL) -> None:
    """A cookie in `jar` replaces a configured cookie of the same name in `headers`."""
    server_cookies = jar.filter_cookies(url)
    pairs = [f"{name}={cookie.coded_value}" for name, cookie in server_cookies.items()]
    for header in [name for name in headers if name.lower() == "cookie"]:
        configured_pairs = map(str.strip, headers.pop(header).split(";"))
        pairs += [pair for pair in configured_pairs if pair.partition("=")[0] not in server_cookies]
    if pairs:
        headers["Cookie"] = "; ".join(pairs)
