"""Finds the parts of a schema graph on which the native validator's cost is bounded."""

from collections import Counter
from contextlib import suppress
from graphlib import CycleError, TopologicalSorter

from mesh_core.encoding import jsonio
from mesh_core.json_schema import IN_PLACE_APPLICATORS, UNEVALUATED_APPLICATORS
from mesh_core.schemas.graph import SchemaNode

# Bounds on the subschemas that the native validator applies to one value, written out as a tree.
_MAX_TREE_BYTES = 64 * 1024
_MAX_TREE_DEPTH = 32
# The native validator recurses this many levels for each level of the instance.
_MAX_IN_PLACE_DEPTH = 8

_ARRAY_APPLICATORS = frozenset({"items", "prefixItems", "contains"})
# A container type, and a member's name or index. None selects every member.
type _Selector = tuple[type, str | int | None]


def measure_tree_sizes(nodes: list[SchemaNode]) -> dict[SchemaNode, int]:
    """Returns the size in bytes of each node whose subgraph is small when expanded to a tree."""
    children = {node: [edge.target for edge in node.list_edges()] for node in nodes}
    sorter = TopologicalSorter(children)
    # The sorter still yields every node that reaches no cycle, one level at a time.
    with suppress(CycleError):
        sorter.prepare()
    sizes: dict[SchemaNode, int] = {}
    for _ in range(_MAX_TREE_DEPTH):
        for node in sorter.get_ready():
            size = _measure_own_size(node) + sum(sizes[child] for child in children[node])
            if size <= _MAX_TREE_BYTES and UNEVALUATED_APPLICATORS.isdisjoint(node.keywords):
                sizes[node] = size
                sorter.done(node)
    return sizes


def is_unambiguous(nodes: list[SchemaNode], tree_sizes: dict[SchemaNode, int]) -> bool:
    """Whether at most one recursive path leads to each value, as in the schema of a tree.

    Each node must follow those that it applies in place.
    """
    summaries: dict[SchemaNode, tuple[int, int, Counter[_Selector]]] = {}
    for node in nodes:
        if node in tree_sizes:
            continue
        size, depth, selectors = _measure_own_size(node), 1, Counter[_Selector]()
        for keyword, key, target in node.list_edges():
            if target in tree_sizes:
                size += tree_sizes[target]
            elif keyword in IN_PLACE_APPLICATORS:
                target_size, target_depth, target_selectors = summaries[target]
                size, depth = size + target_size, max(depth, target_depth + 1)
                selectors.update(target_selectors)
            else:
                member = key if keyword in ("properties", "prefixItems") else None
                selectors[list if keyword in _ARRAY_APPLICATORS else dict, member] += 1
            if size > _MAX_TREE_BYTES or depth > _MAX_IN_PLACE_DEPTH:
                return False
        has_overlap = any(
            count > 1 or (member is not None and (container, None) in selectors)
            for (container, member), count in selectors.items()
        )
        if has_overlap or not UNEVALUATED_APPLICATORS.isdisjoint(node.keywords):
            return False
        summaries[node] = size, depth, selectors
    return True


def _measure_own_size(node: SchemaNode) -> int:
    return len(jsonio.encode(node.map_subschemas(lambda _: True)))
