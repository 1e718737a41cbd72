"""Parses a tool's command-line arguments: one JSON object, or `key=value` pairs."""

from collections.abc import Sequence
from contextlib import suppress
from typing import Any

from mesh_core.encoding import jsonio
from mesh_core.encoding.jsonio import JsonObject
from mesh_core.errors import MeshError, TooLargeError
from mesh_core.schemas.branches import Branches

_USAGE_HINT = """Pass key=value pairs, or one JSON object such as '{"key": "value"}'."""


class ArgumentsError(MeshError):
    """The command-line tokens cannot be parsed as tool arguments."""


def parse_arguments(tokens: Sequence[str], schema: JsonObject) -> JsonObject:
    if not any(token.lstrip().startswith(("{", "[")) for token in tokens):
        return _parse_pairs(tokens, Branches.from_schema(schema))
    if len(tokens) > 1:
        raise ArgumentsError(f"JSON cannot be mixed with other arguments. {_USAGE_HINT}")
    try:
        arguments = jsonio.decode(tokens[0].encode())
    except (ValueError, TooLargeError) as error:
        raise ArgumentsError(f"The arguments are not valid JSON ({error}). {_USAGE_HINT}") from None
    if not isinstance(arguments, dict):
        raise ArgumentsError(f"The arguments must be an object, not a list. {_USAGE_HINT}")
    return arguments


def _parse_pairs(tokens: Sequence[str], parameters: Branches) -> JsonObject:
    arguments: JsonObject = {}
    for token in tokens:
        key, separator, raw_value = token.partition("=")
        if not (separator and (key := key.strip())):
            raise ArgumentsError(f"{token!r} is not a key=value pair. {_USAGE_HINT}")
        if key in arguments:
            raise ArgumentsError(f"""{key!r} is duplicated. Pass a list as {key}='["a", "b"]'.""")
        if raw_value.lower() == "null":
            raise ArgumentsError(f"{token!r} is ambiguous (null or string). Omit it, or use JSON.")
        arguments[key] = parse_value(raw_value, parameters.get_property(key))
    return arguments


def parse_value(text: str, parameter: Branches) -> Any:
    """Parses a boolean or JSON if `parameter` accepts it. Other text is left to the coercion.

    The coercion never converts text that is valid as a string, or whose parameter has no type.
    """
    if text.lower() in ("true", "false") and parameter.accepts_type("boolean"):
        return text.lower() == "true"
    if text.startswith(("[", "{")) and parameter.accepts_type(
        "array" if text[0] == "[" else "object"
    ):
        with suppress(ValueError, TooLargeError):
            return jsonio.decode(text.encode())
    return text
