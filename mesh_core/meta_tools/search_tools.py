"""The `grep_tools` and `find_tools` meta-tools. The latter uses the invoker's search index."""

from collections.abc import Callable, Sequence
from typing import Annotated, Literal

from msgspec import Meta, UnsetType
lazy import re2  # type: ignore[import-untyped]  # runs in linear time for every pattern

from mesh_core.encoding.jsonio import JsonObject
from mesh_core.errors import ConfigError
from mesh_core.meta_tools import projections
from mesh_core.meta_tools.arguments import Arguments, Categories, Limit, Offset, select_page
from mesh_core.meta_tools.projections import build_short_view, get_string, get_tool_type
from mesh_core.model.tool import ToolConfig, strip_connection_settings

_MAX_PATTERN_MEMORY_BYTES = 1 << 20


class GrepTools(Arguments, frozen=True):
    """Finds tools by exact text or a regular expression. To search by topic, use find_tools."""

    pattern: Annotated[str, Meta(min_length=1, max_length=1000)]
    field: Literal["name", "description", "type", "category"] = "name"
    search_mode: Annotated[
        Literal["text", "regex"],
        Meta(description="text ignores case. regex is RE2 syntax; (?i) ignores case."),
    ] = "text"
    limit: Limit | UnsetType = 100
    offset: Offset = 0
    categories: Categories = []

    def run(self, tools: Sequence[ToolConfig]) -> JsonObject:
        is_match = _build_matcher(self.pattern, self.search_mode)
        tools = projections.filter_by_category(tools, self.categories)
        matches = [tool for tool in tools if is_match(get_string(tool, self.field))]
        page, page_info = select_page(len(matches), self.limit, self.offset)
        return {
            "total_matches": len(matches),
            **page_info,
            "pattern": self.pattern,
            "field": self.field,
            "search_mode": self.search_mode,
            "tools": [build_short_view(t) | {"type": get_tool_type(t)} for t in matches[page]],
        }


class FindTools(Arguments, frozen=True):
    """Finds the tools that best match a task, with their schemas. Run one with execute_tool."""

    query: Annotated[str, Meta(min_length=1, description="What you want to do, in a few words.")]
    categories: Categories = []
    limit: Limit = 10
    use_advanced_search: Annotated[bool, Meta(description="Has no effect.")] = True
    search_method: Annotated[str, Meta(description="Ignored: ranking is by keyword.")] = "auto"

    def run(self, tools: Sequence[ToolConfig]) -> list[ToolConfig]:
        """`tools` are the search results for `query`."""
        return [*map(strip_connection_settings, tools)]


def _build_matcher(pattern: str, mode: str) -> Callable[[str], object]:
    if mode == "text":
        substring = pattern.casefold()
        return lambda text: substring in text.casefold()
    options = re2.Options()
    options.log_errors = False
    options.never_capture = True
    options.max_mem = _MAX_PATTERN_MEMORY_BYTES
    try:
        search = re2.compile(pattern.encode(errors="replace"), options).search
    except re2.error as error:
        cause = error.args[0].decode(errors="replace")
        hint = "Use RE2 syntax, with no look-around or back-reference, or search for plain text."
        raise ConfigError(f"Invalid regex pattern: {cause}. {hint}") from None
    return lambda text: search(text.encode(errors="replace"))
