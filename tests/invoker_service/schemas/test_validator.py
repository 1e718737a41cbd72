"""Schema validation. Several tests would time out if its cost were exponential or quadratic."""

import pytest
from hypothesis import given
from hypothesis import strategies as st
from jsonschema.validators import validator_for

from invoker_service.schemas.arguments import ArgumentValidator
from invoker_service.schemas.validator import SchemaValidator
from mesh_core.errors import ConfigError
from mesh_core.limits import MAX_SCHEMA_REFERENCES

# A signal cannot interrupt the validator, which is native code.
pytestmark = pytest.mark.timeout(60, method="thread")

INTEGER = {"type": "integer"}
DRAFTS = [f"http://json-schema.org/draft-0{number}/schema#" for number in (4, 6, 7)]
LATEST_DRAFT = "https://json-schema.org/draft/2020-12/schema"


def build_reference_chain(length, link):
    """Returns a schema whose `x` is reached through `length` references, and whose `y` has none."""
    links = {f"d{n}": link({"$ref": f"#/$defs/d{n + 1}"}) for n in range(length)}
    properties = {"x": {"$ref": "#/$defs/d0"}, "y": INTEGER}
    return {"properties": properties, "$defs": links | {f"d{length}": INTEGER}}


@pytest.mark.parametrize("draft", [*DRAFTS, LATEST_DRAFT])
@pytest.mark.parametrize("union", ["anyOf", "oneOf"])
def test_error_deep_in_recursive_union_is_found(union, draft):
    nodes = [
        {"type": "object", "properties": {"of": {"$ref": "#"}, "op": {"enum": [op]}}}
        for op in ("not", "any")
    ]
    schema, valid_value, invalid_value = (
        SchemaValidator({"$schema": draft, union: [*nodes, INTEGER]}),
        1,
        "one",
    )
    for _ in range(100):
        valid_value, invalid_value = (
            {"op": "any", "of": valid_value},
            {"op": "any", "of": invalid_value},
        )
    assert schema.find_first_error(valid_value) is None
    assert schema.find_first_error(invalid_value).keyword == union


@pytest.mark.parametrize("draft", [*DRAFTS, LATEST_DRAFT])
@pytest.mark.parametrize("keyword", ["anyOf", "allOf"])
def test_references_that_double_at_each_step_are_followed_once(keyword, draft):
    schema = SchemaValidator(
        {"$schema": draft} | build_reference_chain(60, lambda target: {keyword: [target, target]})
    )
    assert schema.find_first_error({"x": "one"}).path == ["x"]
    assert schema.find_first_error({"x": 1, "y": "one"}).path == ["y"]


@pytest.mark.parametrize(
    ("draft", "expected_property"), [*((each, "y") for each in DRAFTS), (LATEST_DRAFT, "x")]
)
def test_reference_sibling_keyword_is_reported_only_if_draft_applies_it(draft, expected_property):
    properties = {"x": {"$ref": "#/properties/y", "maximum": 0}, "y": INTEGER}
    schema = SchemaValidator({"$schema": draft, "properties": properties})
    assert schema.find_first_error({"x": 1, "y": "one"}).path == [expected_property]


def test_referenced_schema_is_evaluated_under_its_own_draft():
    positive_schema = {"properties": {"n": {"minimum": 0, "exclusiveMinimum": True}}}
    schema = {
        "$schema": DRAFTS[0],
        "$ref": "#/definitions/p",
        "definitions": {"p": positive_schema},
    }
    error = SchemaValidator(schema).find_first_error({"n": 0})
    assert (error.path, error.keyword) == (["n"], "exclusiveMinimum")


def test_reference_into_branch_reports_error_path():
    union = {"anyOf": [{"type": "object", "properties": {"n": INTEGER}}, {"type": "null"}]}
    properties = {"a": union, "b": {"$ref": "#/properties/a/anyOf/0"}}
    error = SchemaValidator({"properties": properties}).find_first_error({"b": {"n": "one"}})
    assert (error.path, error.keyword) == (["b", "n"], "type")


def test_schema_with_too_many_references_is_rejected():
    with pytest.raises(ConfigError, match="more than 10,000 references"):
        SchemaValidator(build_reference_chain(MAX_SCHEMA_REFERENCES, lambda target: target))


def test_long_list_of_invalid_items_is_validated_in_linear_time():
    validator = ArgumentValidator("tool", {"properties": {"ids": {"items": INTEGER}}})
    assert validator({"ids": ["one"] * 300_000}).details["path"] == ["ids", 0]


@pytest.mark.parametrize(
    ("pattern", "is_match"),
    [(r"(?=.*\d)a", False), ("(a+)+b", False), (r"^(?!\s*$).+", True), ("^a+$", True)],
)
def test_pattern_is_validated_against_long_string(pattern, is_match):
    validator = ArgumentValidator("tool", {"properties": {"text": {"pattern": pattern}}})
    arguments = {"text": "a" * 2_000_000}
    result = validator(arguments)
    assert result is arguments if is_match else result.details["expected"] == "pattern"


NAMES = st.sampled_from(["a", "anyOf", "const", "$ref"])
VALUES = st.recursive(st.integers(0, 1) | st.none(), lambda v: st.dictionaries(NAMES, v))
SCHEMAS = st.recursive(
    st.sampled_from([INTEGER, {"$ref": "#/$defs/leaf"}, {"const": {"anyOf": 1}}, False]),
    lambda schemas: st.fixed_dictionaries(
        {},
        optional={
            "properties": st.dictionaries(NAMES, schemas, max_size=2),
            "not": schemas,
            "unevaluatedProperties": st.just(False),
            **dict.fromkeys(("anyOf", "oneOf", "allOf"), st.lists(schemas, min_size=1, max_size=2)),
        },
    ),
    max_leaves=6,
)


# Draft 4 has no `false` schema.
@pytest.mark.parametrize("draft", [*DRAFTS[1:], LATEST_DRAFT])
@given(SCHEMAS, VALUES)
def test_error_path_matches_reference_validator(draft, inner, value):
    schema = {"$schema": draft, "allOf": [inner], "$defs": {"leaf": {"properties": {"a": INTEGER}}}}
    expected_paths = [
        list(e.absolute_path) for e in validator_for(schema)(schema).iter_errors(value)
    ]
    error = SchemaValidator(schema).find_first_error(value)
    assert bool(error) == bool(expected_paths)
    if error and error.keyword != "falseSchema":
        assert error.path in expected_paths
