"""Parses a file into JSON values, subject to the size and depth limits."""

import json
import math
import re
from pathlib import Path
from typing import Any

lazy import jsonc  # type: ignore[import-untyped]

from mesh_core.encoding import jsonio
from mesh_core.errors import ConfigError, TooLargeError
from mesh_core.limits import MAX_MESSAGE_BYTES, SIZE_LIMIT, TOO_DEEP
lazy from mesh_config.yaml_loader import parse_yaml
lazy from mesh_config.yaml_types import CONFIG_FILE_TYPES, OPENAPI_FRAGMENT_TYPES

# Stripping comments rescans the rest of the file at each `/*` or `\"` that is never closed.
_MAX_RESCANNED_CHARACTERS = 30_000_000
_OBJECT_KEY = re.compile(r'"([\w .$-]{1,60})"\s*:')


def read_document(path: Path, *, is_openapi_fragment: bool = False) -> Any:
    """Parses `.json` and `.jsonc` files as JSON with optional comments, and others as YAML."""
    data = _read_bytes(path)
    if data.lstrip().startswith(b"```"):
        raise ConfigError("The file is wrapped in a Markdown fence. Remove the lines with ```.")
    if path.suffix.lower() in (".json", ".jsonc"):
        return _parse_json(data)
    return parse_yaml(data, OPENAPI_FRAGMENT_TYPES if is_openapi_fragment else CONFIG_FILE_TYPES)


def read_text(path: Path) -> str:
    return _read_bytes(path).decode("utf-8-sig", errors="replace")


def _read_bytes(path: Path) -> bytes:
    try:
        with path.open("rb") as file:
            data = file.read(MAX_MESSAGE_BYTES + 1)
    except OSError as error:
        raise ConfigError(f"Cannot read the file: {error.strerror}. Check the path.") from None
    if len(data) > MAX_MESSAGE_BYTES:
        raise ConfigError(f"The file exceeds {SIZE_LIMIT}. Split it into smaller files.")
    return data


def _parse_json(data: bytes) -> Any:
    try:
        text = data.decode(json.detect_encoding(data))
        if not text.strip():
            return None
        try:
            value = json.loads(text, **_DECODER_HOOKS)
        except json.JSONDecodeError as error:
            value = _parse_with_comments(text, error)
        jsonio.check_limits(jsonio.encode(value))
    except UnicodeError:
        raise ConfigError("The file is not valid Unicode. Save it as UTF-8.") from None
    except RecursionError, TooLargeError:
        raise ConfigError(f"{TOO_DEEP.capitalize()}.") from None
    except ConfigError:
        raise
    except ValueError:
        raise ConfigError("A number has too many digits. Put it in quotes.") from None
    return value


def _parse_with_comments(text: str, strict_error: json.JSONDecodeError) -> Any:
    location = f"line {strict_error.lineno}, column {strict_error.colno}"
    error = strict_error
    if len(text) * (text.count("/*") + text.count('\\"')) <= _MAX_RESCANNED_CHARACTERS:
        try:
            return jsonc.loads(text, **_DECODER_HOOKS)
        except json.JSONDecodeError as jsonc_error:
            if jsonc_error.doc.rstrip() != text.rstrip():
                # These offsets refer to the text with comments removed.
                keys = _OBJECT_KEY.findall(jsonc_error.doc, 0, jsonc_error.pos)
                error = jsonc_error
                location = f"after the key {keys[-1]!r}" if keys else "at its start"
    hint = " Write each \\ in a path as \\\\." if "escape" in error.msg else ""
    raise ConfigError(f"Not valid JSON ({location}): {error.msg.removesuffix(' at')}.{hint}")


def _build_object(pairs: list[tuple[str, Any]]) -> jsonio.JsonObject:
    if len(result := dict(pairs)) < len(pairs):
        for key, value in pairs:
            if result[key] != value:
                raise ConfigError(f"Key {key!r} appears twice in one object. Remove the duplicate.")
    return result


def _parse_finite_float(literal: str) -> float:
    if not math.isfinite(number := float(literal)):
        raise ConfigError("A number is NaN, infinite or too large. Use a finite number or null.")
    return number


_DECODER_HOOKS: jsonio.JsonObject = {
    "object_pairs_hook": _build_object,
    "parse_float": _parse_finite_float,
    "parse_constant": _parse_finite_float,
}
