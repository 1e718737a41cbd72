"""Looks up what a tool's schema declares about an argument."""

from collections.abc import Sequence
from functools import cached_property

from mesh_core.encoding.jsonio import JsonObject
from mesh_core.json_schema import get_properties, list_types
from mesh_core.schemas.graph import SchemaNode, build_schema_graph, find_branches


class Declarations:
    def __init__(self, schema: JsonObject) -> None:
        self._schema = schema

    @cached_property
    def arguments(self) -> dict[str, list[JsonObject]]:
        """Every subschema that applies to each declared argument."""
        names = (name for root in self._roots for name in get_properties(root))
        return {name: _find_property(self._roots, name) for name in names}

    @cached_property
    def integer_arguments(self) -> frozenset[str]:
        """The arguments whose numbers, or whose items' numbers, can only be integers."""

        def is_integer(schemas: list[JsonObject]) -> bool:
            schemas = schemas + find_branches(schema.get("items") for schema in schemas)
            types = [name for schema in schemas for name in list_types(schema)]
            return "integer" in types and "number" not in types

        return frozenset(name for name, schemas in self.arguments.items() if is_integer(schemas))

    def is_declared(self, path: Sequence[str]) -> bool:
        """Whether the schema names the argument `path[0]`, and each nested property after it."""
        schemas = self.arguments.get(path[0], [])
        for name in path[1:]:
            schemas = _find_property(schemas, name)
        return bool(schemas)

    @cached_property
    def _roots(self) -> list[JsonObject]:
        try:
            return find_branches([build_schema_graph(self._schema).root])
        except ValueError:
            # An invalid schema is possible here only for a call that skips validation.
            return []


def _find_property(parents: list[JsonObject], name: str) -> list[JsonObject]:
    nodes = (get_properties(parent).get(name) for parent in parents)
    return find_branches(SchemaNode({}) if node is True else node for node in nodes)
