"""Validation cost is linear for every kind of reference and applicator.

Cost is counted in profiler events, so the tests do not depend on the clock. A case that reached the
native validator with exponential cost would exceed the timeout.
"""

import json
import random
import sys
from contextlib import contextmanager

import pytest
from jsonschema import Draft202012Validator

from invoker_service.schemas.arguments import ArgumentValidator
from invoker_service.schemas.validator import SchemaValidator
from mesh_core.errors import ConfigError

# A signal cannot interrupt native code.
pytestmark = pytest.mark.timeout(60, method="thread")

INTEGER = {"type": "integer"}
DRAFT_4 = "http://json-schema.org/draft-04/schema#"
DRAFT_7 = "http://json-schema.org/draft-07/schema#"
DRAFT_2019 = "https://json-schema.org/draft/2019-09/schema"


@contextmanager
def limit_calls(max_count):
    """Fails as soon as the block exceeds `max_count` profiler events."""
    counter = [0]

    def count_call(frame, event, argument):
        counter[0] += 1
        assert counter[0] <= max_count

    sys.setprofile(count_call)
    try:
        yield
    finally:
        sys.setprofile(None)


def nest_value(depth, leaf, **siblings):
    for _ in range(depth):
        leaf = {"child": leaf, **siblings}
    return leaf


def build_union(reference):
    branches = [
        {"type": "object", "properties": {"child": reference, "op": {"enum": [op]}, "n": INTEGER}}
        for op in ("or", "and")
    ]
    return {"anyOf": branches}


def build_nested_schema(reference, container="$defs", root=None, **keywords):
    node = build_union(reference) | keywords
    return {"properties": {"filter": reference}, container: {"node": node}} | (root or {})


RECURSIVE_SCHEMAS = {
    "pointer": build_nested_schema({"$ref": "#/$defs/node"}),
    "dynamic pointer": build_nested_schema({"$dynamicRef": "#/$defs/node"}),
    "dynamic pointer into a branch": build_nested_schema(
        {"$ref": "#/$defs/node"},
        root={"additionalProperties": {"$dynamicRef": "#/$defs/node/anyOf/1/properties/op"}},
    ),
    "anchor": build_nested_schema({"$ref": "#n"}, **{"$anchor": "n"}),
    "dynamic anchor": build_nested_schema({"$dynamicRef": "#n"}, **{"$dynamicAnchor": "n"}),
    "id": build_nested_schema({"$ref": "urn:example:n"}, **{"$id": "urn:example:n"}),
    "relative id": build_nested_schema({"$ref": "n.json"}, **{"$id": "n.json"}),
    "default": build_nested_schema({"$ref": "#/default/node"}, "default"),
    "unknown keyword": build_nested_schema({"$ref": "#/x~1y%20z/node"}, "x/y z"),
    "examples": {
        "properties": {"filter": {"$ref": "#/examples/0"}},
        "examples": [build_union({"$ref": "#/examples/0"})],
    },
    "const": {
        "properties": {"filter": {"$ref": "#/$defs/unused/const"}},
        "$defs": {"unused": {"const": build_union({"$ref": "#/$defs/unused/const"})}},
    },
    "draft 4 id": build_nested_schema({"$ref": "#n"}, "definitions", {"$schema": DRAFT_4}, id="#n"),
    "draft 7 id": build_nested_schema(
        {"$ref": "#n"}, "definitions", {"$schema": DRAFT_7}, **{"$id": "#n"}
    ),
    "recursive anchor": {
        "$schema": DRAFT_2019,
        "properties": {
            "filter": {"$id": "urn:n", "$recursiveAnchor": True}
            | build_union({"$recursiveRef": "#"})
        },
    },
    "unevaluated": build_nested_schema({"$ref": "#/$defs/node"}, unevaluatedProperties=False),
}


@pytest.mark.parametrize("schema", RECURSIVE_SCHEMAS.values(), ids=RECURSIVE_SCHEMAS)
def test_each_kind_of_reference_is_checked_and_coerced_in_linear_time(schema):
    validator = ArgumentValidator("tool", schema)
    with limit_calls(200_000):
        failure = validator({"filter": nest_value(120, {"op": "xor"}, op="and")})
        coerced_arguments = validator({"filter": nest_value(120, {"n": "7"}, op="and")})
    assert (failure.details["parameter"], failure.details["expected"]) == ("filter", "anyOf")
    assert coerced_arguments == {"filter": nest_value(120, {"n": 7}, op="and")}


def generate_subschema(rng, depth, reference):
    if depth == 0 or rng.random() < 0.15:
        leaves = [True, False, INTEGER, {"type": "object"}, {"required": ["child"]}]
        return rng.choice([*leaves, *[reference] * 5])

    def generate_child():
        return generate_subschema(rng, depth - 1, reference)

    schema = {}
    arrays = ["allOf", "anyOf", "oneOf", "prefixItems"]
    maps = ["properties", "patternProperties", "dependentSchemas"]
    single_schema_keywords = [
        "not",
        "if",
        "additionalProperties",
        "items",
        "contains",
        "propertyNames",
    ]
    single_schema_keywords += ["unevaluatedProperties", "unevaluatedItems"]
    for keyword in rng.sample(arrays + maps + single_schema_keywords, rng.randint(1, 3)):
        if keyword in arrays:
            schema[keyword] = [generate_child() for _ in range(rng.randint(1, 3))]
        elif keyword in maps:
            schema[keyword] = {"child": generate_child()}
        elif keyword == "if":
            schema |= {name: generate_child() for name in ("if", "then", "else")}
        else:
            schema[keyword] = generate_child()
    return schema


def generate_case(seed, depth):
    """A chain of `depth` equal definitions, each with references to the next, and instances."""
    rng = random.Random(seed)
    template = json.dumps(generate_subschema(rng, 2, {"$ref": "NEXT"}))
    definitions = {
        f"d{index}": json.loads(template.replace("NEXT", f"#/$defs/d{index + 1}"))
        for index in range(depth)
    }
    definitions[f"d{depth}"] = rng.choice([True, INTEGER, {"properties": {"child": True}}])
    instances = []
    for wrap in (lambda v: {"child": v}, lambda v: [v], lambda v: {"child": v, "other": [1, "x"]}):
        instance = rng.choice([1, "x", {}])
        for _ in range(depth):
            instance = wrap(instance)
        instances.append(instance)
    return {"$ref": "#/$defs/d0", "$defs": definitions}, instances


@pytest.mark.parametrize("first_seed", [0, 25])
def test_cost_is_bounded_by_schema_size_times_instance_size(first_seed):
    depth = 24
    for seed in range(first_seed, first_seed + 25):
        document, instances = generate_case(seed, depth)
        schema = SchemaValidator(document)
        # Following every path would take 2 ** depth calls, which is over 20 times this.
        with limit_calls(10 * len(json.dumps(document["$defs"]["d0"])) * depth * 5 + 20_000):
            for instance in instances:
                schema.find_first_error(instance)


def test_results_match_reference_validator():
    results = []
    for seed in range(300):
        document, instances = generate_case(seed, 2)
        schema, oracle = SchemaValidator(document), Draft202012Validator(document)
        for instance in instances:
            results.append(expected := oracle.is_valid(instance))
            assert schema.is_valid(instance) == expected, (seed, instance)
            assert (schema.find_first_error(instance) is None) == expected, (seed, instance)
    assert 0.2 < sum(results) / len(results) < 0.8


@pytest.mark.parametrize("union", ["allOf", "anyOf", "oneOf"])
def test_nested_unevaluated_keywords_need_no_reference_to_be_linear(union):
    document = INTEGER
    for _ in range(30):
        document = {union: [{"properties": {"child": document}}], "unevaluatedProperties": False}
    schema = SchemaValidator(document)
    with limit_calls(50_000):
        assert schema.is_valid(nest_value(30, 1))
        assert schema.find_first_error(nest_value(30, "one"))


def build_resource_diamonds(count):
    """There are 2 ** count paths to `a{count}`, each with another set of dynamic anchors."""
    definitions = {f"{prefix}{count}": {"$id": f"{prefix}{count}", **INTEGER} for prefix in "ab"}
    for index in range(count):
        both_references = {"allOf": [{"$ref": f"{prefix}{index + 1}"} for prefix in "ab"]}
        definitions[f"a{index}"] = {
            "$id": f"a{index}",
            "$dynamicAnchor": f"n{index}",
            **both_references,
        }
        definitions[f"b{index}"] = {"$id": f"b{index}", **both_references}
    return {"$id": "https://example.org/root", "$ref": "a0", "$defs": definitions}


def test_resources_that_many_paths_reach_are_compiled_once():
    assert SchemaValidator(build_resource_diamonds(40)).find_first_error("one").keyword == "type"


def test_exponentially_many_dynamic_scopes_are_rejected():
    document = build_resource_diamonds(40)
    references = {f"p{index}": {"$dynamicRef": f"a{index}#n{index}"} for index in range(40)}
    document["$defs"]["a40"]["properties"] = references
    with pytest.raises(ConfigError, match="expand to more than the limit of 2 MiB"):
        SchemaValidator(document)


def test_a_dynamic_reference_resolves_to_the_outermost_anchor():
    generic_schema = {
        "$id": "list",
        "items": {"$dynamicRef": "#item"},
        "$defs": {"item": {"$dynamicAnchor": "item"}},
    }
    properties = {
        kind: {
            "$id": kind,
            "$ref": "list",
            "$defs": {"item": {"$dynamicAnchor": "item", "type": kind}},
        }
        for kind in ("integer", "string")
    }
    schema = SchemaValidator({"properties": properties, "$defs": {"list": generic_schema}})
    assert schema.is_valid({"integer": [1], "string": ["a"]})
    assert schema.find_first_error({"integer": [1], "string": [1]}).path == ["string", 0]


@pytest.mark.parametrize("entry", ["pet", "cat", "dog"])
def test_a_subtype_may_refer_back_to_its_union(entry):
    definitions = {"pet": {"oneOf": [{"$ref": "#/$defs/cat"}, {"$ref": "#/$defs/dog"}]}}
    for kind in ("cat", "dog"):
        subtype_schema = {"properties": {"kind": {"const": kind}}}
        definitions[kind] = {"allOf": [{"$ref": "#/$defs/pet"}, subtype_schema]}
    properties = {name: {"$ref": f"#/$defs/{name}"} for name in definitions}
    schema = SchemaValidator({"properties": properties, "$defs": definitions})
    accepted_kinds = [
        kind for kind in ("cat", "dog", "eel") if schema.is_valid({entry: {"kind": kind}})
    ]
    assert accepted_kinds == (["cat", "dog"] if entry == "pet" else [entry])


@pytest.mark.parametrize("link", [lambda target: target, lambda target: {"allOf": [target]}])
def test_a_long_reference_chain_in_a_cycle_does_not_overflow_the_stack(link):
    definitions = {f"d{n}": link({"$ref": f"#/$defs/d{n + 1}"}) for n in range(400)}
    definitions["d400"] = {"type": "object", "properties": {"child": {"$ref": "#/$defs/d0"}}}
    schema = SchemaValidator({"$ref": "#/$defs/d0", "$defs": definitions})
    assert schema.find_first_error(nest_value(127, 1)).path == ["child"] * 127


def test_a_deep_error_in_a_large_schema_is_reported_by_its_path():
    document = {"type": 1, "description": "x" * 1_000_000}
    for _ in range(60):
        document = {"items": [document]}
    with pytest.raises(ConfigError, match="not valid at `items`"):
        SchemaValidator(document | {"$schema": DRAFT_2019})


def test_an_argument_may_itself_be_a_schema():
    schema = SchemaValidator({"properties": {"schema": {"$ref": DRAFT_7}}})
    assert schema.is_valid({"schema": {"properties": {"a": INTEGER}}})
    error = schema.find_first_error({"schema": {"properties": {"a": {"minimum": "x"}}}})
    assert error.path == ["schema", "properties", "a", "minimum"]


@pytest.mark.parametrize(
    "target", [{"type": 5}, {"pattern": "("}, {"properties": {"a": 5}}, {"allOf": 5}, 5]
)
def test_malformed_target_outside_schema_keywords_is_rejected(target):
    with pytest.raises(ConfigError, match="schema is not valid"):
        SchemaValidator({"$ref": "#/default", "default": target})


def test_coercing_many_values_examines_their_subschemas_once():
    branches = [{"type": "integer", "minimum": -index} for index in range(500)]
    validator = ArgumentValidator("tool", {"properties": {"ids": {"items": {"anyOf": branches}}}})
    validator({"ids": ["1"]})
    with limit_calls(100_000):
        assert validator({"ids": ["1"] * 2000}) == {"ids": [1] * 2000}


def test_each_position_of_a_tuple_is_coerced_to_its_own_type():
    pair = {"prefixItems": [{"type": "string"}], "items": INTEGER}
    assert ArgumentValidator("tool", {"properties": {"p": pair}})({"p": ["1", "2"]}) == {
        "p": ["1", 2]
    }


def test_a_large_value_of_an_unambiguous_recursive_schema_is_validated_natively():
    json_value = {"$ref": "#/$defs/json"}
    branches = [
        {"type": ["string", "number"]},
        {"type": "array", "items": json_value},
        {"type": "object", "additionalProperties": json_value},
    ]
    schema = SchemaValidator(
        {"properties": {"data": json_value}, "$defs": {"json": {"anyOf": branches}}}
    )
    data = [{"id": index, "tags": ["a"]} for index in range(10_000)]
    with limit_calls(10):
        assert schema.is_valid({"data": data})
    assert schema.find_first_error({"data": [*data, None]}).path == ["data"]
