"""MCP Apps: the `_meta` keys by which a tool names its `ui://` page and its audience."""

from collections.abc import Callable, Iterator
from typing import Literal

from mesh_core.encoding.jsonio import JsonObject
from mesh_core.model.tool import ToolConfig

PAGE_SCHEME = "ui://"

# Besides `ui.resourceUri`: its deprecated flat form, and the key of OpenAI's Apps SDK.
_FLAT_PAGE_KEYS = ("ui/resourceUri", "openai/outputTemplate")


def get_tool_meta(config: ToolConfig) -> JsonObject:
    meta = (config.get("mcp") or {}).get("_meta")
    return meta if isinstance(meta, dict) else {}


def get_page_uris(meta: JsonObject) -> set[str]:
    return {container[key] for container, key in _find_page_keys(meta)}


def rename_pages(meta: JsonObject, rename: Callable[[str], str]) -> JsonObject:
    """Returns a copy of `meta` with `rename` applied to each page URI."""
    new_meta = meta | {"ui": dict(meta["ui"])} if isinstance(meta.get("ui"), dict) else dict(meta)
    for container, key in _find_page_keys(new_meta):
        container[key] = rename(container[key])
    return new_meta


def is_visible_to(audience: Literal["model", "app"], config: ToolConfig) -> bool:
    match get_tool_meta(config):
        case {"ui": {"visibility": list(audiences)}}:
            return audience in audiences
    return True


def _find_page_keys(meta: JsonObject) -> Iterator[tuple[JsonObject, str]]:
    for container, key in ((meta.get("ui"), "resourceUri"), *((meta, k) for k in _FLAT_PAGE_KEYS)):
        uri = container.get(key) if isinstance(container, dict) else None
        if container and isinstance(uri, str) and uri.startswith(PAGE_SCHEME):
            yield container, key
