"""An app's page calls tools by their unprefixed names, and a call does not identify its page."""

import base64
import contextlib

import msgspec

from invoker_service.catalog.upstream import Upstream
from invoker_service.resources.router import AmbiguousNameError, Router
from mesh_core.model import mcp_apps


class _Contents(msgspec.Struct):
    text: str | None = None
    blob: str | None = None


class _ReadResult(msgspec.Struct):
    contents: list[_Contents] = []


def resolve_tool_name(name: str, router: Router) -> str:
    """Returns the tool's mesh name, or else `name`. Raises `AmbiguousNameError`."""
    if exact_match := router.tool_index.find_tool(name) or router.tool_index.gated_tools.get(name):
        if router.principal.can_use(exact_match.spec):
            return exact_match.spec.name
        # A tunnel agent's private tool is hidden from this caller.
        if not exact_match.spec.private_prefix:
            return name
    # Denied and excluded tools are included, or their page would call another app's tool.
    upstreams = [
        upstream
        for upstream in router.index.pages
        if any(each.get("name") == name for each in router.index.manifests[upstream].tools)
        and _can_have_open_page(upstream, router)
    ]
    candidates = (tool for upstream in upstreams for tool in router.index.tools[upstream])
    tools = [t.spec for t in candidates if t.spec.upstream_name == name and not t.is_published]
    if len(upstreams) > 1:
        choices = ", ".join(repr(spec.name) for spec in tools if router.principal.can_use(spec))
        raise AmbiguousNameError(
            f"Several apps have a tool named {name[:200]!r}, so it was not called. Use its full"
            f" name{f' ({choices})' if choices else ''}, or a single-app API key."
        )
    return tools[0].name if tools and mcp_apps.is_visible_to("app", tools[0].config) else name


def check_page(result: bytes, upstream: Upstream, router: Router) -> None:
    """Raises `AmbiguousNameError` if the page uses a tool name that resolves to another tool."""
    shadowed_names = [
        name
        for definition in router.index.manifests[upstream].tools
        if (tool := router.tool_index.find_tool(name := definition.get("name", "")))
        and (tool.upstream, tool.spec.upstream_name) != (upstream, name)
        and router.principal.can_use(tool.spec)
    ]
    html = _decode_page(result) if shadowed_names else ""
    for name in shadowed_names:
        if any(f"{quote}{name}{quote}" in html for quote in "\"'`"):
            raise AmbiguousNameError(
                f"This page of upstream {upstream.spec.name!r} calls its tool {name!r}, but in the"
                " mesh that name resolves to another tool. Rename that tool or give it a prefix."
            )


def _can_have_open_page(upstream: Upstream, router: Router) -> bool:
    pages = [uri for uri in router.index.pages[upstream] if router.can_read(upstream, uri)]
    if not upstream.spec.owner:
        return bool(pages)
    # Otherwise a tunnel agent could receive any call whose tool name is unknown.
    public_uris = (router.index.get_public_page_uri(upstream, uri) for uri in pages)
    return any(router.has_read(upstream, uri) for uri in public_uris)


def _decode_page(result: bytes) -> str:
    with contextlib.suppress(ValueError):
        return "".join(
            each.text or base64.b64decode(each.blob or "").decode(errors="replace")
            for each in msgspec.json.decode(result, type=_ReadResult).contents
        )
    return ""
