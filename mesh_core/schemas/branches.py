"""Merges what the branches of a schema declare about one value."""

from collections.abc import Iterable
from typing import Any, Self

from mesh_core.encoding.jsonio import JsonObject
from mesh_core.errors import ConfigError
from mesh_core.json_schema import get_array, get_properties, list_types
from mesh_core.schemas.graph import SchemaNode, build_schema_graph, find_branches

_TYPE_NAMES = {
    str: "string",
    bool: "boolean",
    int: "integer",
    float: "number",
    list: "array",
    dict: "object",
    type(None): "null",
}


class Branches:
    """The merged declarations of `roots` and of every subschema reachable through combinators."""

    def __init__(self, roots: Iterable[SchemaNode]) -> None:
        self.roots = tuple(roots)
        self.types: set[str] = set()
        # The names that at least one branch requires.
        self.required: set[str] = set()
        self.declares_other_properties = False
        self._accepts_any_string = False
        self._enumerated_strings: set[str] = set()
        properties: dict[str, list[Any]] = {}
        other_properties: list[Any] = []
        # Each branch's `prefixItems`, followed by its `items`.
        item_lists: list[list[Any]] = []
        for keywords in find_branches(self.roots):
            self._add_types(keywords)
            self.required.update(get_array(keywords, "required"))
            for name, subschema in get_properties(keywords).items():
                properties.setdefault(name, []).append(subschema)
            if keywords.get("patternProperties"):
                self.declares_other_properties = True
            elif subschema := keywords.get("additionalProperties"):
                self.declares_other_properties = True
                other_properties.append(subschema)
            if "items" in keywords or "prefixItems" in keywords:
                item_lists.append([*keywords.get("prefixItems", ()), keywords.get("items")])
        self.properties = {name: _select_nodes(each) for name, each in properties.items()}
        self._other_properties = _select_nodes(other_properties)
        # By index. The last entry also describes every later item.
        self.items = [
            _select_nodes(each[min(index, len(each) - 1)] for each in item_lists)
            for index in range(max(map(len, item_lists), default=0))
        ]

    @classmethod
    def from_schema(cls, schema: JsonObject) -> Self:
        try:
            return cls([build_schema_graph(schema).root])
        except ValueError as error:
            raise ConfigError(f"The tool's schema is not valid: {error}.") from None

    def _add_types(self, keywords: JsonObject) -> None:
        types = list_types(keywords)
        values = [keywords["const"]] if "const" in keywords else get_array(keywords, "enum")
        self.types.update(types or (_TYPE_NAMES[type(value)] for value in values))
        self._enumerated_strings.update(value for value in values if isinstance(value, str))
        self._accepts_any_string |= "string" in types and not values

    @property
    def is_untyped(self) -> bool:
        return self.types <= {"null"}

    def accepts_type(self, name: str) -> bool:
        return name in self.types or self.is_untyped

    def accepts_string(self, text: str) -> bool:
        return self._accepts_any_string or text in self._enumerated_strings

    def get_property(self, name: str) -> Branches:
        return Branches(self.properties.get(name, self._other_properties))

    def find_always_required(self) -> set[str]:
        """Returns the required names, without those that only `anyOf` or `oneOf` requires."""
        branches = find_branches(self.roots, ("allOf",))
        return {name for keywords in branches for name in get_array(keywords, "required")}


def _select_nodes(subschemas: Iterable[Any]) -> frozenset[SchemaNode]:
    return frozenset(each for each in subschemas if isinstance(each, SchemaNode))
