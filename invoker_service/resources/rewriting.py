"""Replaces an upstream's URIs in a result with the public URIs that the mesh resolves."""

from collections.abc import Callable
from functools import partial

import msgspec

from invoker_service.catalog.upstream import Upstream
from invoker_service.resources.router import Router
from mesh_core.encoding import jsonio
from mesh_core.encoding.jsonio import JsonObject

# One level of a JSON value is decoded at a time, and everything else keeps its bytes.
_decode_object = msgspec.json.Decoder(dict[str, msgspec.Raw]).decode
_decode_array = msgspec.json.Decoder(list[msgspec.Raw]).decode
_decode_string = msgspec.json.Decoder(str).decode

# Returns None if the value stays unchanged.
Rewrite = Callable[[msgspec.Raw], object]


def rewrite_links(router: Router, upstream: Upstream, tool_name: str, result: bytes) -> bytes:
    """Rewrites the URIs in a tool result or a prompt, and grants the caller access to each link."""
    rename_link = partial(router.grant_link, upstream, tool_name=tool_name)

    def rename_embedded(uri: str) -> str:
        return uri if uri.startswith("https://") else router.get_public_uri(upstream, uri)

    def rewrite_block(block: msgspec.Raw) -> object:
        match _decode_string(_decode_object(block).get("type", b'""')):
            case "resource_link":
                return _map_object(uri=_map_string(rename_link))(block)
            case "resource":
                return _map_object(resource=_map_object(uri=_map_string(rename_embedded)))(block)
        return None

    rewrite_result = _map_object(
        content=_map_array(rewrite_block),
        messages=_map_array(_map_object(content=rewrite_block)),
        _meta=_map_object(ui=_map_object(resourceUri=_map_string(rename_embedded))),
    )
    return _apply_rewrite(rewrite_result, result)


def rewrite_contents(result: bytes, rename: Callable[[str], str]) -> bytes:
    """Rewrites the URIs in a `resources/read` result with `rename`."""
    rewrite_result = _map_object(contents=_map_array(_map_object(uri=_map_string(rename))))
    return _apply_rewrite(rewrite_result, result)


def _apply_rewrite(rewrite: Rewrite, result: bytes) -> bytes:
    new_result = _try_rewrite(rewrite, msgspec.Raw(result))
    return result if new_result is None else jsonio.encode(new_result)


def _try_rewrite(rewrite: Rewrite, value: msgspec.Raw) -> object:
    """A value of an unexpected type stays unchanged, and does not affect its siblings."""
    try:
        return rewrite(value)
    except ValueError:
        return None


def _map_object(**rewrites: Rewrite) -> Rewrite:
    def rewrite_object(value: msgspec.Raw) -> object:
        members: JsonObject = _decode_object(value)
        results = {k: _try_rewrite(rewrites[k], members[k]) for k in rewrites.keys() & members}
        changes = {key: result for key, result in results.items() if result is not None}
        return members | changes if changes else None

    return rewrite_object


def _map_array(rewrite: Rewrite) -> Rewrite:
    def rewrite_array(value: msgspec.Raw) -> object:
        items = _decode_array(value)
        results = [_try_rewrite(rewrite, item) for item in items]
        if not any(results):
            return None
        return [result or item for result, item in zip(results, items, strict=True)]

    return rewrite_array


def _map_string(rename: Callable[[str], str]) -> Rewrite:
    def rewrite_string(value: msgspec.Raw) -> object:
        old_value = _decode_string(value)
        return None if (new_value := rename(old_value)) == old_value else new_value

    return rewrite_string
