"""Finds the tool names in an upstream's config that its listing does not contain."""

from typing import NamedTuple

from mesh_core.encoding.jsonio import JsonObject
from mesh_core.errors import format_suggestion
from mesh_core.model.policy import Policy
from mesh_core.model.upstream import Manifest, UpstreamSpec

# Each suggestion compares a name with every listed tool.
_MAX_REPORTED_NAMES = 10


class ConfiguredName(NamedTuple):
    # The config key that contains the name: `only` or `tools`.
    key: str
    name: str


def list_configured_names(spec: UpstreamSpec) -> list[ConfiguredName]:
    names_by_key = {"only": spec.only or (), "tools": spec.tools}
    return [ConfiguredName(key, name) for key, names in names_by_key.items() for name in names]


def find_unknown_names(spec: UpstreamSpec, manifest: Manifest) -> list[ConfiguredName]:
    """Returns the configured names that `manifest` lacks. `tools` also accepts prefixed names."""
    if not (configured_names := list_configured_names(spec)):
        return []
    names = _get_listed_names(manifest)
    valid_names = {"only": names, "tools": names | {spec.tool_prefix + name for name in names}}
    return [each for each in configured_names if each.name not in valid_names[each.key]]


def is_listing_current(spec: UpstreamSpec, manifest: Manifest) -> bool:
    """Whether `manifest` is a complete tool list for the current `spec.source`."""
    return manifest.source == spec.source and "tools" not in manifest.interrupted


def suggest_name(unknown_name: ConfiguredName, spec: UpstreamSpec, manifest: Manifest) -> str:
    """Returns a "Did you mean" sentence to append to a message, or an empty string."""
    name = unknown_name.name.removeprefix(spec.tool_prefix)
    return format_suggestion(name, _get_listed_names(manifest))


def describe_unknown_names(
    unknown_names: list[ConfiguredName], spec: UpstreamSpec, manifest: Manifest
) -> str:
    sentences = [
        f"`{each.key}` names the tool {each.name!r}, which the upstream does not list."
        + suggest_name(each, spec, manifest)
        for each in unknown_names[:_MAX_REPORTED_NAMES]
    ]
    if (omitted_count := len(unknown_names) - len(sentences)) > 0:
        sentences.append(f"{omitted_count:,} more names are unknown.")
    return " ".join(sentences)


def describe_config_error(spec: UpstreamSpec, manifest: Manifest | None) -> str:
    """Returns a status and log message, or "" if there is no error or `manifest` is not current."""
    if manifest is None or not is_listing_current(spec, manifest):
        return ""
    if not (unknown_names := find_unknown_names(spec, manifest)):
        return ""
    message = f"Config error: {describe_unknown_names(unknown_names, spec, manifest)}"
    overrides = _get_safe_overrides(spec, unknown_names)
    settings = " and ".join(f"`{key}: false`" for key in overrides)
    defaults_note = f" Until then, its tools default to {settings}." if settings else ""
    return f"{message} Correct or remove the name.{defaults_note}"


def build_inherited_policy(spec: UpstreamSpec, manifest: Manifest) -> Policy:
    """Returns `spec.policy`, with every restriction configured for an unknown name in `tools`.

    The name could refer to any tool, which must not be cached or retried incorrectly.
    """
    overrides = _get_safe_overrides(spec, find_unknown_names(spec, manifest))
    return Policy(**overrides).merge_over(spec.policy) if overrides else spec.policy


def _get_safe_overrides(spec: UpstreamSpec, unknown_names: list[ConfiguredName]) -> JsonObject:
    overrides: JsonObject = {}
    for policy in (spec.tools[each.name] for each in unknown_names if each.key == "tools"):
        # A different `cache` value may be a shorter `ttl`.
        is_different = spec.policy.cache and policy.cache not in (None, spec.policy.cache)
        if policy.cache is False or is_different:
            overrides["cache"] = False
        if policy.repeatable is False or policy.retries == 0:
            overrides["repeatable"] = False
        if policy.trust_read_only is False:
            overrides["trust_read_only"] = False
        if policy.hedge is False:
            overrides["hedge"] = False
    return overrides


def _get_listed_names(manifest: Manifest) -> set[str]:
    return {name for tool in manifest.tools if isinstance(name := tool.get("name"), str)}
