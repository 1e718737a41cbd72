"""The headers that repeat fields of a stateless request's body, so that proxies can route it.

`mcp.shared.inbound` has the same logic, but importing `mcp` more than doubles the start-up time.
"""

import base64
import re
from collections.abc import Iterator
from typing import Any

from mesh_core.encoding.jsonio import JsonObject
from mesh_core.json_schema import get_properties

_TOKEN = re.compile(r"[!#$%&'*+.^_`|~0-9A-Za-z-]+")
_NAME_PARAM_BY_METHOD = {
    "tools/call": "name",
    "prompts/get": "name",
    "resources/read": "uri",
    **dict.fromkeys(("tasks/get", "tasks/update", "tasks/cancel"), "taskId"),
}

# A header name, and the path of the argument that supplies its value.
HeaderMapping = tuple[str, tuple[str, ...]]
Mappings = tuple[HeaderMapping, ...]


def find_header_mappings(schema: Any, path: tuple[str, ...] = ()) -> Iterator[HeaderMapping]:
    """Yields a mapping for each property that `schema` marks with `x-mcp-header`."""
    for name, subschema in get_properties(schema).items():
        token = subschema.get("x-mcp-header") if isinstance(subschema, dict) else None
        if isinstance(token, str) and _TOKEN.fullmatch(token):
            yield f"Mcp-Param-{token}", (*path, name)
        yield from find_header_mappings(subschema, (*path, name))


def build_routing_headers(method: str, params: JsonObject, mappings: Mappings) -> dict[str, str]:
    headers = {"Mcp-Method": method}
    if key := _NAME_PARAM_BY_METHOD.get(method):
        headers["Mcp-Name"] = _encode_header_value(params[key])
    for header, path in mappings:
        value = params["arguments"]
        for key in path:
            value = value.get(key) if isinstance(value, dict) else None
        if isinstance(value, bool):
            headers[header] = "true" if value else "false"
        elif isinstance(value, str | int | float):
            headers[header] = _encode_header_value(str(value))
    return headers


def _encode_header_value(text: str) -> str:
    is_header_safe = text.isascii() and text.isprintable() and text == text.strip()
    if is_header_safe and not text.startswith("=?base64?"):
        return text
    return f"=?base64?{base64.b64encode(text.encode()).decode()}?="
