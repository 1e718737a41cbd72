"""Converts a result to the content types that a client's protocol version defines.

Every version allows unknown keys, but a client rejects the whole result for one unknown `type`.
"""

import contextlib
import hashlib

import msgspec

from mcp_bridge.tools.results import Fields, build_text_block, decode_fields, decode_items
from mesh_core.encoding import jsonio
from mesh_core.encoding.jsonio import JsonObject
from mesh_core.model import meta_keys

# Later versions define every type that an upstream can send, and also `structuredContent`.
_CONTENT_TYPES = {
    "2024-11-05": ("text", "image", "resource"),
    "2025-03-26": ("text", "image", "resource", "audio"),
}
_NOTE_KEYS = frozenset((meta_keys.STALE, meta_keys.WARNING))


def downgrade_result(fields: Fields, method: str, version: str) -> None:
    """Modifies `fields`. A result that is malformed in every version stays unchanged."""
    if (content_types := _CONTENT_TYPES.get(version)) is None:
        return
    with contextlib.suppress(KeyError, msgspec.DecodeError):
        if method == "tools/call":
            _downgrade_tool_result(fields, content_types)
        elif method == "prompts/get":
            messages = [*map(decode_fields, decode_items(fields["messages"]))]
            for message in messages:
                block = decode_fields(message["content"])
                message["content"] = _convert_block(block, content_types)
            fields["messages"] = messages


def _downgrade_tool_result(fields: Fields, content_types: tuple[str, ...]) -> None:
    blocks = [*map(decode_fields, decode_items(jsonio.encode(fields["content"])))]
    if any(_get_type(block) not in content_types for block in blocks):
        fields["content"] = [_convert_block(block, content_types) for block in blocks]
    # These clients ignore `structuredContent`. Notes that the mesh adds are not tool output.
    if "structuredContent" in fields and all(map(_is_mesh_note, blocks)):
        fields["content"] = [_build_json_block(fields["structuredContent"]), *blocks]


def _convert_block(block: JsonObject, content_types: tuple[str, ...]) -> JsonObject:
    if (content_type := _get_type(block)) in content_types:
        return block
    common_fields = {key: block.pop(key) for key in ("annotations", "_meta") if key in block}
    if content_type == "audio" and block.keys() >= {"data", "mimeType"}:
        uri = f"urn:sha256:{hashlib.sha256(block['data']).hexdigest()}"
        resource = {"uri": uri, "mimeType": block["mimeType"], "blob": block["data"]}
        return {"type": "resource", "resource": resource} | common_fields
    return _build_json_block(block) | common_fields


def _get_type(block: JsonObject) -> object:
    return msgspec.json.decode(block.get("type", b"null"))


def _is_mesh_note(block: JsonObject) -> bool:
    return "_meta" in block and not _NOTE_KEYS.isdisjoint(decode_fields(block["_meta"]))


def _build_json_block(value: object) -> JsonObject:
    return build_text_block(jsonio.encode(value).decode())
