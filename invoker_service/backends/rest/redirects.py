"""The redirect policy of REST tools."""

import ipaddress
from collections.abc import Collection
from dataclasses import dataclass, replace

from yarl import URL

from mesh_core.runtime.network import is_loopback_url

MAX_REDIRECTS = 10
READ_METHODS = ("GET", "HEAD")
_CROSS_ORIGIN_HEADERS = ("accept", "accept-language", "user-agent")


@dataclass(slots=True)
class HttpRequest:
    method: str
    url: URL
    headers: dict[str, str]
    body: bytes | None
    # Whether this is the GET that follows a 303 response to a write.
    follows_write: bool = False

    def get_identity(self) -> tuple[object, ...]:
        """Ignores what a server does not distinguish: percent-encoding and the query's order."""
        return self.method, _get_origin(self.url), self.url.path, sorted(self.url.query.items())


def build_redirect_request(
    request: HttpRequest, status: int, location: str, secrets: Collection[str]
) -> HttpRequest | None:
    """Returns None unless the response is a redirect that is safe to follow."""
    if status not in (301, 302, 303, 307, 308) or not location:
        return None
    try:
        # Preserve the server's percent-encoding: signed URLs depend on it.
        is_encoded = location.isascii() and location.isprintable() and " " not in location
        url = validate_host(request.url.join(URL(location, encoded=is_encoded)).with_fragment(None))
        is_same_origin = _get_origin(url) == _get_origin(request.url)
    except ValueError:
        return None
    if url.scheme not in ("http", "https") or "@" in url.raw_authority:
        return None
    next_request = replace(request, url=url)
    if status == 303 and request.method not in READ_METHODS:
        headers = {k: v for k, v in request.headers.items() if k.lower() != "content-type"}
        next_request = HttpRequest("GET", url, headers, None, follows_write=True)
    elif status == 303:
        next_request.body = None
    elif status in (301, 302) and request.method not in READ_METHODS:
        # Browsers convert these to a GET, which would report an unexecuted write as a success.
        return None
    if is_same_origin:
        return next_request
    url_forms = (str(url), url.human_repr(), *url.query.values())
    has_secret = any(secret in text for secret in secrets for text in url_forms)
    is_read = next_request.method in READ_METHODS and not next_request.body
    if not is_read or has_secret or not _is_redirect_allowed(request.url, url):
        return None
    headers = {k: v for k, v in request.headers.items() if k.lower() in _CROSS_ORIGIN_HEADERS}
    return replace(next_request, headers=headers)


def validate_host(url: URL) -> URL:
    """Raises `ValueError` for a name such as `a..b`, as the resolver would."""
    (url.raw_host or "").encode("idna")
    return url


def _get_origin(url: URL) -> tuple[str, str, int | None]:
    return url.scheme, (url.raw_host or "").lower(), url.port


def _is_redirect_allowed(source: URL, target: URL) -> bool:
    """An external server must not redirect the mesh to a private address or to plain HTTP."""
    if is_loopback_url(str(target)):
        return is_loopback_url(str(source))
    try:
        is_public = ipaddress.ip_address(target.raw_host or "").is_global
    except ValueError:
        # The host that the name resolves to must present a certificate for that name.
        is_public = bool(target.raw_host)
    return is_public and target.scheme == "https"
