"""Qualified URIs, which name their upstream, and the matching of URI templates."""

import re
from urllib.parse import quote, unquote

from mesh_core.model.mcp_apps import PAGE_SCHEME

_QUALIFIED = re.compile(r"(?:resource|ui)://toolmesh/([^/]+)/(.*)", re.DOTALL)
_EXPRESSION = re.compile(r"\{[^{}]*\}")
# The RFC 6570 operators whose expansion can contain a slash.
_MULTI_SEGMENT = re.compile(r"\{[+#/]")


def qualify_uri(upstream_name: str, uri: str) -> str:
    """Adds a prefix that names the upstream, to a URI or a template. A page keeps its scheme."""
    scheme = PAGE_SCHEME if uri.startswith(PAGE_SCHEME) else "resource://"
    return f"{scheme}toolmesh/{quote(upstream_name, safe='')}/{uri}"


def parse_qualified_uri(uri: str) -> tuple[str, str] | None:
    """Returns the upstream's name and its own URI, or None if `uri` is not qualified."""
    match = _QUALIFIED.fullmatch(uri)
    return (unquote(match[1]), match[2]) if match else None


class Template:
    """A URI template. A plain URI is a template without expressions."""

    def __init__(self, text: str) -> None:
        self.text = text
        self.literals = tuple(_EXPRESSION.split(text))
        self.literal_length = sum(map(len, self.literals))

    def matches(self, uri: str) -> bool:
        """Whether `uri` has the literal parts in order. The upstream checks the rest."""
        first, *rest = self.literals
        if not rest or not uri.startswith(first):
            return uri == self.text
        position = len(first)
        for literal in rest[:-1]:
            if (position := uri.find(literal, position)) < 0:
                return False
            position += len(literal)
        return uri.endswith(rest[-1], position)

    def overlaps(self, other: Template) -> bool:
        """Whether this template and `other` can expand to the same URI."""
        if not self._intersects(other):
            return False
        if _MULTI_SEGMENT.search(self.text + other.text):
            return True
        segments, other_segments = self.text.split("/"), other.text.split("/")
        pairs = zip(map(Template, segments), map(Template, other_segments), strict=False)
        return len(segments) == len(other_segments) and all(a._intersects(b) for a, b in pairs)

    def _intersects(self, other: Template) -> bool:
        """As `overlaps`, where an expression can expand to any string."""
        if len(other.literals) == 1:
            return self.matches(other.text)
        if len(self.literals) == 1:
            return other.matches(self.text)
        prefixes = sorted((self.literals[0], other.literals[0]), key=len)
        suffixes = sorted((self.literals[-1], other.literals[-1]), key=len)
        return prefixes[1].startswith(prefixes[0]) and suffixes[1].endswith(suffixes[0])
