"""Evaluates a schema graph, visiting each node at most once for each value in the instance.

The native validator's time can be exponential in references and `unevaluated*` keywords, and its
recursion can overflow the stack. So this module follows those edges itself, with a memo table and
an explicit stack. The native validator gets each assertion, and each small acyclic subgraph.
"""

from collections import Counter
from collections.abc import Callable, Generator, Set
from typing import Any, NamedTuple

from jsonschema_rs import ValidationError, Validator

from invoker_service.schemas.compiler import compile_validator
from invoker_service.schemas.cost import is_unambiguous, measure_tree_sizes
from mesh_core.encoding import jsonio
from mesh_core.encoding.jsonio import JsonObject
from mesh_core.json_schema import APPLICATORS, IN_PLACE_APPLICATORS, UNEVALUATED_APPLICATORS
from mesh_core.schemas.graph import SchemaNode, build_schema_graph

# For all the subgraphs of one schema that are written out as trees.
_MAX_TOTAL_INLINED_BYTES = 512 * 1024

# The keyword of a failure that the native validator found in an inlined subgraph, or in assertions.
_IN_SUBGRAPH, _IN_ASSERTIONS = "(subgraph)", "(assertions)"
# The keyword and predicate of a failure of the schema `false`.
_FALSE_SCHEMA = "falseSchema", "is not allowed"
_NO_MEMBERS: frozenset[str | int] = frozenset()


class SchemaViolation(NamedTuple):
    path: list[str | int]
    keyword: str
    message: str
    # The name that a `required` keyword lacks.
    missing_property: str | None = None


class _Failure(NamedTuple):
    """Cheap to build, since most failures only rule out a branch."""

    node: SchemaNode | bool
    value: Any
    keyword: str
    # Completes a sentence whose subject is `value`.
    predicate: str = ""
    path: tuple[str | int, ...] = ()


# A success contains the evaluated names or indexes, if `collects` was set.
type _Result = _Failure | Set[str | int]
type _Keys = set[str | int]
# A subschema, the value to apply it to, and `collects`.
type _Request = tuple[SchemaNode | bool, Any, bool]
type _Evaluation = Generator[_Request, _Result, _Result]
type _Application = Generator[_Request, _Result, _Failure | None]


class _CompiledNode:
    def __init__(self, node: SchemaNode) -> None:
        keywords = node.keywords
        assertions = {key: value for key, value in keywords.items() if key not in APPLICATORS}
        if dependencies := keywords.get("dependencies"):
            assertions["dependencies"] = {k: v for k, v in dependencies.items() if type(v) is list}
        if keywords.get("additionalProperties") is False:
            # The native message lists every unexpected name.
            assertions["additionalProperties"] = False
            for keyword in ("properties", "patternProperties"):
                assertions[keyword] = dict.fromkeys(keywords.get(keyword, ()), True)
        self.assertions = compile_validator(assertions)
        self.patterns = [
            (compile_validator({"pattern": pattern}).is_valid, subschema)
            for pattern, subschema in keywords.get("patternProperties", {}).items()
        ]
        self.has_in_place = not IN_PLACE_APPLICATORS.isdisjoint(keywords)
        self.has_unevaluated = not UNEVALUATED_APPLICATORS.isdisjoint(keywords)


class SchemaEvaluator:
    """Raises `ValueError` for a reference that has no target. The instance must be acyclic."""

    def __init__(self, schema: JsonObject) -> None:
        self._graph = graph = build_schema_graph(schema)
        self.root = graph.root
        in_degrees = Counter(edge.target for node in graph.nodes for edge in node.list_edges())
        self._shared_nodes = {node for node, count in in_degrees.items() if count > 1}
        self._tree_sizes = measure_tree_sizes(graph.nodes)
        self._inline_budget = _MAX_TOTAL_INLINED_BYTES
        self._inlined: dict[SchemaNode, Callable[[Any], bool] | None] = {}
        self._compiled: dict[SchemaNode, _CompiledNode] = {}

    @property
    def is_finite(self) -> bool:
        """True only if the graph is known to have no cycle."""
        return self.root in self._tree_sizes

    def is_native_cost_bounded(self) -> bool:
        """Whether the native validator, which is far faster, can validate the whole schema."""
        # It compiles a resource again for each dynamic scope in which it is reached.
        has_one_resource = self._graph.resource_count == 1
        return has_one_resource and is_unambiguous(self._graph.nodes, self._tree_sizes)

    def check_keywords(self) -> None:
        """Raises `ValueError` for a malformed keyword, which would otherwise fail a call."""
        shallow_schemas = [node.map_subschemas(lambda _: True) for node in self._graph.nodes]
        compile_validator({"allOf": shallow_schemas})

    def is_valid(self, value: Any) -> bool:
        if is_valid := self._get_inlined_validator(self.root):
            return is_valid(value)
        return not isinstance(self._run_evaluation(self.root, value), _Failure)

    def find_violation(self, value: Any) -> SchemaViolation | None:
        result: _Result = _Failure(self.root, value, _IN_SUBGRAPH)
        path: list[str | int] = []
        while isinstance(result, _Failure):
            path += result.path
            if isinstance(result.node, SchemaNode) and result.keyword == _IN_SUBGRAPH:
                result = self._run_evaluation(result.node, result.value)
            elif isinstance(result.node, SchemaNode) and result.keyword == _IN_ASSERTIONS:
                validator = self._compiled[result.node].assertions
                violation = find_native_error(validator, result.value)
                return violation and violation._replace(path=path)
            else:
                message = f"{_format_value(result.value)} {result.predicate}"
                return SchemaViolation(path, result.keyword, message)
        return None

    def _get_inlined_validator(self, node: SchemaNode) -> Callable[[Any], bool] | None:
        if node not in self._inlined:
            size, is_valid = self._tree_sizes.get(node), None
            if size is not None and size <= self._inline_budget:
                self._inline_budget -= size
                is_valid = compile_validator(_inline_subschemas(node)).is_valid
            self._inlined[node] = is_valid
        return self._inlined[node]

    def _run_evaluation(self, root: SchemaNode, instance: Any) -> _Result:
        memo: dict[object, _Result] = {}
        key: object = None
        stack = [(self._evaluate_node(root, instance, False), key)]
        result: Any = None
        while stack:
            evaluation, key = stack[-1]
            try:
                node, value, collects = evaluation.send(result)
            except StopIteration as stop:
                stack.pop()
                result = stop.value
            else:
                if isinstance(node, bool):
                    result = _NO_MEMBERS if node else _Failure(node, value, *_FALSE_SCHEMA)
                    continue
                # A node with one parent is visited no more often than that parent.
                key = (node, id(value), collects) if node in self._shared_nodes else None
                if key in memo:
                    result = memo[key]
                elif not collects and (is_valid := self._get_inlined_validator(node)):
                    result = _NO_MEMBERS if is_valid(value) else _Failure(node, value, _IN_SUBGRAPH)
                else:
                    stack.append((self._evaluate_node(node, value, collects), key))
                    result = None
                    continue
            if key:
                memo[key] = result
        return result  # type: ignore[no-any-return]

    def _evaluate_node(self, node: SchemaNode, value: Any, collects: bool) -> _Evaluation:
        """With `collects`, returns the evaluated members, which `unevaluated*` keywords need."""
        compiled = self._compiled.get(node) or self._compiled.setdefault(node, _CompiledNode(node))
        if not compiled.assertions.is_valid(value):
            return _Failure(node, value, _IN_ASSERTIONS)
        evaluated: _Keys = set()
        if compiled.has_in_place:
            needs_members = collects or compiled.has_unevaluated
            if failure := (yield from _apply_in_place(node, value, needs_members, evaluated)):
                return failure
        if isinstance(value, dict):
            failure = yield from _apply_to_properties(node, compiled, value, evaluated)
        elif isinstance(value, list | tuple):
            failure = yield from _apply_to_items(node, value, evaluated)
        else:
            return _NO_MEMBERS
        return failure or (evaluated if collects else _NO_MEMBERS)


def _apply_in_place(node: SchemaNode, value: Any, collects: bool, evaluated: _Keys) -> _Application:
    keywords = node.keywords
    subschemas = list(keywords.get("allOf", ()))
    if "if" in keywords:
        result = yield keywords["if"], value, collects
        if isinstance(result, _Failure):
            subschemas.append(keywords.get("else", True))
        else:
            subschemas.append(keywords.get("then", True))
            evaluated |= result
    if isinstance(value, dict):
        for keyword in ("dependentSchemas", "dependencies"):
            for name, subschema in keywords.get(keyword, {}).items():
                if name in value and not isinstance(subschema, list):
                    subschemas.append(subschema)
    for subschema in subschemas:
        result = yield subschema, value, collects
        if isinstance(result, _Failure):
            return result
        evaluated |= result

    for keyword in ("anyOf", "oneOf"):
        if keyword not in keywords:
            continue
        match_count = 0
        for branch in keywords[keyword]:
            result = yield branch, value, collects
            if not isinstance(result, _Failure):
                match_count += 1
                evaluated |= result
                if keyword == "anyOf" and not collects:
                    break
        if not match_count or (keyword == "oneOf" and match_count > 1):
            quantity = "valid under more than one" if match_count else "not valid under any"
            predicate = f"is {quantity} of the schemas listed in the {keyword!r} keyword"
            return _Failure(node, value, keyword, predicate)
    if "not" in keywords and not isinstance((yield keywords["not"], value, False), _Failure):
        return _Failure(node, value, "not", "matches the schema in the 'not' keyword")
    return None


def _apply_to_properties(
    node: SchemaNode, compiled: _CompiledNode, value: JsonObject, evaluated: _Keys
) -> _Application:
    keywords = node.keywords
    properties = keywords.get("properties", {})
    for name, member in value.items():
        if "propertyNames" in keywords:
            result = yield keywords["propertyNames"], name, False
            if isinstance(result, _Failure):
                return result
        subschemas = [subschema for matches, subschema in compiled.patterns if matches(name)]
        if name in properties:
            subschemas.append(properties[name])
        elif not subschemas and "additionalProperties" in keywords:
            subschemas.append(keywords["additionalProperties"])
        if not subschemas and name not in evaluated and "unevaluatedProperties" in keywords:
            if keywords["unevaluatedProperties"] is False:
                return _Failure(node, name, "unevaluatedProperties", "is not an allowed property")
            subschemas.append(keywords["unevaluatedProperties"])
        for subschema in subschemas:
            result = yield subschema, member, False
            if isinstance(result, _Failure):
                return result._replace(path=(name, *result.path))
            evaluated.add(name)
    return None


def _apply_to_items(node: SchemaNode, value: Any, evaluated: _Keys) -> _Application:
    keywords = node.keywords
    if "contains" in keywords:
        match_count = 0
        for index, item in enumerate(value):
            if not isinstance((yield keywords["contains"], item, False), _Failure):
                match_count += 1
                evaluated.add(index)
        max_count = keywords.get("maxContains", match_count)
        if not keywords.get("minContains", 1) <= match_count <= max_count:
            predicate = f"has {match_count} items that match the 'contains' keyword"
            return _Failure(node, value, "contains", predicate)
    prefix_items = keywords.get("prefixItems", ())
    for index, item in enumerate(value):
        subschema = prefix_items[index] if index < len(prefix_items) else keywords.get("items")
        if subschema is None and index not in evaluated:
            subschema = keywords.get("unevaluatedItems")
        if subschema is not None:
            result = yield subschema, item, False
            if isinstance(result, _Failure):
                return result._replace(path=(index, *result.path))
            evaluated.add(index)
    return None


def _format_value(value: Any) -> str:
    """Raises `ValueError` for a Python object with no JSON form, as the native validator does."""
    try:
        return jsonio.encode_value(value)[0].decode()
    except TypeError as error:
        raise ValueError(str(error)) from None


def _inline_subschemas(node: SchemaNode) -> JsonObject:
    return node.map_subschemas(_inline_subschemas)


def find_native_error(validator: Validator, value: Any) -> SchemaViolation | None:
    try:
        validator.validate(value)
    except ValidationError as error:
        keyword = "pattern" if error.kind.name == "custom" else error.kind.name
        missing_property = getattr(error.kind, "property", None)
        return SchemaViolation(list(error.instance_path), keyword, error.message, missing_property)
    return None
