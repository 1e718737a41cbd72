"""Fuzzes valid configs: each mutation must either parse or raise `ConfigError`."""

import contextlib
import copy

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from mesh_config.apply import build_records
from mesh_core.errors import ConfigError

SCHEMA = {"type": "object", "properties": {"id": {"type": "string"}}, "required": ["id"]}
TOOLS = [
    {
        "name": "a",
        "type": "BaseRESTTool",
        "parameter": SCHEMA,
        "settings": {"cache": {"ttl": 1}},
        "fields": {
            "endpoint": "https://h/{id}",
            "params": {"key": "k"},
            "headers": {"A": "b"},
            "auth_param": {"env_var": "K"},
        },
    },
    {"name": "b", "type": "RemoteTool", "remote_info": {"url": "https://h", "server_type": "REST"}},
    {"name": "c", "type": "MCPAutoLoaderTool", "server_url": "https://h", "headers": {"A": "$B"}},
]
OPERATION = {
    "operationId": "a",
    "security": [{"k": []}],
    "parameters": [{"name": "q", "in": "query", "schema": {"type": "array"}}],
    "requestBody": {
        "required": True,
        "content": {
            "application/x-www-form-urlencoded": {
                "schema": {"$ref": "#/components/schemas/S"},
                "encoding": {"id": {"explode": False}},
            }
        },
    },
    "responses": {"200": {"content": {"a": {}, "b/json": {}}}},
}
SAMPLES = {
    "mesh": {
        "upstreams": [
            {
                "name": "a",
                "url": "https://h",
                "headers": {"A": "b"},
                "tools": {"t": {"retries": 1}},
            },
            {"name": "b", "command": ["./x", "y"], "env": {"A": "b"}, "cwd": "z"},
        ],
        "tools": [],
    },
    "tools": TOOLS,
    "servers": {
        "inputs": [{"id": "a"}],
        "servers": {
            "a": {"command": "x", "args": ["${input:a}"], "env": {"A": "b"}, "envFile": ""},
            "b": {"type": "http", "url": "https://h", "headers": {"A": "b"}},
        },
    },
    "connections": {
        "connections": [
            {"kind": "mcp", "name": "a", "url": "https://h"},
            {
                "kind": "platform",
                "resource_id": "r",
                "base_url": "https://h",
                "input_schema": SCHEMA,
            },
        ]
    },
    "openapi": {
        "openapi": "3.0.0",
        "info": {"title": "t"},
        "servers": [{"url": "https://h"}],
        "paths": {"/x/{p}": {"post": OPERATION}},
        "components": {
            "schemas": {"S": SCHEMA},
            "securitySchemes": {"k": {"type": "apiKey", "in": "query", "name": "key"}},
        },
    },
}
INVALID_STRINGS = [
    "",
    " ",
    "\0",
    "x" * 5000,
    "http://[",
    "https://h:x",
    "${env:A}",
    "${",
    "~x/",
    "'",
    "#/info",
]
INVALID_VALUES = [
    None,
    True,
    -1,
    1.5,
    [],
    [None],
    [[]],
    [{}],
    {},
    {"": None},
    {"$ref": 1},
    *INVALID_STRINGS,
]
INVALID_VALUES += [
    {"$ref": "#/openapi"},
    {"$ref": "#/servers/x"},
    {"required": [{}], "properties": {"a": 1}},
]


def walk_entries(value):
    for key in value if isinstance(value, dict) else range(len(value)):
        yield value, key
        if isinstance(value[key], dict | list):
            yield from walk_entries(value[key])


@pytest.mark.parametrize("sample", SAMPLES.values(), ids=SAMPLES)
@settings(max_examples=150)
@given(data=st.data())
def test_mutated_config_raises_only_config_error(load_config, sample, data):
    assert build_records(load_config(sample), remote=False)
    document = copy.deepcopy(sample)
    for _ in range(data.draw(st.integers(1, 2))):
        parent, key = data.draw(st.sampled_from(list(walk_entries(document))))
        parent[key] = copy.deepcopy(data.draw(st.sampled_from(INVALID_VALUES)))
    with contextlib.suppress(ConfigError):
        build_records(load_config(document), remote=False)
