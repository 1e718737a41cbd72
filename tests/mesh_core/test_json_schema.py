import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from mesh_core import json_schema

SCHEMA = {
    "properties": {"items": {"id": 1}},
    "items": [{"id": 2}],
    "not": {"id": 3},
    "$defs": {"a": {"id": 4}},
    "default": {"not": {"id": 5}},
}


def test_only_subschemas_are_mapped():
    assert json_schema.map_subschemas(SCHEMA, lambda subschema: subschema["id"]) == {
        "properties": {"items": 1},
        "items": [2],
        "not": 3,
        "$defs": {"a": 4},
        "default": {"not": {"id": 5}},
    }
    assert json_schema.map_subschemas(SCHEMA, len, ["not"]) == SCHEMA | {"not": 1}


@pytest.mark.parametrize(
    ("pointer", "expected"),
    [("/a~1b%20~0/0", 7), ("/a~1b%20~0/1", None), ("/a~1b%20~0/x", None), ("/a~1b%20~0/0/0", None)],
)
def test_a_pointer_resolves_to_its_target_or_none(pointer, expected):
    assert json_schema.resolve_pointer({"a/b ~": [7]}, pointer) == expected


KEYS = st.sampled_from(["type", "properties", "items", "anyOf", "oneOf", "$defs", "a"])
JSON_VALUES = st.recursive(
    st.sampled_from(["string", None, True, 1]),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(KEYS, inner, max_size=3),
    max_leaves=8,
)


@settings(max_examples=60, derandomize=True)
@given(st.dictionaries(KEYS, JSON_VALUES, max_size=3))
def test_a_malformed_schema_is_read_without_error_or_mutation(schema):
    original_json = json.dumps(schema)

    assert json_schema.map_subschemas(schema, lambda subschema: subschema) == schema
    json_schema.map_subschemas(schema, lambda _: "replaced")
    for branch in json_schema.list_alternatives(schema):
        assert isinstance(json_schema.get_properties(branch), dict)
        assert all(isinstance(name, str) for name in json_schema.list_types(branch))
    assert json.dumps(schema) == original_json
