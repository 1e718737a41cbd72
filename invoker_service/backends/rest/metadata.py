"""Extracts result metadata from a successful response's status and headers."""

import re
from functools import lru_cache
from typing import Any
from urllib.parse import urljoin

from invoker_service.backends.rest.response import RestResponse
from mesh_core.encoding.jsonio import JsonObject
from mesh_core.secrets.redaction import redact_url

# RFC 8288. aiohttp's `links` keeps `rel="next last"` as one relation, and encodes each URL again.
_QUOTED_STRING = r'"(?:[^"\\]|\\.)*+"'
_LINK = re.compile(rf'<([^<>]*+)>((?:[^,"<]|{_QUOTED_STRING})*+)')
_LINK_PARAMETER = re.compile(rf";\s*+([\w*-]++)\s*+=\s*+({_QUOTED_STRING}|[^;]*+)")
_UNDECODED_BYTE = re.compile("[\udc80-\udcff]")
_PAGE_RELATIONS = ("next", "prev", "previous", "first", "last")

# Headers are selected by name, since others may contain a session cookie or a token.
_VENDOR = r"(?:x-)?(?:\w+-){0,2}"
_NEXT_PAGE = (
    rf"{_VENDOR}(?:next-?(?:page|cursor|offset|range|link|url|(?:page-)?token)"
    r"|continuation(?:-?token)?)"
)
_TOTAL_HEADER = re.compile(
    rf"(?:x-)?(?:wp-|pagination-)?total|{_VENDOR}total-?(?:count|results|records|items|entries)"
)
_NEXT_PAGE_HEADER = re.compile(_NEXT_PAGE)
_META_HEADER = re.compile(
    rf"{_TOTAL_HEADER.pattern}|{_NEXT_PAGE}|{_VENDOR}(?:total-?pages|cursor|has-more)"
    r"|(?:x-)?pagination(?:-.*)?|content-range|etag|retry-after"
    r"|operation-location|azure-asyncoperation"
)
# For HEAD and OPTIONS, the headers are the result. For a write, they locate the result.
_HEADERS_BY_METHOD = {
    "GET": (),
    "HEAD": ("content-type", "content-length", "last-modified"),
    "OPTIONS": ("allow",),
}
_WRITE_HEADERS = ("content-location",)
# These have their own keys in the result.
_URL_HEADERS = frozenset({"location", "link"})
_NOTES_BY_STATUS = {
    202: "The request was accepted, but its processing has not finished.",
    304: "The resource has not changed, so the response has no data.",
}


def merge_metadata(result: JsonObject, response: RestResponse) -> JsonObject:
    """Adds metadata to a `BaseRESTTool` result. The body or a header can mark it as partial."""
    row_count = result.get("total_before_limit", result.get("count"))
    metadata = _read_metadata(response, row_count)
    output = result | metadata
    if "truncation_note" in result and "truncation_note" in metadata:
        output["truncation_note"] = f"{result['truncation_note']} {metadata['truncation_note']}"
    return output


def attach_metadata(body: Any, top_level: Any, response: RestResponse) -> Any:
    """Adds metadata to a `RemoteTool` result, only if `body` alone would be misleading."""
    row_count = len(top_level) if isinstance(top_level, list) else None
    metadata = _read_metadata(response, row_count)
    if metadata.keys().isdisjoint(("location", "truncated", "note")):
        return body
    return (top_level if isinstance(top_level, dict) else {"data": body}) | {"_http": metadata}


def _read_metadata(response: RestResponse, row_count: int | None) -> JsonObject:
    """`row_count` is None unless the data is a list."""
    metadata: JsonObject = {}
    header_names = _find_metadata_headers(response.request.method, *response.headers)
    if response.status == 200 and not header_names and not response.request.follows_write:
        return metadata
    if response.status != 200:
        metadata["status_code"] = response.status
    if response.status in _NOTES_BY_STATUS:
        metadata["note"] = _NOTES_BY_STATUS[response.status]
    if location := read_location(response):
        metadata["location"] = location
    if links := _read_links(response):
        metadata["links"] = links
    names = header_names - _URL_HEADERS
    pairs = ((name.lower(), value) for name, value in response.headers.items() if value)
    if headers := {name: _sanitize_header(response, v) for name, v in pairs if name in names}:
        metadata["headers"] = headers
    if reason := _find_truncation_reason(response, links, headers, row_count):
        metadata["truncated"] = True
        metadata["truncation_note"] = f"This is only part of the data: {reason}."
    return metadata


def read_location(response: RestResponse) -> str:
    """Returns the absolute `Location`, else the target of a 303 after a write, else ""."""
    default = str(response.request.url) if response.request.follows_write else ""
    location = response.headers.get("Location") or default
    return location and _resolve_url(response, location)


def _resolve_url(response: RestResponse, reference: str) -> str:
    try:
        url = urljoin(str(response.request.url), reference.strip())
    except ValueError:
        url = reference
    return _sanitize_header(response, url)


def _sanitize_header(response: RestResponse, value: str) -> str:
    """Redacts secrets, and escapes the surrogates to which aiohttp decodes invalid UTF-8."""
    value = _UNDECODED_BYTE.sub(lambda match: f"%{ord(match[0]) & 0xFF:02X}", value)
    return redact_url(value, response.secrets)


def _read_links(response: RestResponse) -> dict[str, str]:
    links: dict[str, str] = {}
    header = ",".join(value for name, value in response.headers.items() if name.lower() == "link")
    for target, parameters in _LINK.findall(header):
        values = (v for name, v in _LINK_PARAMETER.findall(parameters) if name.lower() == "rel")
        for relation in next(values, "").strip("\"' ").lower().split():
            if relation in _PAGE_RELATIONS and relation not in links:
                links[relation] = _resolve_url(response, target)
    return links


@lru_cache(maxsize=256)
def _find_metadata_headers(method: str, *keys: str) -> frozenset[str]:
    """Cached, since an upstream sends the same header names in most responses."""
    allowlist = _URL_HEADERS.union(_HEADERS_BY_METHOD.get(method, _WRITE_HEADERS))
    return frozenset(n for n in map(str.lower, keys) if n in allowlist or _META_HEADER.fullmatch(n))


def _find_truncation_reason(
    response: RestResponse, links: dict[str, str], headers: dict[str, str], row_count: int | None
) -> str | None:
    if "next" in links:
        return "`links.next` is the next page"
    for name, value in headers.items():
        if _NEXT_PAGE_HEADER.fullmatch(name) and value.lower() not in ("null", "none", "false"):
            return f"the header {name} identifies the next page"
        is_total = _TOTAL_HEADER.fullmatch(name) and re.fullmatch("[0-9]{1,18}", value)
        if is_total and row_count is not None and row_count < int(value):
            return f"it has {row_count} of {value} records"
    content_range = response.content_range
    if content_range and content_range.total is not None and response.status in (200, 206):
        is_complete = content_range.length >= content_range.total
        return None if is_complete else f"it is the range {headers['content-range']}"
    return "the response has the status 206" if response.status == 206 else None
