"""Converts an `Outcome` to an MCP result. Only the top level is parsed; the rest stays raw."""

from typing import Any

import msgspec
from mcp_types import SERVER_INFO_META_KEY

from mesh_core.encoding import jsonio
from mesh_core.encoding.jsonio import JsonObject
from mesh_core.model import meta_keys
from mesh_core.model.outcome import Failure, JsonResult, McpResult, Outcome, Result

# A result's top-level fields. Values that pass through unmodified are `msgspec.Raw`.
Fields = dict[str, Any]

# These decode one level, and leave the values as `msgspec.Raw`.
decode_fields = msgspec.json.Decoder[Fields](dict[str, msgspec.Raw]).decode
decode_items = msgspec.json.Decoder(list[msgspec.Raw]).decode

_CACHEABLE_METHOD_SUFFIXES = ("/list", "/read")


def build_tool_result(outcome: Outcome, *, explain: bool, wrap_lists: bool = False) -> Fields:
    """If `wrap_lists` is true, a list is nested under `result`, like a scalar."""
    if isinstance(outcome, Failure):
        fields = _convert_failure(outcome)
    else:
        fields = _convert_result(outcome.result, wrap_lists)
    for warning in outcome.warnings:
        _append_note(fields, warning, meta_keys.WARNING)
    if report := outcome.report:
        if report.cache == "stale":
            note = "Note: this result is stale. The tool is unavailable, so this is its cached"
            _append_note(fields, f"{note} result from {report.age:.0f} s ago.", meta_keys.STALE)
        if explain or report.cache == "stale":
            _ensure_meta(fields)[meta_keys.REPORT] = report
    return fields


def wrap_structured_content(fields: Fields, *, force: bool) -> None:
    """Before 2026-07-28, structured content must be an object."""
    value = fields.get("structuredContent")
    if not isinstance(value, msgspec.Raw) or not (force or _get_first_byte(value) != b"{"):
        return
    if force or _get_first_byte(value) != b"n":
        fields["structuredContent"] = {"result": value}
    else:
        del fields["structuredContent"]


def set_envelope_fields(fields: Fields, method: str, server_info: JsonObject | None) -> Fields:
    """Replaces the upstream's envelope fields. Only a stateless client gets `server_info`."""
    if server_info is not None:
        fields["resultType"] = "complete"
        _ensure_meta(fields)[SERVER_INFO_META_KEY] = server_info
        if method.endswith(_CACHEABLE_METHOD_SUFFIXES):
            # Results depend on the caller's API key, so override the upstream's `cacheScope`.
            fields.setdefault("ttlMs", 0)
            fields["cacheScope"] = "private"
        return fields
    for key in ("resultType", "ttlMs", "cacheScope"):
        fields.pop(key, None)
    if "_meta" in fields:
        _ensure_meta(fields).pop(SERVER_INFO_META_KEY, None)
        if not fields["_meta"]:
            del fields["_meta"]
    return fields


def _convert_failure(failure: Failure) -> Fields:
    if failure.result is None:
        fields: Fields = {"content": [build_text_block(failure.text)]}
    else:
        fields = _convert_result(failure.result, wrap_lists=False)
    fields["isError"] = True
    if not isinstance(failure.result, McpResult):
        _ensure_meta(fields)[meta_keys.ERROR] = failure.to_dict()["error_details"]
    return fields


def _convert_result(result: Result, wrap_lists: bool) -> Fields:
    if isinstance(result, McpResult):
        fields = decode_fields(result.json)
        # The spec requires `content`, and clients reject a result with only `structuredContent`.
        fields.setdefault("content", [])
        return fields
    json = result.json if isinstance(result, JsonResult) else jsonio.encode(result.value)
    json = json.strip()
    if json.startswith(b"[") and not wrap_lists:
        return {"content": [build_text_block(json.decode())], "isError": False}
    if not json.startswith(b"{"):
        json = b'{"result":%b}' % json
    content = [build_text_block(json.decode())]
    return {"content": content, "structuredContent": msgspec.Raw(json), "isError": False}


def _append_note(fields: Fields, note: str, meta_key: str) -> None:
    """Appends to `content`: clients rarely pass `_meta` to a model, and programs read block 0."""
    content = fields["content"]
    if isinstance(content, msgspec.Raw):
        content = decode_items(content) if _get_first_byte(content) == b"[" else []
    fields["content"] = [*content, build_text_block(note) | {"_meta": {meta_key: True}}]


def _ensure_meta(fields: Fields) -> Fields:
    """Returns the result's `_meta`, decoded in place so that it can be modified."""
    meta = fields.get("_meta")
    if isinstance(meta, msgspec.Raw) and _get_first_byte(meta) == b"{":
        meta = fields["_meta"] = decode_fields(meta)
    elif not isinstance(meta, dict):
        meta = fields["_meta"] = {}
    return meta


def _get_first_byte(value: msgspec.Raw) -> bytes:
    return bytes(memoryview(value)[:1])


def build_text_block(text: str) -> JsonObject:
    return {"type": "text", "text": text}
