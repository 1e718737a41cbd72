"""JSON encoding and decoding with size and depth limits. Preserves big integers and `1.0`."""

import re
from collections.abc import Callable, Iterator
from contextlib import suppress
from typing import Any

import msgspec

from mesh_core.encoding import json_conversion
from mesh_core.encoding.json_conversion import LossyChanges
from mesh_core.errors import TooLargeError
from mesh_core.limits import MAX_DEPTH, TOO_DEEP, check_size

JsonObject = dict[str, Any]
_Encoder = Callable[[Any], bytes]

# Long input is scanned in blocks, to keep the copies small.
_BLOCK_BYTES = 32 * 1024
# Python's escape codec drops a backslash followed by a newline. So with quotes translated to
# newlines, one pass removes the escaped quotes. The other letters also form valid escapes.
_SYNTAX_BYTES = b'[{]}"\\/bfnrtu'
_ESCAPE_TABLE = bytes.maketrans(_SYNTAX_BYTES, b"bbff\n\\aaaaaaa")
_RESTORE_TABLE = bytes.maketrans(b"bf\n", b'()"')
_NON_SYNTAX_BYTES = bytes(range(256)).translate(None, _SYNTAX_BYTES)
_NON_STRUCTURAL_BYTES = bytes(range(256)).translate(None, b"bf\n")
_decode_raw = msgspec.json.Decoder(msgspec.Raw).decode
# Escaped backslashes and surrogate pairs match first, so the group captures a lone surrogate.
_SURROGATE_ESCAPE = re.compile(
    rb"\\(?:\\|u[dD][89abAB]\w\w\\u[dD][c-fC-F]\w\w|(u[dD][89a-fA-F][0-9a-fA-F]{2}))"
)


# For values that the mesh built or parsed. Use `encode_value` for a caller's or a tool's own.
encode = msgspec.json.Encoder(enc_hook=json_conversion.convert_object).encode
_encode_deterministic = msgspec.json.Encoder(order="deterministic").encode


def encode_value(value: object) -> tuple[bytes, list[str]]:
    """Returns JSON and its lossy changes. Raises `TypeError`, `ValueError` or `TooLargeError`."""
    text, changes = _convert_and_encode(value, encode)
    return text, changes.describe() if changes else []


def encode_exact(value: object, encoder: _Encoder = encode) -> bytes:
    """Like `encode_value`, but raises `ValueError` if the encoding would be lossy."""
    text, changes = _convert_and_encode(value, encoder)
    if changes and (losses := changes.describe(only_losses=True)):
        raise ValueError(f"JSON cannot represent the value without loss ({losses[0]})")
    return text


def encode_sorted(value: object) -> bytes:
    """Encodes `value` canonically and losslessly. Raises `TypeError` or `ValueError`."""
    try:
        return encode_exact(value, _encode_deterministic)
    except TooLargeError as error:
        raise ValueError(f"the value is {error}") from None


def _convert_and_encode(value: object, encoder: _Encoder) -> tuple[bytes, LossyChanges | None]:
    try:
        if json_conversion.is_plain_json(value):
            with suppress(UnicodeEncodeError):
                return encoder(value), None
        converted, changes = json_conversion.convert_value(value)
        return encoder(converted), changes
    except RecursionError:
        raise TooLargeError("nested too deeply for this thread's stack") from None


def check_limits(data: bytes) -> None:
    """Raises `TooLargeError` for JSON text that is too long or too deep, without parsing it."""
    check_size(len(data))
    if len(data) <= 2 * MAX_DEPTH:
        return
    if len(data) <= _BLOCK_BYTES and data.count(b"[") + data.count(b"{") <= MAX_DEPTH:
        return
    nesting = _extract_brackets(data)
    # Each pass strips the innermost level.
    for _ in range(MAX_DEPTH):
        if b"()" not in nesting:
            break
        nesting = nesting.replace(b"()", b"")
    if b"()" in nesting or len(nesting) > MAX_DEPTH:
        raise TooLargeError(TOO_DEEP)


def _extract_brackets(data: bytes) -> bytes:
    """Returns the brackets and braces outside JSON strings, as parentheses."""
    brackets, in_string = [], False
    for block in _iter_blocks(data):
        if in_string and _is_string_content(block):
            continue
        syntax = block.translate(_ESCAPE_TABLE, _NON_SYNTAX_BYTES)
        decoded_syntax = syntax.decode("unicode_escape", "ignore").encode()
        delimiters = decoded_syntax.translate(_RESTORE_TABLE, _NON_STRUCTURAL_BYTES)
        runs = delimiters.replace(b'""', b"").split(b'"')
        brackets.append(b"".join(runs[in_string::2]))
        in_string ^= len(runs) % 2 == 0
    return b"".join(brackets)


def _iter_blocks(data: bytes) -> Iterator[bytes]:
    """Yields `data` in blocks, without splitting a backslash from the escaped character."""
    start = 0
    while block := data[start : start + _BLOCK_BYTES]:
        if (len(block) - len(block.rstrip(b"\\"))) % 2:
            block = data[start : start + _BLOCK_BYTES + 1]
        start += len(block)
        yield block


def _is_string_content(block: bytes) -> bool:
    """Returns whether `block` has no unescaped quote. Most large results are one long string."""
    if b'"' not in block:
        return True
    try:
        _decode_raw(b'"%b"' % block)
    except msgspec.DecodeError:
        return False
    return True


def decode(data: bytes) -> Any:
    """Parses untrusted JSON. Raises `TooLargeError`, or `ValueError` if it is malformed."""
    check_limits(data)
    return msgspec.json.decode(data)


def replace_lone_surrogates(data: bytes) -> bytes:
    """Replaces each unpaired surrogate escape in JSON text with U+FFFD.

    JavaScript writes one when a string is truncated in an emoji. UTF-8 cannot encode it, so msgspec
    and many clients reject the whole document.
    """
    return _SURROGATE_ESCAPE.sub(lambda match: rb"\ufffd" if match[1] else match[0], data)
