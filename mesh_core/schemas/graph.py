"""Converts a JSON Schema of any draft to a graph that has no references.

An edge leads to a subschema, whichever kind of reference named it. Every cycle in the graph
descends into the instance, so a node's result for an instance does not depend on the path to it.
"""

import sys
from collections.abc import Callable, Generator, Iterable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from mesh_core.encoding import jsonio
from mesh_core.encoding.jsonio import JsonObject
from mesh_core.json_schema import (
    COMBINATORS,
    IN_PLACE_APPLICATORS,
    REFERENCE_KEYWORDS,
    get_array,
    locate_subschemas,
    map_subschemas,
    upgrade_exclusive_bounds,
)
from mesh_core.schemas.references import DynamicScope, ReferenceResolver, Subschema

# A subschema is copied for each dynamic scope, and for each path through an in-place cycle.
MAX_COPIED_BYTES = 2 * 1024 * 1024
_COPY_OVERHEAD_BYTES = 64

_DRAFT_4_KEYWORDS = {
    *("type", "enum", "pattern", "minLength", "maxLength"),
    *("multipleOf", "minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum"),
    *("items", "additionalItems", "minItems", "maxItems", "uniqueItems"),
    *("properties", "patternProperties", "additionalProperties", "dependencies"),
    *("required", "minProperties", "maxProperties", *COMBINATORS, "not", "$ref"),
}
_DRAFT_6_KEYWORDS = _DRAFT_4_KEYWORDS | {"const", "contains", "propertyNames"}
_DRAFT_7_KEYWORDS = _DRAFT_6_KEYWORDS | {"if", "then", "else"}
_SINCE_2019_KEYWORDS = _DRAFT_7_KEYWORDS | {
    *("dependentRequired", "dependentSchemas", "minContains", "maxContains"),
    *("unevaluatedItems", "unevaluatedProperties"),
}
_KEYWORDS_BY_DRAFT = {
    4: _DRAFT_4_KEYWORDS,
    6: _DRAFT_6_KEYWORDS,
    7: _DRAFT_7_KEYWORDS,
    2019: _SINCE_2019_KEYWORDS | {"$recursiveRef"},
    2020: _SINCE_2019_KEYWORDS | {"$dynamicRef", "prefixItems"},
}


@dataclass(eq=False, slots=True)
class SchemaNode:
    # Those of draft 2020-12, and `dependencies`. Each subschema is a `SchemaNode` or a boolean.
    keywords: JsonObject = field(repr=False)

    def list_edges(self) -> list[SchemaEdge]:
        return [
            SchemaEdge(keyword, key, container[key])
            for keyword, container, key in locate_subschemas(dict(self.keywords))
            if isinstance(container[key], SchemaNode)
        ]

    def map_subschemas(self, convert: Callable[[SchemaNode], Any]) -> JsonObject:
        """Returns a copy of `keywords`, with `convert` applied to each node in it."""
        return map_subschemas(self.keywords, lambda s: convert(s) if type(s) is SchemaNode else s)


class SchemaEdge(NamedTuple):
    keyword: str
    # The name or index under `keyword`, if its value contains several subschemas.
    key: str | int
    target: SchemaNode


class SchemaGraph(NamedTuple):
    root: SchemaNode
    # Each node follows those that it applies in place.
    nodes: list[SchemaNode]
    # One for the document, and one more for each `$id` and meta-schema in it.
    resource_count: int


def build_schema_graph(schema: JsonObject) -> SchemaGraph:
    """Raises `ValueError`."""
    resolver = ReferenceResolver(jsonio.decode(jsonio.encode(schema)))
    builder = _GraphBuilder(resolver)
    return SchemaGraph(builder.build_root(), builder.nodes, resolver.resource_count)


def find_branches(
    nodes: Iterable[Any], combinators: Iterable[str] = COMBINATORS
) -> list[JsonObject]:
    """Returns the keywords of `nodes` and of every node reachable through `combinators`."""
    visited: dict[SchemaNode, JsonObject] = {}
    stack = list(nodes)
    while stack:
        node = stack.pop()
        if isinstance(node, SchemaNode) and node not in visited:
            visited[node] = keywords = node.keywords
            stack += [branch for key in combinators for branch in get_array(keywords, key)]
    return list(visited.values())


type _Key = tuple[int, DynamicScope]
# Yields each in-place subschema, is sent its node, and returns its own node.
type _Conversion = Generator[tuple[Subschema, DynamicScope], Any, Any]


class _GraphBuilder:
    def __init__(self, resolver: ReferenceResolver) -> None:
        self.nodes: list[SchemaNode] = []
        self._resolver = resolver
        # Each node, and the subschemas of the in-place cycle that it unrolls.
        self._converted: dict[_Key, tuple[Any, set[_Key]]] = {}
        self._pending_children: list[tuple[Any, str | int, Subschema, DynamicScope]] = []
        # The subschemas being converted for one instance, with their depths.
        self._active: dict[_Key, int] = {}
        self._cycle_depth = sys.maxsize
        self._cycle_members: list[_Key] = []
        self._visited_ids: set[int] = set()
        self._copied_bytes = 0

    def build_root(self) -> SchemaNode:
        root = SchemaNode({"allOf": [self._run_conversion(self._resolver.root, frozenset())]})
        self.nodes.append(root)
        while self._pending_children:
            container, key, subschema, scope = self._pending_children.pop()
            container[key] = self._run_conversion(subschema, scope)
        return root

    def _run_conversion(self, subschema: Subschema, scope: DynamicScope) -> Any:
        """Uses an explicit stack, since a chain of references can exceed the recursion limit."""
        stack, result = [self._convert_subschema(subschema, scope)], None
        while stack:
            try:
                stack.append(self._convert_subschema(*stack[-1].send(result)))
                result = None
            except StopIteration as stop:
                stack.pop()
                result = stop.value
        return result

    def _convert_subschema(self, subschema: Subschema, scope: DynamicScope) -> _Conversion:
        if not isinstance(subschema.contents, dict):
            return subschema.contents
        scope = self._resolver.extend_scope(scope, subschema.resource)
        key = id(subschema.contents), scope
        if key in self._active:
            # The specification leaves such a cycle undefined. OpenAPI documents have one where a
            # subtype refers back to its `oneOf`, and mean that the second entry always matches.
            self._cycle_depth = min(self._cycle_depth, self._active[key])
            return True
        if key in self._converted:
            node, cycle = self._converted[key]
            if self._active.keys().isdisjoint(cycle):
                return node

        depth = self._active[key] = len(self._active)
        outer_cycle_depth, self._cycle_depth = self._cycle_depth, sys.maxsize
        first_member = len(self._cycle_members)
        node = yield from self._build_node(subschema, scope)
        del self._active[key]
        if self._cycle_depth < depth:
            # The node depends on which subschemas are active, so it is not reused.
            self._cycle_members.append(key)
        else:
            self._converted[key] = node, set(self._cycle_members[first_member:])
            del self._cycle_members[first_member:]
        self._cycle_depth = min(self._cycle_depth, outer_cycle_depth)
        return node

    def _build_node(self, subschema: Subschema, scope: DynamicScope) -> _Conversion:
        keywords = _translate_keywords(subschema.contents, subschema.draft)
        self._count_copy(subschema, keywords)
        references = [key for key in REFERENCE_KEYWORDS if keywords.pop(key, None) is not None]
        for keyword, container, key in locate_subschemas(keywords):
            child = self._resolver.get_child(subschema, container[key])
            if keyword in IN_PLACE_APPLICATORS:
                container[key] = yield child, scope
            else:
                self._pending_children.append((container, key, child, scope))
        for keyword in references:
            referent = self._resolver.resolve_reference(subschema, keyword, scope)
            target = yield referent, scope
            # A lone reference needs no node, except that the graph must show a chain's length.
            if not keywords and len(references) == 1 and not _has_reference(referent.contents):
                return target
            keywords["allOf"] = [*keywords.get("allOf", ()), target]
        self.nodes.append(SchemaNode(keywords))
        return self.nodes[-1]

    def _count_copy(self, subschema: Subschema, keywords: JsonObject) -> None:
        if id(subschema.contents) in self._visited_ids:
            self._copied_bytes += _COPY_OVERHEAD_BYTES + len(jsonio.encode(keywords))
            if self._copied_bytes > MAX_COPIED_BYTES:
                limit = f"the limit of {MAX_COPIED_BYTES >> 20} MiB"
                raise ValueError(f"its dynamic or circular references expand to more than {limit}")
        self._visited_ids.add(id(subschema.contents))


def _has_reference(schema: JsonObject | bool) -> bool:
    return isinstance(schema, dict) and not schema.keys().isdisjoint(REFERENCE_KEYWORDS)


def _translate_keywords(schema: JsonObject, draft: int) -> JsonObject:
    """The keywords of `schema` that affect validation in `draft`, as draft 2020-12 writes them."""
    if draft <= 7 and "$ref" in schema:
        return {"$ref": schema["$ref"]}
    known_keywords = _KEYWORDS_BY_DRAFT[draft]
    keywords = {key: value for key, value in schema.items() if key in known_keywords}
    additional_items = keywords.pop("additionalItems", None)
    if isinstance(keywords.get("items"), list):
        if prefix_items := keywords.pop("items"):
            keywords["prefixItems"] = prefix_items
        if additional_items is not None:
            keywords["items"] = additional_items
    upgrade_exclusive_bounds(keywords)
    return keywords
