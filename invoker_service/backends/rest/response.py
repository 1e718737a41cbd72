"""Converts an HTTP response to a tool's result. JSON is passed through verbatim."""

import base64
import codecs
import csv
import io
import re
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import msgspec
from msgspec import Raw

from invoker_service.backends.rest.config import JsonPath, Pagination, RestFields
from invoker_service.backends.rest.redirects import HttpRequest
from invoker_service.backends.rest.request import Request
from mesh_core.encoding import jsonio
from mesh_core.encoding.jsonio import JsonObject
from mesh_core.secrets.redaction import redact_url

# Parses the top level only, and leaves nested values as `Raw`.
_decode_top_level = msgspec.json.Decoder(
    list[Raw] | dict[str, Raw] | str | int | float | bool | None, float_hook=float
).decode
_HTML_TYPES = ("text/html", "application/xhtml+xml")
_HTML_START = re.compile(r"\s*<(html|!doctype html)", re.IGNORECASE)
_TEXT_TYPE = re.compile(r"^text/|json")
_JSON_LINES_TYPE = re.compile(r"ndjson|jsonl|json-(lines|seq)|stream\+json")
_OTHER_TEXT_TYPE = re.compile(r"csv|tab-separated-values|markdown|event-stream")
_CONTENT_RANGE = re.compile(r"(?:(\w+)[ =])?([0-9]{1,18})-([0-9]{1,18})/(?:([0-9]{1,18})|\*)")


class InvalidResponseError(Exception):
    """The status is a success, but the body is not in the tool's expected format."""


class ContentRange(NamedTuple):
    unit: str
    length: int
    total: int | None


@dataclass
class RestResponse:
    request: HttpRequest
    status: int
    # Names are case-insensitive, and may repeat.
    headers: Mapping[str, str]
    media_type: str
    charset: str | None
    body: bytes
    secrets: Collection[str]

    @property
    def encoding(self) -> str:
        """The charset that the header or a UTF-16 BOM declares. UTF-8 if missing or unknown."""
        has_bom = self.body[:2] in (b"\xff\xfe", b"\xfe\xff") and _TEXT_TYPE.search(self.media_type)
        try:
            name = codecs.lookup(self.charset or ("utf-16" if has_bom else "utf-8")).name
        except LookupError, ValueError:
            return "utf-8"
        # UTF-8 is a superset of ASCII.
        return "utf-8" if name == "ascii" else name

    @cached_property
    def text(self) -> str | None:
        """None if the body is not valid in `encoding`."""
        try:
            return self.body.decode(self.encoding).removeprefix("\ufeff")
        except LookupError, ValueError:
            return None

    @property
    def lossy_text(self) -> str:
        return self.text or self.body.decode(errors="replace")

    @cached_property
    def json(self) -> tuple[Raw, Any] | None:
        """The body and its parsed top level, or None if it is not JSON.

        Many APIs serve objects and arrays with a wrong media type, but there `1.10` is a string.
        """
        if not self.may_be_json or self.is_byte_fragment:
            return None
        if self.body.isascii() and self.charset in (None, "utf-8", "UTF-8"):
            document = _parse_json(self.body)
        else:
            document = _parse_json((self.text or "").encode(errors="replace"))
        is_structured = document is not None and isinstance(document[1], list | dict)
        return document if is_structured or self.is_json_type else None

    @property
    def is_json_lines_type(self) -> bool:
        return bool(_JSON_LINES_TYPE.search(self.media_type))

    @property
    def is_json_type(self) -> bool:
        return "json" in self.media_type and not self.is_json_lines_type

    @property
    def may_be_json(self) -> bool:
        if self.media_type == "application/json":
            return True
        return not (self.is_json_lines_type or _OTHER_TEXT_TYPE.search(self.media_type))

    @property
    def is_close_delimited(self) -> bool:
        """Whether only the connection's close marks the end of the body."""
        framing = ("Content-Length", "Transfer-Encoding", "Content-Encoding")
        return not any(name in self.headers for name in framing)

    @property
    def content_range(self) -> ContentRange | None:
        if not (match := _CONTENT_RANGE.fullmatch(self.headers.get("Content-Range", ""))):
            return None
        unit, first, last, total = match.groups("")
        return ContentRange(unit.lower(), int(last) - int(first) + 1, int(total) if total else None)

    @property
    def is_byte_fragment(self) -> bool:
        """Whether the body is a range of bytes that is not the whole resource."""
        if self.status != 206 or not (span := self.content_range) or span.unit != "bytes":
            return False
        # The range counts encoded bytes, and `body` is decoded.
        length = span.length if "Content-Encoding" in self.headers else len(self.body)
        return span.total is None or length < span.total

    def read_data(self) -> tuple[Any, Any]:
        """Returns the body as a value to encode, and its parsed top level if it is JSON."""
        if self.json is not None:
            return self.json
        _reject_html(self, expects_data=self.is_json_type)
        if self.text is not None:
            return self.text, None
        body = self.body
        if _TEXT_TYPE.search(self.media_type):
            # Base64 would hide an echoed secret from later redaction. Latin-1 preserves every byte.
            body = redact_url(body.decode("latin-1"), self.secrets).encode("latin-1")
        return {"content_type": self.media_type, "base64": base64.b64encode(body).decode()}, None


def _parse_json(data: bytes) -> tuple[Raw, Any] | None:
    try:
        return Raw(data), _decode_top_level(data)
    except msgspec.DecodeError:
        repaired_data = jsonio.replace_lone_surrogates(data)
        return None if repaired_data == data else _parse_json(repaired_data)


def _reject_html(response: RestResponse, *, expects_data: bool) -> None:
    """An HTML page with status 200 is usually an error or a login page."""
    if response.media_type in _HTML_TYPES:
        # text/html is PHP's default, also for a bare number.
        is_page = response.body and not _parse_json(response.lossy_text.encode(errors="replace"))
    else:
        is_page = expects_data and bool(_HTML_START.match(response.lossy_text))
    if is_page and response.status not in (201, 202):
        raise InvalidResponseError("an HTML page instead of data")


def build_result(response: RestResponse, fields: RestFields, request: Request) -> JsonObject:
    """Returns a `BaseRESTTool`'s result. Raises `InvalidResponseError`."""
    extras: JsonObject = {}
    if fields.parse_csv:
        rows, extras["columns"] = _parse_csv(response, fields.csv_delimiter)
        data: Any = rows
        top_level: Any = rows
    else:
        data, top_level = response.read_data()
    if fields.extract_path and isinstance(top_level, dict) and fields.extract_path in top_level:
        data = top_level[fields.extract_path]
        top_level = _decode_top_level(data)
    if isinstance(top_level, list):
        header_rows = int(fields.client_side_limit and fields.client_side_limit_preserve_header)
        extras["count"] = count = max(0, len(top_level) - header_rows)
        if (limit := request.limit) is not None and count > limit:
            data = top_level = top_level[: limit + header_rows]
            extras |= {"count": limit, "total_before_limit": count}
        if fields.empty_result_note and not top_level:
            extras["note"] = fields.empty_result_note
    if fields.pagination_disclosure:
        extras |= _read_pagination(top_level, fields.pagination_disclosure)
    return {"status": "success", "data": data, "url": request.display_url} | extras


def _parse_csv(response: RestResponse, delimiter: str) -> tuple[list[JsonObject], list[str]]:
    _reject_html(response, expects_data=True)
    if (text := response.text) is None:
        raise InvalidResponseError(f"CSV that is not valid in the charset {response.encoding}")
    reader = csv.DictReader(io.StringIO(text, newline=""), delimiter=delimiter, restkey="_extra")
    try:
        return list(reader), list(reader.fieldnames or ())
    except csv.Error as error:
        raise InvalidResponseError(f"CSV that cannot be parsed ({error})") from None


def _read_pagination(data: Any, paths: Pagination) -> JsonObject:
    total, rows = _get_by_path(data, paths.total_path), _get_by_path(data, paths.rows_path)
    if type(total) is not int or not isinstance(rows, list):
        return {}
    is_partial = len(rows) < total
    metadata: JsonObject = {"count": len(rows), "total_available": total, "truncated": is_partial}
    if is_partial:
        page, pages = _get_by_path(data, paths.page_path), _get_by_path(data, paths.pages_path)
        page_suffix = f" (page {page} of {pages})" if type(page) is type(pages) is int else ""
        note = f"Only {len(rows)} of {total} matching records are included{page_suffix}."
        metadata["truncation_note"] = f"{note} {paths.more_hint}".strip()
    return metadata


def _get_by_path(value: Any, path: JsonPath) -> Any:
    for key in path:
        if not isinstance(value, list | dict):
            return None
        try:
            value = value[key]  # type: ignore[index]
        except LookupError, TypeError:
            return None
        if isinstance(value, Raw):
            value = _decode_top_level(value)
    return value
