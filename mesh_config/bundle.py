"""The format-independent contents of config files."""

from collections.abc import Iterable
from dataclasses import dataclass, field

import msgspec

from mesh_core.encoding.jsonio import JsonObject
from mesh_core.errors import ConfigError
from mesh_core.interfaces.registry import Kind
from mesh_core.limits import MAX_TOOLS
from mesh_core.model.tool_names import slugify_name
from mesh_core.model.upstream import UpstreamSpec


@dataclass(slots=True)
class ConfigBundle:
    """Contains literal secrets, so it is usable directly. `build_records` extracts them."""

    upstreams: list[UpstreamSpec] = field(default_factory=list)
    tools: list[JsonObject] = field(default_factory=list)
    # Secret values by file name, for the `secret:` references that `build_records` created.
    secrets: dict[str, str] = field(default_factory=dict, repr=False)
    # Messages for the user: skipped entries and required follow-up actions.
    notes: list[str] = field(default_factory=list)
    # The source file of each entry.
    sources: dict[tuple[Kind, str], str] = field(default_factory=dict)

    def format_label(self, kind: Kind, name: str) -> str:
        """Returns the label that identifies an entry in messages."""
        source = self.sources.get((kind, name))
        return f"{source}: {kind} {name!r}" if source else f"{kind.capitalize()} {name!r}"


def merge_bundles(bundles: Iterable[tuple[str, ConfigBundle]]) -> ConfigBundle:
    """Merges (file name, bundle) pairs. Raises `ConfigError` if different entries share a name."""
    merged_bundle = ConfigBundle()
    upstreams: dict[str, UpstreamSpec] = {}
    tools: dict[str, JsonObject] = {}

    def add_entry[T](entries: dict[str, T], kind: Kind, name: str, entry: T, source: str) -> None:
        first_source = merged_bundle.sources.setdefault((kind, name), source)
        if entries.setdefault(name, entry) != entry:
            files = source if first_source == source else f"{first_source} and {source}"
            raise ConfigError(f"{files}: two {kind}s are named {name!r}. Use unique names.")

    for source, bundle in bundles:
        for upstream in bundle.upstreams:
            add_entry(upstreams, Kind.UPSTREAM, upstream.name, upstream, source)
        for tool in bundle.tools:
            add_entry(tools, Kind.TOOL, tool["name"], tool, source)
        if len(tools) + len(upstreams) > MAX_TOOLS:
            raise ConfigError(f"{source}: the tool count exceeds the limit of {MAX_TOOLS:,} tools.")
        merged_bundle.notes += [f"{source}: {note}" for note in dict.fromkeys(bundle.notes)]
    merged_bundle.upstreams, merged_bundle.tools = list(upstreams.values()), list(tools.values())
    return merged_bundle


def deduplicate_prefixes(upstreams: list[UpstreamSpec]) -> list[UpstreamSpec]:
    """Sets the prefix of `git lab` to `git-lab_` if `git` exists, as `git_lab_` would overlap."""
    used_prefixes = {upstream.tool_prefix for upstream in upstreams}

    def resolve_overlap(upstream: UpstreamSpec) -> UpstreamSpec:
        words = slugify_name(upstream.name).split("_")
        parent_prefixes = ("_".join(words[:count]) + "_" for count in range(1, len(words)))
        if upstream.prefix is not None or used_prefixes.isdisjoint(parent_prefixes):
            return upstream
        return msgspec.structs.replace(upstream, prefix="-".join(words) + "_")

    return [resolve_overlap(upstream) for upstream in upstreams]
