"""Handling of `resource_link` blocks in MCP results, shared by the bridge and the invoker."""

# An `Invoker.forward` method for the service role. It authorizes the caller to read a tool's links:
# `{"name": tool, "uris": [uri]}` returns `{"renamed": {uri: qualified_uri}}`.
RECORD_LINKS_METHOD = "toolmesh/recordLinks"

# The JSON-RPC error code with which `Invoker.forward` reports an unknown URI. MCP has this
# code only before 2026-07-28.
RESOURCE_NOT_FOUND = -32002

_LINK_MARKER = b'"resource_link"'


def may_contain_link(result: bytes) -> bool:
    # Searching for one byte is much faster than for a substring, and base64 and prose have no `_`.
    if (first_index := result.find(b"_")) < 0:
        return False
    start = max(0, first_index - len(_LINK_MARKER))
    return result.find(_LINK_MARKER, start, result.rfind(b"_") + len(_LINK_MARKER)) >= 0
