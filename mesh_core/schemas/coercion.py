"""Converts strings to the types that a schema expects, and drops nulls that mean "unset"."""

import math
import re
from contextlib import suppress
from functools import cache
from itertools import chain, repeat
from typing import Any

from mesh_core.encoding import jsonio
from mesh_core.errors import TooLargeError
from mesh_core.limits import MAX_DEPTH
from mesh_core.schemas.branches import Branches
from mesh_core.schemas.graph import SchemaNode
from mesh_core.settings import parse_boolean

_INTEGER = re.compile(r"[+-]?[0-9]{1,4000}")
_NUMBER = re.compile(r"[+-]?([0-9]+(\.[0-9]*)?|\.[0-9]+)([eE][+-]?[0-9]+)?")


def coerce_arguments(arguments: Any, root: SchemaNode, *, converts_strings: bool) -> Any:
    """Returns a copy. Each set of subschemas is examined once, however many values it describes."""
    return _Coercer(converts_strings).coerce_value(arguments, frozenset([root]))


class _Coercer:
    def __init__(self, converts_strings: bool) -> None:
        self._converts_strings = converts_strings
        self._get_branches = cache(Branches)

    def coerce_value(self, value: Any, nodes: frozenset[SchemaNode] | None, depth: int = 0) -> Any:
        if not nodes or depth > MAX_DEPTH:
            return value
        branches = self._get_branches(nodes)
        if isinstance(value, str) and self._converts_strings:
            value = convert_string(value, branches)
        if isinstance(value, list) and (items := branches.items):
            item_nodes = zip(value, chain(items, repeat(items[-1])), strict=False)
            return [self.coerce_value(item, each, depth + 1) for item, each in item_nodes]
        if not isinstance(value, dict):
            return value
        return {
            name: self.coerce_value(member, branches.properties.get(name), depth + 1)
            for name, member in value.items()
            if member is not None or self._should_keep_null(branches, name)
        }

    def _should_keep_null(self, branches: Branches, name: str) -> bool:
        types = self._get_branches(branches.properties.get(name, frozenset())).types
        return name in branches.required or not types or "null" in types


def convert_string(text: str, branches: Branches) -> object:
    """Returns `text` converted to one of `branches.types`, or unchanged if it is a valid string."""
    if branches.accepts_string(text):
        return text
    types = branches.types
    token = text.strip()
    if "integer" in types and _INTEGER.fullmatch(token):
        return int(token)
    is_number = "number" in types and _NUMBER.fullmatch(token)
    if is_number and math.isfinite(number := float(token)):
        # A long id would lose digits as a float.
        return int(token) if abs(number) >= 2**53 and _INTEGER.fullmatch(token) else number
    if "boolean" in types and (boolean := parse_boolean(token)) is not None:
        return boolean
    if {"{": "object", "[": "array"}.get(token[:1]) in types:
        with suppress(ValueError, TooLargeError):
            return jsonio.decode(token.encode())
    return text
