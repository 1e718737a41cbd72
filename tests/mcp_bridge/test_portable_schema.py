import json

import jsonschema_rs
from hypothesis import given, settings
from hypothesis import strategies as st

from mcp_bridge.tools.portable_schema import build_portable_schema

STRING, INTEGER = {"type": "string"}, {"type": "integer"}


def test_a_plain_schema_is_unchanged():
    schema = {
        "type": "object",
        "properties": {"$ref": STRING, "definitions": {"enum": [{"$ref": "data"}]}},
        "required": ["$ref"],
        "additionalProperties": False,
    }
    assert build_portable_schema(schema) == schema


def test_root_union_becomes_one_object_that_accepts_either_branch():
    def build_branch(kind, field):
        return {"properties": {"kind": {"const": kind}, field: STRING}, "required": ["kind", field]}

    schema = {
        "oneOf": [{"$ref": "#/$defs/a~1b"}, build_branch("name", "name")],
        "allOf": [{"properties": {"limit": INTEGER}}],
        "$defs": {"a/b": build_branch("id", "id")},
    }
    assert build_portable_schema(schema) == {
        "type": "object",
        "properties": {
            "kind": {"anyOf": [{"const": "id"}, {"const": "name"}]},
            "id": STRING,
            "name": STRING,
            "limit": INTEGER,
        },
        "required": ["kind"],
    }


def test_missing_items_is_added_and_type_lists_become_any_of():
    schema = {
        "properties": {"a": {"type": "array"}, "b": {"type": ["array", "null"], "items": STRING}}
    }

    assert build_portable_schema(schema)["properties"] == {
        "a": {"type": "array", "items": {}},
        "b": {"anyOf": [{"type": "array", "items": STRING}, {"type": "null"}]},
    }


def test_recursive_reference_is_truncated_and_still_accepts_nested_values():
    node = {"type": "object", "properties": {"next": {"$ref": "#/$defs/node"}}}
    portable_schema = build_portable_schema({"$ref": "#/$defs/node", "$defs": {"node": node}})

    assert portable_schema == {"type": "object", "properties": {"next": {"type": "object"}}}
    assert jsonschema_rs.is_valid(portable_schema, {"next": {"next": {"next": {}}}})


def test_exponential_reference_expansion_is_bounded():
    levels = {
        f"d{n}": {"properties": {f"p{i}": {"$ref": f"#/$defs/d{n + 1}"} for i in range(10)}}
        for n in range(30)
    }
    assert len(json.dumps(build_portable_schema({"$ref": "#/$defs/d0", "$defs": levels}))) < 100_000


KEYS = ["$ref", "$defs", "type", "items", "properties", "required", "oneOf", "allOf", "anyOf", "a"]
LEAVES = ["#", "#/$defs/a", "#/oneOf/0", "#/oneOf/x", "array", "object", "a", None, True, 1]
JSON_VALUES = st.recursive(
    st.sampled_from(LEAVES),
    lambda children: (
        st.lists(children, max_size=3) | st.dictionaries(st.sampled_from(KEYS), children)
    ),
    max_leaves=12,
)


@settings(max_examples=150)
@given(st.dictionaries(st.sampled_from(KEYS), JSON_VALUES))
def test_any_json_object_becomes_a_plain_object_at_the_root(schema):
    original_json = json.dumps(schema)

    portable_schema = build_portable_schema(schema)

    assert portable_schema["type"] == "object"
    assert not portable_schema.keys() & {"$ref", "$defs", "oneOf", "anyOf", "allOf"}
    assert json.dumps(schema) == original_json
