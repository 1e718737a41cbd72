"""Finds the subschemas of a JSON Schema, in drafts 4 to 2020-12.

Schemas come from upstreams and may be malformed, so no function assumes a keyword's type.
"""

from collections.abc import Callable, Container, Iterator
from typing import Any

lazy from referencing import Registry, Resource
lazy from referencing.exceptions import Unresolvable

from mesh_core.encoding.jsonio import JsonObject

REFERENCE_KEYWORDS = ("$ref", "$dynamicRef", "$recursiveRef")
COMBINATORS = ("anyOf", "oneOf", "allOf")
DEFINITION_KEYWORDS = frozenset({"$defs", "definitions"})
_DEPENDENCY_APPLICATORS = frozenset({"dependentSchemas", "dependencies"})
# Applicators that map names to subschemas. The others contain one subschema or an array of them.
MAP_APPLICATORS = _DEPENDENCY_APPLICATORS | {"properties", "patternProperties"}
# Applicators whose subschemas apply to the instance itself, and not to its members.
IN_PLACE_APPLICATORS = _DEPENDENCY_APPLICATORS | {*COMBINATORS, "not", "if", "then", "else"}
UNEVALUATED_APPLICATORS = frozenset({"unevaluatedProperties", "unevaluatedItems"})
APPLICATORS = (IN_PLACE_APPLICATORS | MAP_APPLICATORS | UNEVALUATED_APPLICATORS).union(
    ("additionalProperties", "propertyNames", "items", "prefixItems", "additionalItems", "contains")
)
SUBSCHEMA_KEYWORDS = APPLICATORS | DEFINITION_KEYWORDS | {"contentSchema"}
_MAP_KEYWORDS = MAP_APPLICATORS | DEFINITION_KEYWORDS


def locate_subschemas(
    schema: JsonObject, keywords: Container[str] = SUBSCHEMA_KEYWORDS
) -> Iterator[tuple[str, Any, str | int]]:
    """Yields the keyword, container and key of each direct subschema under `keywords`.

    Replaces each array or map of subschemas in `schema` with a copy, so a caller that passes a
    shallow copy can assign to `container[key]` without changing the original.
    """
    for keyword, value in schema.items():
        if keyword not in keywords:
            continue
        if isinstance(value, list) or (keyword in _MAP_KEYWORDS and isinstance(value, dict)):
            container = schema[keyword] = value.copy()
            keys = range(len(value)) if isinstance(value, list) else value
            yield from ((keyword, container, key) for key in keys)
        else:
            yield keyword, schema, keyword


def map_subschemas(
    schema: JsonObject, convert: Callable[[Any], Any], keywords: Container[str] = SUBSCHEMA_KEYWORDS
) -> JsonObject:
    """Returns a copy of `schema`, with `convert` applied to each direct subschema."""
    result = dict(schema)
    for _, container, key in locate_subschemas(result, keywords):
        container[key] = convert(container[key])
    return result


def get_properties(schema: Any) -> JsonObject:
    properties = schema.get("properties") if isinstance(schema, dict) else None
    return properties if isinstance(properties, dict) else {}


def get_array(schema: Any, keyword: str) -> list[Any]:
    """Returns the value of `keyword` if it is an array, and otherwise an empty list."""
    value = schema.get(keyword) if isinstance(schema, dict) else None
    return value if isinstance(value, list) else []


def list_types(schema: Any) -> list[str]:
    """Returns the names in `type`. Empty if `schema` does not restrict the type."""
    value = schema.get("type") if isinstance(schema, dict) else None
    return [value] if isinstance(value, str) else list(map(str, get_array(schema, "type")))


def list_alternatives(schema: Any) -> list[Any]:
    """Returns the branches of `anyOf` or `oneOf`, or else `schema` alone."""
    return get_array(schema, "anyOf") or get_array(schema, "oneOf") or [schema]


def upgrade_exclusive_bounds(schema: JsonObject) -> None:
    """Replaces the boolean `exclusiveMinimum` and `exclusiveMaximum` of draft 4 with numbers."""
    for flag, bound in (("exclusiveMinimum", "minimum"), ("exclusiveMaximum", "maximum")):
        if isinstance(schema.get(flag), bool) and schema.pop(flag) and bound in schema:
            schema[flag] = schema.pop(bound)


def resolve_pointer(document: Any, pointer: str) -> Any:
    """Returns the target of a percent-encoded JSON Pointer, or None. Nothing is fetched."""
    try:
        return Resource.opaque(document).pointer(pointer, Registry[Any]().resolver()).contents
    except Unresolvable, TypeError, ValueError:
        return None
