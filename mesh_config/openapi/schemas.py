"""Converts an OpenAPI document's schemas to JSON Schema 2020-12."""

import re
from pathlib import PurePosixPath
from typing import Any, NamedTuple

from mesh_config.openapi.references import ReferenceResolver, Target
from mesh_core import json_schema
from mesh_core.encoding import jsonio
from mesh_core.encoding.jsonio import JsonObject
from mesh_core.errors import ConfigError
from mesh_core.json_schema import COMBINATORS, MAP_APPLICATORS, SUBSCHEMA_KEYWORDS, map_subschemas
from mesh_core.limits import MAX_MESSAGE_BYTES, SIZE_LIMIT, TOO_DEEP

# OpenAPI-specific keywords, and those that would change how a relocated `$ref` resolves.
_DROPPED_KEYWORDS = {
    "nullable",
    "discriminator",
    "xml",
    "externalDocs",
    "example",
    "$id",
    "$anchor",
    "$schema",
    "$defs",
    "definitions",
}
# Their values are not schemas, but may be references in a multi-file document.
_REFERENCEABLE_KEYWORDS = {
    *COMBINATORS,
    *MAP_APPLICATORS,
    "prefixItems",
    "enum",
    "required",
    "description",
}
_ANNOTATIONS = {
    "$ref",
    "title",
    "description",
    "default",
    "example",
    "examples",
    "deprecated",
    "nullable",
}
_OVERHEAD_BYTES = 4


class _Definition(NamedTuple):
    schema: Any
    targets: dict[Target, str]
    size: int


class SchemaConverter:
    def __init__(self, references: ReferenceResolver) -> None:
        self._references = references
        self._names: dict[Target, str] = {}
        self._used_names: set[str] = set()
        self._definitions: dict[Target, _Definition] = {}
        self._size = 0

    def inline_reference(self, schema: Any) -> Any:
        """Inlines the target of `$ref`, unless the reference has sibling constraints."""
        if isinstance(schema, dict) and not _ANNOTATIONS.issuperset(schema):
            return schema
        return self._references.resolve(schema)

    def add_size(self, size: int) -> None:
        """Limits the tools' total bytes: references let a small document expand to any size."""
        self._size += size
        if self._size > MAX_MESSAGE_BYTES:
            hint = "Remove unneeded operations."
            raise ConfigError(f"The tools' total size exceeds {SIZE_LIMIT}. {hint}")

    def bundle_schema(self, schema: JsonObject) -> JsonObject:
        """Returns `schema` with all its targets under `$defs`, so recursion is preserved."""
        worklist: dict[Target, str] = {}
        definitions: dict[Target, _Definition] = {}
        try:
            result: JsonObject = self._convert_schema(schema, worklist)
            while worklist:
                target, reference = worklist.popitem()
                definitions[target] = definition = self._get_definition(target, reference)
                worklist |= {k: v for k, v in definition.targets.items() if k not in definitions}
                self.add_size(definition.size)
        except RecursionError:
            # The values that `resolve_keywords` returns are inlined, so they cannot recurse.
            raise ConfigError(f"A schema is {TOO_DEEP}. Check its references.") from None
        if definitions:
            result["$defs"] = {self._names[k]: definitions[k].schema for k in sorted(definitions)}
        return result

    def resolve_keywords(self, schema: Any) -> Any:
        """Resolves a reference that is used as a keyword's value, as in `enum: {$ref: ...}`."""
        if not isinstance(schema, dict):
            return schema
        objects = {key: value for key, value in schema.items() if isinstance(value, dict)}
        # A property may itself be named `$ref`, and then its value is a schema.
        return schema | {
            key: self._references.resolve(value)
            for key, value in objects.items()
            if key in _REFERENCEABLE_KEYWORDS and isinstance(value.get("$ref"), str)
        }

    def _get_definition(self, target: Target, reference: str) -> _Definition:
        if target not in self._definitions:
            targets: dict[Target, str] = {}
            self._references.resolve({"$ref": reference})
            initial_size = self._size
            schema = self._convert_schema(self._references.get_target_node(reference), targets)
            self._definitions[target] = _Definition(schema, targets, self._size - initial_size)
            # `bundle_schema` counts the size once for each tool that uses the definition.
            self._size = initial_size
        return self._definitions[target]

    def _get_definition_name(self, target: Target) -> str:
        if target not in self._names:
            name = target.fragment.rpartition("/")[2] or PurePosixPath(target.file).stem
            name = re.sub(r"[^\w.-]", "_", name, flags=re.ASCII)
            while name in self._used_names:
                name = f"{name}_{len(self._used_names)}"
            self._names[target] = name
            self._used_names.add(name)
        return self._names[target]

    def _convert_schema(self, schema: Any, targets: dict[Target, str]) -> Any:
        """Adds each target of `schema` to `targets`, with one reference to it."""
        if not isinstance(schema, dict):
            return self._copy_data(schema)
        schema = self.resolve_keywords(schema)
        result: JsonObject = {}
        self.add_size(_OVERHEAD_BYTES)
        for key, value in schema.items():
            self.add_size(len(key) + _OVERHEAD_BYTES)
            if key == "$ref":
                target = self._references.locate(value)
                result[key] = f"#/$defs/{self._get_definition_name(target)}"
                targets[target] = value
            elif key == "example":
                result.setdefault("examples", [self._copy_data(value)])
            elif key not in _DROPPED_KEYWORDS and not key.startswith("x-"):
                if key in MAP_APPLICATORS and isinstance(value, dict):
                    self.add_size(sum(map(len, value)))
                result[key] = value if key in SUBSCHEMA_KEYWORDS else self._copy_data(value)
        result = map_subschemas(result, lambda child: self._convert_schema(child, targets))
        names, properties = result.get("required"), json_schema.get_properties(schema)
        if isinstance(names, bool):
            del result["required"]
        elif isinstance(names, list):
            result["required"] = [n for n in names if not self.is_read_only(properties.get(str(n)))]
        return _upgrade_keywords(result, nullable=schema.get("nullable") is True)

    def _copy_data(self, value: Any) -> Any:
        """In an example or a default, `$ref` is an ordinary key whose value is a plain string."""
        json_bytes = jsonio.encode(value)
        self.add_size(len(json_bytes))
        return jsonio.decode(json_bytes) if b'"$ref"' in json_bytes else value

    def is_read_only(self, schema: Any) -> bool:
        """Returns whether `schema` is `readOnly`: the server sets it, so requests may omit it."""
        schema = self._references.resolve(schema)
        return isinstance(schema, dict) and schema.get("readOnly") is True


def _upgrade_keywords(result: JsonObject, *, nullable: bool) -> JsonObject:
    """Rewrites OpenAPI 3.0 keywords as JSON Schema 2020-12."""
    json_schema.upgrade_exclusive_bounds(result)
    if not nullable:
        return result
    if any(key in result for key in ("$ref", *COMBINATORS)):
        return {"anyOf": [result, {"type": "null"}]}
    if isinstance(result.get("type"), str):
        result["type"] = [result["type"], "null"]
    if isinstance(result.get("enum"), list) and None not in result["enum"]:
        result["enum"] = [*result["enum"], None]
    return result
