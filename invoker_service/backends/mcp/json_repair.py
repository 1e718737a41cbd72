"""Repairs the invalid JSON that JavaScript's and Python's default encoders can produce."""

import codecs
import json

import msgspec
from msgspec import Raw

from mesh_core.encoding import jsonio

_TEXT_REPAIR = "invalid Unicode was replaced with U+FFFD"
_NUMBER_REPAIR = "NaN or infinity was replaced with null"
# The lenient parser builds every value, on the event loop.
_MAX_LENIENT_BYTES = 8 * 1024 * 1024
_check_syntax = msgspec.json.Decoder(Raw).decode


def repair_json(data: bytes) -> tuple[bytes, tuple[str, ...]]:
    """Returns valid JSON and a description of each lossy change.

    Raises `ValueError`, or `RecursionError` if `data` is nested too deeply to parse.
    """
    data = data.removeprefix(codecs.BOM_UTF8)
    valid_utf8 = jsonio.replace_lone_surrogates(data).decode(errors="replace").encode()
    repairs = (_TEXT_REPAIR,) if valid_utf8 != data else ()
    try:
        _check_syntax(valid_utf8)
    except msgspec.DecodeError:
        if len(valid_utf8) > _MAX_LENIENT_BYTES:
            raise
    else:
        return valid_utf8, repairs
    constants: list[str] = []
    # `Raw` preserves numbers verbatim. `strict=False` allows control characters in strings.
    decoder = json.JSONDecoder(
        strict=False, parse_constant=constants.append, parse_float=Raw, parse_int=Raw
    )
    value = decoder.decode(valid_utf8.decode())
    return jsonio.encode(value), (*repairs, *([_NUMBER_REPAIR] if constants else []))
