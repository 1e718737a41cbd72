"""Mutations of an MCP request, for comparing the fast path with fastmcp."""

import copy

ABSENT = object()
EDGE_CASE_VALUES = [ABSENT, None, True, 0, 1.5, 2**70, "", "é", [], ["x"], {}, {"a": {"b": None}}]
META_PREFIX = "io.modelcontextprotocol"
KEY_PATHS = [
    ("jsonrpc",),
    ("id",),
    ("method",),
    ("extra",),
    ("params",),
    *(("params", key) for key in ("name", "arguments", "_meta", "task", "cursor", "extra")),
    *(("params", "_meta", key) for key in ("progressToken", "toolmesh/useCache", "traceparent")),
    *(
        ("params", "_meta", f"{META_PREFIX}/{key}")
        for key in ("protocolVersion", "clientCapabilities", "clientInfo", "logLevel")
    ),
]
RAW_ARGUMENTS = [
    b'{"a":"\xff"}',
    b'{"a":"\\ud800"}',
    b'{"a":01}',
    b'{"a":1,}',
    b'{"a":1,"a":2}',
    b'{"a":"\n"}',
    b'{ "a" :\r\n 1.0, "b": -0.0, "c": 1e2 }',
]


def mutate_message(message, key_path, value):
    message = node = copy.deepcopy(message)
    for key in key_path[:-1]:
        if not isinstance(node := node.setdefault(key, {}), dict):
            return message
    if value is ABSENT:
        node.pop(key_path[-1], None)
    else:
        node[key_path[-1]] = value
    return message
