"""Combines upstreams' `instructions` into one attributed, bounded text for a caller."""

import re

from invoker_service.catalog.upstream import Upstream
from invoker_service.resources.router import Router
from mesh_core.model.principal import Role

MAX_UPSTREAM_CHARACTERS = 8_000
MAX_TOTAL_CHARACTERS = 32_000
_MIN_UPSTREAM_CHARACTERS = 200
# Characters reserved for one section's heading, code fences and truncation note.
_SECTION_OVERHEAD = 250
_MAX_NAME_CHARACTERS = 100


def build_instructions(router: Router) -> str:
    texts = {
        upstream: text
        for upstream, manifest in router.index.manifests.items()
        if (text := manifest.instructions.strip()) and _can_receive_instructions(upstream, router)
    }
    sections: list[str] = []
    capacity = MAX_TOTAL_CHARACTERS
    # Tunnel agents get only the capacity that remains after the other upstreams.
    for is_tunnel_agent in (False, True):
        group = {u: text for u, text in texts.items() if bool(u.spec.owner) == is_tunnel_agent}
        limit = _compute_fair_limit([len(text) for text in group.values()], capacity)
        for upstream, text in group.items():
            section = _format_section(upstream, text, limit)
            if len(section) + _SECTION_OVERHEAD // 2 <= capacity:
                sections.append(section)
                capacity -= len(section) + len("\n\n")
    if omitted_count := len(texts) - len(sections):
        note = f"[Omitted for length: the instructions of {omitted_count:,} more upstreams.]"
        sections.append(note)
    return "\n\n".join(sections)


def _can_receive_instructions(upstream: Upstream, router: Router) -> bool:
    # Clients put this text in the system prompt. A tunnel agent's text is not approved by an admin,
    # so it is sent only to API keys that name that agent.
    if upstream.spec.owner and router.principal.role is Role.ADMIN:
        return False
    tools = (tool.spec for tool in router.index.tools[upstream] if not tool.is_published)
    return any(map(router.principal.can_use, tools)) or router.has_full_access(upstream)


def _compute_fair_limit(lengths: list[int], capacity: int) -> int:
    """Returns the highest per-text limit within `capacity`, so only the longest are truncated."""
    capacity -= _SECTION_OVERHEAD * (len(lengths) + 1)
    for index, length in enumerate(sorted(lengths)):
        share = capacity // (len(lengths) - index)
        if share < min(length, MAX_UPSTREAM_CHARACTERS):
            return max(share, _MIN_UPSTREAM_CHARACTERS)
        capacity -= min(length, MAX_UPSTREAM_CHARACTERS)
    return MAX_UPSTREAM_CHARACTERS


def _format_section(upstream: Upstream, text: str, limit: int) -> str:
    spec, excerpt = upstream.spec, text[:limit]
    source = "shared computer" if spec.owner else "upstream"
    heading = f"Instructions from {source} {spec.name[:_MAX_NAME_CHARACTERS]!r}, for its own tools"
    if spec.tool_prefix:
        heading += f", whose names here start with {spec.tool_prefix[:_MAX_NAME_CHARACTERS]!r}"
    # The text cannot close a longer fence than any it contains, so it cannot forge a heading.
    fence = "`" * max([3, *(len(run) + 1 for run in re.findall("`+", excerpt))])
    lines = [f"{heading}:", fence, excerpt, fence]
    if len(text) > limit:
        lines.append(f"[Truncated to the first {limit:,} of {len(text):,} characters.]")
    return "\n".join(lines)
