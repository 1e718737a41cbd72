"""Naming rules for upstreams and tools."""

import hashlib
import re
from collections import Counter
from collections.abc import Mapping

from mesh_core.model.tool import ToolConfig

MAX_PORTABLE_NAME_LENGTH = 45
_PORTABLE_NAME_PATTERN = re.compile(rf"[A-Za-z0-9_-]{{1,{MAX_PORTABLE_NAME_LENGTH}}}")


def slugify_name(name: str) -> str:
    """Converts `name` to a slug: `My Model` becomes `my_model`."""
    return re.sub(r"[^a-z0-9]+", "_", name.lower()).strip("_") or "remote"


def abbreviate_name(name: str, length: int = MAX_PORTABLE_NAME_LENGTH) -> str:
    """Returns ToolUniverse's short form: words after the first are truncated to fit `length`."""
    if len(name) <= length:
        return name
    first, *rest = name.split("_")
    for word_length in (4, 3):
        short_name = "_".join([first, *(word[:word_length] for word in rest)])
        if len(short_name) <= length:
            break
    return short_name[:length]


def get_portable_name(name: str) -> str:
    """Returns the name for MCP clients. It is stable, since it depends only on `name`."""
    if _PORTABLE_NAME_PATTERN.fullmatch(name):
        return name
    digest = hashlib.sha256(name.encode(errors="replace")).hexdigest()[:8]
    stem = abbreviate_name(re.sub(r"[^A-Za-z0-9_-]", "_", name), MAX_PORTABLE_NAME_LENGTH - 9)
    return f"{stem}_{digest}"


def build_alias_map(configs: Mapping[str, ToolConfig]) -> dict[str, str]:
    """Maps each tool's portable name, aliases and short form to its full name."""
    aliases = [
        (alias, name)
        for name, config in configs.items()
        for alias in {abbreviate_name(name), *(config.get("aliases") or ())} - {name}
    ]
    # An alias that matches two tools is ambiguous, and is omitted.
    alias_counts = Counter(alias for alias, _ in aliases)
    name_map = {get_portable_name(name): name for name in configs}
    return {alias: name for alias, name in aliases if alias_counts[alias] == 1} | name_map
