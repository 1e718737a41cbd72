import copy

import numpy
import pytest
from hypothesis import given
from hypothesis import strategies as st

from invoker_service.schemas.arguments import ArgumentValidator, parse_arguments
from invoker_service.schemas.validator import SchemaValidator
from mesh_core.errors import ConfigError
from mesh_core.model.outcome import Failure

SCHEMA = {
    "type": "object",
    "$defs": {"node": {"type": "object", "properties": {"n": {"type": "integer"}}}},
    "properties": {
        "query": {"type": "string"},
        "count": {"type": "integer"},
        "ratio": {"type": "number"},
        "flag": {"type": "boolean"},
        "ids": {"type": "array", "items": {"type": "integer"}},
        "node": {"$ref": "#/$defs/node"},
        "maybe": {"anyOf": [{"type": "integer"}, {"type": "null"}]},
        "either": {"type": ["integer", "string"]},
    },
}
validator = ArgumentValidator("tool", SCHEMA)


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        ({"count": "3", "query": "3", "either": "3"}, {"count": 3, "query": "3", "either": "3"}),
        ({"ratio": "2", "flag": "Off"}, {"ratio": 2.0, "flag": False}),
        ({"ratio": "9007199254740993"}, {"ratio": 9007199254740993}),
        ({"ids": ["1", 2], "maybe": "4"}, {"ids": [1, 2], "maybe": 4}),
        ({"node": '{"n":"1"}', "query": '{"n":1}'}, {"node": {"n": 1}, "query": '{"n":1}'}),
        ({"query": None, "maybe": None, "count": 0}, {"maybe": None, "count": 0}),
        ({"query": "", "flag": False, "extra": 1}, {"query": "", "flag": False, "extra": 1}),
    ],
)
def test_string_is_coerced_only_where_schema_disallows_strings(arguments, expected):
    assert repr(validator(arguments)) == repr(expected)


@pytest.mark.parametrize(
    ("arguments", "expected_text"),
    [
        ({"count": "3.0"}, "count"),
        ({"ratio": "nan"}, "ratio"),
        ({"ratio": "1e999"}, "ratio"),
        ({"query": 3}, "query"),
        ({"node": '{"n":'}, "node"),
        ({"ids": [1, "x"]}, "ids.1"),
        ({"qurey": "x", "count": 1}, "Did you mean 'query'"),
        ({"zzz": "x"}, "Valid names: query, count"),
    ],
)
def test_error_message_names_the_invalid_argument(arguments, expected_text):
    assert expected_text in validator(arguments).message


def test_null_for_required_argument_is_rejected():
    failure = ArgumentValidator("tool", SCHEMA | {"required": ["query"]})({"query": None})
    assert failure.details["parameter"] == "query"


def test_open_schema_accepts_any_name():
    free_form_validator = ArgumentValidator("tool", SCHEMA | {"additionalProperties": True})
    assert free_form_validator({"qurey": 1}) == {"qurey": 1}


def test_python_objects_are_validated_as_json_and_passed_unchanged():
    ids = numpy.arange(3)
    result = validator({"ids": ids, "count": "2"})
    assert (result["ids"] is ids, result["count"]) == (True, 2)
    assert "query" in validator({"query": ids}).message


VALUES = st.recursive(
    st.none() | st.booleans() | st.integers() | st.sampled_from(["1", "x", "{}", "[1]", "on", "{"]),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.just("n"), inner),
    max_leaves=5,
)


@given(st.dictionaries(st.sampled_from(list(SCHEMA["properties"])), VALUES, max_size=3))
def test_accepted_arguments_are_valid_and_input_is_not_mutated(arguments):
    original = copy.deepcopy(arguments)
    result = validator(arguments)
    assert isinstance(result, Failure) or SchemaValidator(SCHEMA).is_valid(result)
    assert arguments == original


def test_catastrophic_backtracking_is_aborted():
    schema = {"properties": {"text": {"pattern": r"^(?=a)(a|aa)+\1$"}}}
    assert isinstance(ArgumentValidator("tool", schema)({"text": "a" * 5000 + "!"}), Failure)


def test_self_reference_terminates():
    schema = {"$defs": {"a": {"$ref": "#/$defs/a"}}, "properties": {"x": {"$ref": "#/$defs/a"}}}
    assert (
        ArgumentValidator("tool", schema | {"required": ["y"]})({"x": "1"}).details["parameter"]
        == "y"
    )


def test_remote_reference_is_rejected_without_fetching():
    with pytest.raises(ConfigError, match="schema is not valid"):
        SchemaValidator({"$ref": "http://127.0.0.1:9/schema.json"})


def test_long_value_is_truncated_in_error_message():
    assert len(validator({"count": "x" * 100_000}).message) < 500


@pytest.mark.parametrize(
    ("arguments", "reason"),
    [
        (b"[1]", "invalid_arguments"),
        (b"{", "invalid_arguments"),
        (b'{"a":' * 200 + b"1" + b"}" * 200, "too_large"),
        ({"a": float("nan")}, "invalid_arguments"),
        ({"a": object()}, "invalid_arguments"),
        ("text", "invalid_arguments"),
    ],
    ids=lambda value: repr(value)[:12],
)
def test_malformed_or_unserializable_arguments_are_rejected(arguments, reason):
    assert parse_arguments("tool", arguments, as_json=True).reason == reason
