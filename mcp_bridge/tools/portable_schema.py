"""Rewrites an input schema into the subset of JSON Schema that every model API accepts.

The result is only for models, and may be less strict. Calls are still validated against the
original schema.
"""

from typing import Any

from mesh_core import json_schema
from mesh_core.encoding import jsonio
from mesh_core.encoding.jsonio import JsonObject
from mesh_core.json_schema import COMBINATORS, get_array, get_properties, map_subschemas

_REMOVED_KEYWORDS = ("$defs", "definitions", "$ref", "$dynamicRef", "$schema", "$id", "$anchor")
_NON_ROOT_KEYWORDS = (*COMBINATORS, "not", "if", "then", "else", "enum", "const")
# These move to the branch of their type when a list of types becomes `anyOf`.
_KEYWORDS_BY_TYPE = {"array": ("items",), "object": ("properties", "required")}

# References can expand without bound. Beyond these limits, only the target's `type` is inlined.
_MAX_INLINED_BYTES = 64 * 1024
_MAX_INLINED_DEPTH = 16


def build_portable_schema(schema: JsonObject) -> JsonObject:
    return _flatten_root(_SchemaRewriter(schema).rewrite(schema, ("#",), 0))


class _SchemaRewriter:
    def __init__(self, root: JsonObject) -> None:
        self._root = root
        self._remaining_bytes = _MAX_INLINED_BYTES

    def rewrite(self, schema: Any, ref_stack: tuple[str, ...], depth: int) -> Any:
        """`ref_stack` contains the references that are being expanded."""
        if not isinstance(schema, dict):
            return schema
        result = {key: value for key, value in schema.items() if key not in _REMOVED_KEYWORDS}
        result = map_subschemas(result, lambda child: self.rewrite(child, ref_stack, depth + 1))
        if isinstance(reference := schema.get("$ref"), str):
            result = _merge_schemas(self._expand_ref(reference, ref_stack, depth), result)
        return _split_type_list(result)

    def _expand_ref(self, reference: str, ref_stack: tuple[str, ...], depth: int) -> JsonObject:
        target = self._resolve_ref(reference)
        if reference not in ref_stack and depth < _MAX_INLINED_DEPTH and self._remaining_bytes > 0:
            self._remaining_bytes -= len(jsonio.encode(target))
            subschema: JsonObject = self.rewrite(target, (*ref_stack, reference), depth + 1)
            return subschema
        return {"type": target["type"]} if isinstance(target.get("type"), str) else {}

    def _resolve_ref(self, reference: str) -> JsonObject:
        """Returns `{}` unless `reference` is a local JSON pointer. Nothing is fetched."""
        is_pointer = reference[:2] in ("#", "#/")
        target = json_schema.resolve_pointer(self._root, reference[1:]) if is_pointer else None
        return target if isinstance(target, dict) else {}


def _split_type_list(schema: JsonObject) -> JsonObject:
    types = schema.get("type")
    if types == "array" and not isinstance(schema.get("items"), dict):
        return schema | {"items": {}}
    if not isinstance(types, list):
        return schema
    result = {key: value for key, value in schema.items() if key != "type"}
    if "anyOf" in result or not types:
        return result
    if len(types) == 1:
        return _split_type_list(result | {"type": types[0]})
    branches = []
    for type_name in types:
        keys = _KEYWORDS_BY_TYPE.get(str(type_name), ())
        moved_keywords = {key: result.pop(key) for key in keys if key in result}
        branches.append(_split_type_list({"type": type_name} | moved_keywords))
    return result | {"anyOf": branches}


def _flatten_root(schema: Any) -> JsonObject:
    """Merges the properties of all root-level branches into one object schema."""
    if not isinstance(schema, dict):
        return {}
    root = {key: value for key, value in schema.items() if key not in _NON_ROOT_KEYWORDS}
    for branch in get_array(schema, "allOf"):
        root = _merge_schemas(_select_object_keywords(_flatten_root(branch)), root)
    for keyword in ("anyOf", "oneOf"):
        if branches := [_flatten_root(b) for b in get_array(schema, keyword) if _can_be_object(b)]:
            root = _merge_schemas(_merge_union(branches), root)
    return root | {"type": "object"}


def _merge_union(branches: list[JsonObject]) -> JsonObject:
    variants_by_name: dict[str, dict[bytes, JsonObject]] = {}
    for branch in branches:
        for name, subschema in get_properties(branch).items():
            variants_by_name.setdefault(name, {})[jsonio.encode(subschema)] = subschema
    properties = {
        name: {"anyOf": list(variants.values())} if len(variants) > 1 else variants.popitem()[1]
        for name, variants in variants_by_name.items()
    }
    required_names = set.intersection(*(set(_get_required(branch)) for branch in branches))
    return _select_object_keywords({"properties": properties, "required": sorted(required_names)})


def _merge_schemas(base: JsonObject, override: JsonObject) -> JsonObject:
    properties = get_properties(base) | get_properties(override)
    required = list(dict.fromkeys(_get_required(base) + _get_required(override)))
    keywords = {"properties": properties, "required": required}
    return base | override | _select_object_keywords(keywords)


def _select_object_keywords(schema: JsonObject) -> JsonObject:
    return {key: schema[key] for key in ("properties", "required") if schema.get(key)}


def _can_be_object(schema: Any) -> bool:
    return isinstance(schema, dict) and schema.get("type", "object") == "object"


def _get_required(schema: JsonObject) -> list[str]:
    return [name for name in get_array(schema, "required") if isinstance(name, str)]
