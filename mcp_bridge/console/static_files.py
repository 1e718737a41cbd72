"""Serves the console's static files. They contain no data, so they require no API key."""

from functools import cache
from pathlib import Path
from urllib.parse import quote

from starlette.requests import Request
from starlette.responses import RedirectResponse, Response
from starlette.routing import Route

# Explicit, because `mimetypes` on Windows may map `.js` to text/plain.
_MEDIA_TYPES = {
    ".html": "text/html",
    ".css": "text/css",
    ".js": "text/javascript",
    ".svg": "image/svg+xml",
}
_CONTENT_SECURITY_POLICY = (
    "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; connect-src 'self';"
    " base-uri 'none'; form-action 'none'; frame-ancestors 'none';"
    # With no Trusted Types policy allowed, the browser rejects parsing any string as HTML.
    " require-trusted-types-for 'script'; trusted-types 'none'"
)
_HEADERS = {
    "Content-Security-Policy": _CONTENT_SECURITY_POLICY,
    "Cross-Origin-Opener-Policy": "same-origin",
    "Referrer-Policy": "same-origin",
    "X-Content-Type-Options": "nosniff",
    "Cache-Control": "no-cache",
}


@cache
def _load_files() -> dict[str, bytes]:
    paths = Path(__file__).with_name("static").iterdir()
    return {path.name: path.read_bytes() for path in paths if path.suffix in _MEDIA_TYPES}


async def _serve_file(request: Request) -> Response:
    name = request.path_params.get("file", "index.html")
    if (content := _load_files().get(name)) is None:
        return Response("Console static file not found.", 404, _HEADERS, "text/plain")
    return Response(content, 200, _HEADERS, _MEDIA_TYPES[Path(name).suffix])


# Redirect URLs are relative, so that a proxy can serve the mesh under a path prefix.
async def _redirect_to_console(_request: Request) -> Response:
    return RedirectResponse("console/")


async def _redirect_to_discover(request: Request) -> Response:
    return RedirectResponse(f"../console/#/discover/{quote(request.path_params['uuid'], safe='')}")


ROUTES = (
    Route("/", _redirect_to_console),
    Route("/console", _redirect_to_console),
    Route("/console/", _serve_file),
    Route("/console/{file}", _serve_file),
    Route("/discover/{uuid}", _redirect_to_discover),
)
