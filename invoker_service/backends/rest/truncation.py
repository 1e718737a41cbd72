"""Detects a body that is incomplete according to its format, inside a valid HTTP message.

A body that is only malformed is not reported: many servers send one, and a retry would not help.
"""

import asyncio
import codecs
import contextlib
import csv
import importlib
import io
import json
import re
from functools import partial
lazy import zipfile
lazy from xml.parsers import expat

from invoker_service.backends.rest.config import RestFields
from invoker_service.backends.rest.response import RestResponse
from mesh_core.limits import MAX_MESSAGE_BYTES
from mesh_core.runtime.thread_pool import run_on_thread

_CHUNK_BYTES = 64 * 1024
# The check of a compressed file stops here, so that a decompression bomb costs bounded time.
_MAX_DECOMPRESSED_BYTES = 8 * MAX_MESSAGE_BYTES
_MAX_XML_AMPLIFICATION = 2.0

# Each group is named after its module in the `compression` package.
_COMPRESSION_MAGIC = re.compile(
    rb"(?P<gzip>\x1f\x8b\x08)|(?P<bz2>BZh[1-9]1AY&SY)|(?P<lzma>\xfd7zXZ\0)|(?P<zstd>\(\xb5/\xfd)"
)
# Each entry is a format's name, its header pattern, and the trailer of a complete file.
_TRAILERS = (
    ("PNG", re.compile(rb"\x89PNG\r\n\x1a\n\0\0\0\rIHDR"), b"IEND\xaeB`\x82"),
    ("JPEG", re.compile(rb"\xff\xd8\xff.*\xff\xda\0[\x08\x0a\x0c\x0e]", re.DOTALL), b"\xff\xd9"),
    ("PDF", re.compile(rb"%PDF-.*\d obj\b", re.DOTALL), b"%%EOF"),
    ("Parquet", re.compile(rb"PAR1\x15"), b"\0PAR1"),
)

# The hooks discard each value, since only the position of an error is needed. A hook written in
# Python also lets the event loop's thread run, which the C parser alone would not.
_parse_json_value = json.JSONDecoder(
    strict=False, object_pairs_hook=lambda _: None, parse_int=len, parse_float=lambda _: None
).raw_decode
_JSON_LITERALS = ("true", "false", "null", "NaN", "Infinity", "-Infinity")
# The end of a number, an unterminated string, or an unfinished escape.
_PARTIAL_JSON_TOKEN = re.compile(r'(?s)\.|[eE][+-]?|"(?:[^"\\]++|\\.)*+\\?|\\?u[0-9a-fA-F]{0,4}\\?')
# Without a JSON media type, a prefix such as `[1, 2` or `{a` may be ordinary text.
_UNAMBIGUOUS_JSON_PREFIX = re.compile(r'\s*[\[{]\s*["\[{]')
# Some servers omit the blank line after a comment, or after OpenAI's end marker.
_EVENT_LINE = re.compile(r"^(?!:|data: \[DONE\]$).", re.MULTILINE)
_FIRST_ROW = re.compile(r"^[^#\r\n].*", re.MULTILINE)
_EVENT_FIELD = re.compile(r"\s*(data|event|id|retry)?:")


async def find_truncation(response: RestResponse, fields: RestFields) -> str | None:
    """Returns the reason why the body is incomplete, as a clause for an error message."""
    if response.json is not None:
        return None
    # APIs also use 206 for a page of records, which is complete JSON or has another range unit.
    if response.is_byte_fragment or (response.status == 206 and response.content_range is None):
        is_requested = "range" in map(str.lower, response.request.headers)
        return None if is_requested else "it has the status 206, but no range was requested"
    check = partial(_check_body, response, fields)
    if len(response.body) > _CHUNK_BYTES or _COMPRESSION_MAGIC.match(response.body):
        return await asyncio.wrap_future(run_on_thread(check))
    return check()


def _check_body(response: RestResponse, fields: RestFields) -> str | None:
    if not response.body or response.body.isspace():
        # A write often has an empty body under a JSON media type.
        is_read = response.request.method == "GET" and response.status == 200
        is_missing = is_read and response.is_json_type and response.is_close_delimited
        return "the connection closed before its JSON began" if is_missing else None
    if name := _find_truncated_file_format(response.body):
        return f"its {name} file is truncated"
    if _has_partial_character(response):
        return "it ends inside a character"
    text = response.text if response.text is not None else response.body.decode("latin-1")
    if fields.parse_csv or response.media_type in ("text/csv", "application/csv"):
        delimiter = fields.csv_delimiter if fields.parse_csv else _detect_delimiter(text)
        return _check_csv(text, delimiter, response.is_close_delimited)
    if response.media_type == "text/tab-separated-values" and response.is_close_delimited:
        return _check_last_row(text, "\t", quotechar=None)
    checks = (
        (_is_truncated_json, "its JSON ends inside a value"),
        (_is_truncated_xml, "its XML ends before the root element closes"),
        (_is_truncated_event_stream, "its event stream ends inside an event"),
        (_is_truncated_multipart, "its multipart body has no closing boundary"),
    )
    return next((reason for check, reason in checks if check(response, text)), None)


def _find_truncated_file_format(body: bytes) -> str | None:
    if match := _COMPRESSION_MAGIC.match(body):
        module_name = str(match.lastgroup)
        return module_name if _is_truncated_compressed_file(module_name, body) else None
    if body.startswith(b"PK\x03\x04"):
        return None if zipfile.is_zipfile(io.BytesIO(body)) else "zip"
    for name, start, trailer in _TRAILERS:
        if (match := start.match(body)) and body.find(trailer, match.end()) < 0:
            return name
    return None


def _is_truncated_compressed_file(module_name: str, body: bytes) -> bool:
    try:
        with importlib.import_module(f"compression.{module_name}").open(io.BytesIO(body)) as file:
            while file.read(_CHUNK_BYTES) and file.tell() < _MAX_DECOMPRESSED_BYTES:
                pass
    except Exception as error:  # noqa: BLE001 - each module has its own error for corrupt data
        return isinstance(error, EOFError)
    return False


def _has_partial_character(response: RestResponse) -> bool:
    is_text_type = response.media_type.startswith("text/") or response.is_json_lines_type
    if not (response.charset or is_text_type):
        return False
    encoding = response.encoding
    with contextlib.suppress(LookupError, ValueError):
        "a".encode(encoding)  # Rejects a codec such as zlib, which is not a text encoding.
        decoder = codecs.getincrementaldecoder(encoding)()
        text = decoder.decode(response.body)
        tail, _ = decoder.getstate()
        # Without a charset, ASCII and one last byte may be Latin-1, as in "café".
        return bool(tail) and (bool(response.charset) or len(tail) > 1 or not text.isascii())
    return False


def _is_truncated_json(response: RestResponse, text: str) -> bool:
    # A JSON text sequence has a record separator before each value, which `strip` removes.
    last_line = text.rpartition("\n")[2].strip()
    if response.is_json_lines_type:
        return _is_json_prefix(last_line)
    has_json_prefix = response.may_be_json and _UNAMBIGUOUS_JSON_PREFIX.match(text)
    if not (response.is_json_type or has_json_prefix):
        return False
    if _is_json_prefix(text.strip()):
        return True
    # JSON Lines is often served under another media type.
    first_line = text.partition("\n")[0].rstrip()
    return first_line[-1:] in ("}", "]") and last_line[:1] in "{[" and _is_json_prefix(last_line)


def _is_json_prefix(text: str) -> bool:
    """Returns whether `text` is a proper prefix of a JSON value."""
    try:
        _parse_json_value(text)
    except json.JSONDecodeError as error:
        tail = text[error.pos :]
        is_literal = any(literal.startswith(tail) for literal in _JSON_LITERALS)
        return bool(text) and (is_literal or bool(_PARTIAL_JSON_TOKEN.fullmatch(tail)))
    return False


def _is_truncated_xml(response: RestResponse, text: str) -> bool:
    text = text.lstrip()
    is_xml_type = response.media_type.endswith(("/xml", "+xml"))
    if response.media_type == "text/html" or not text.startswith("<" if is_xml_type else "<?xml "):
        return False
    parser = expat.ParserCreate()
    # These bound the memory of deep nesting and the time of entity expansion.
    with contextlib.suppress(NotImplementedError):  # A system Expat before 2.7.2 lacks one.
        parser.SetBillionLaughsAttackProtectionMaximumAmplification(_MAX_XML_AMPLIFICATION)
        parser.SetAllocTrackerMaximumAmplification(_MAX_XML_AMPLIFICATION)
    try:
        # Other threads can run between chunks.
        for start in range(0, len(text), _CHUNK_BYTES):
            parser.Parse(text[start : start + _CHUNK_BYTES])
        parser.Parse("", True)
    except expat.ExpatError as error:
        return expat.errors.messages[error.code] in (
            expat.errors.XML_ERROR_NO_ELEMENTS,
            expat.errors.XML_ERROR_UNCLOSED_TOKEN,
            expat.errors.XML_ERROR_UNCLOSED_CDATA_SECTION,
        )
    return False


def _is_truncated_event_stream(response: RestResponse, text: str) -> bool:
    if response.media_type != "text/event-stream":
        return False
    if not (_EVENT_FIELD.match(text) or any(f.startswith(text) for f in ("data", "event", "id"))):
        return False
    last_event = text.replace("\r\n", "\n").replace("\r", "\n").rpartition("\n\n")[2]
    return bool(_EVENT_LINE.search(last_event))


def _is_truncated_multipart(response: RestResponse, text: str) -> bool:
    if not response.media_type.startswith("multipart/"):
        return False
    boundary = text.lstrip().partition("\n")[0].rstrip()
    return boundary[:2] == "--" and boundary[-2:] != "--" and f"{boundary}--" not in text


def _detect_delimiter(text: str) -> str:
    header = _FIRST_ROW.search(text)
    return max(",;\t|", key=(header[0] if header else "").count)


def _check_csv(text: str, delimiter: str, is_close_delimited: bool) -> str | None:
    # Only a quote at the start of a field opens a quoted field.
    literal_quote = rf'(?<=[^{re.escape(delimiter)}\r\n])"'
    if not re.fullmatch(rf'(?:[^"]++|{literal_quote}|"(?:[^"]++|"")*+")*+', text):
        return "its CSV ends inside a quoted field"
    # A short last row may be a footer, so it counts only where HTTP does not mark the body's end.
    return _check_last_row(text, delimiter) if is_close_delimited else None


def _check_last_row(text: str, delimiter: str, quotechar: str | None = '"') -> str | None:
    if not text.endswith(("\n", "\r")):
        with contextlib.suppress(csv.Error):
            lines = io.StringIO(text, newline="")
            rows = csv.reader(lines, delimiter=delimiter, quotechar=quotechar)
            *widths, last_width = map(len, rows)
            if len(set(widths)) == 1 and last_width < widths[0]:
                return f"its last row has {last_width} of {widths[0]} fields"
    return None
