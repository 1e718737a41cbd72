"""Bounds the work that pydantic does to convert an argument of a recursive union type.

Pydantic tries every member of a union that has no discriminator, and each member converts the
nested values again. The work therefore multiplies with each level of the argument.
"""

from collections.abc import Callable
from itertools import chain, repeat
from typing import Any

import invoker_service
from invoker_service import NotRunError
from mesh_core.encoding.jsonio import JsonObject
from mesh_core.json_schema import get_array, get_properties
from mesh_core.model.tool_errors import ToolValidationError
lazy from mesh_core.schemas.graph import SchemaNode, build_schema_graph

Converter = Callable[[Any], Any]
# The maximum average number of times that a subschema is applied to a value.
MAX_REPETITIONS = 64
# Additional steps, which allow deeper nesting in a small argument. They take about 0.2 s.
MAX_EXTRA_STEPS = 500_000


def limit_conversion_cost(name: str, schema: JsonObject, convert: Converter) -> Converter:
    """Wraps `convert` to reject an argument whose conversion would exceed the step limit."""
    graph = build_schema_graph(schema)
    if invoker_service.is_unambiguous(graph.nodes, invoker_service.measure_tree_sizes(graph.nodes)):
        return convert

    def convert_with_limit(value: Any) -> Any:
        if not _is_within_step_limit(graph.root, value):
            message = (
                f"The argument {name!r} is nested too deeply for its type, a recursive union"
                " without a discriminator. Reduce its depth, or add `Field(discriminator=...)`."
            )
            raise NotRunError from ToolValidationError(message, details={"parameter": name})
        return convert(value)

    return convert_with_limit


def _is_within_step_limit(root: SchemaNode, argument: Any) -> bool:
    memo: dict[tuple[SchemaNode, int], int] = {}

    def count_steps(node: Any, value: Any) -> int:
        if not isinstance(node, SchemaNode):
            return 0
        if (key := (node, id(value))) in memo:
            return memo[key]
        keywords = node.keywords
        # Pydantic emits `oneOf` for a discriminated union, and tries only one member of it.
        total = 1 + max([count_steps(b, value) for b in get_array(keywords, "oneOf")], default=0)
        for branch in get_array(keywords, "allOf") + get_array(keywords, "anyOf"):
            total += count_steps(branch, value)
        if isinstance(value, dict):
            properties, extra_node = get_properties(keywords), keywords.get("additionalProperties")
            for name, member in value.items():
                total += count_steps(properties.get(name, extra_node), member)
        elif isinstance(value, list | tuple):
            item_nodes = chain(get_array(keywords, "prefixItems"), repeat(keywords.get("items")))
            for item_node, item in zip(item_nodes, value, strict=False):
                total += count_steps(item_node, item)
        memo[key] = total
        return total

    try:
        return count_steps(root, argument) <= MAX_EXTRA_STEPS + MAX_REPETITIONS * len(memo)
    except RecursionError:
        return False
