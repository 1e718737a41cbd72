"""Validates the tool names in a config against the upstreams' tool lists."""

import asyncio
from collections.abc import Iterable
from contextlib import suppress
from enum import Enum, auto
from fnmatch import fnmatchcase

import msgspec

import invoker_service as invoker
from invoker_service import ConfiguredName, find_unknown_names, list_configured_names
from mesh_config.bundle import ConfigBundle
from mesh_config.conversion import prefix_errors
from mesh_core.errors import ConfigError, format_suggestion
from mesh_core.interfaces.registry import Kind, Record, Registry
from mesh_core.model.tool_names import get_portable_name
from mesh_core.model.upstream import Manifest, UpstreamSpec

_DISCOVERY_TIMEOUT_SECONDS = 10.0
_UNCHECKED_NOTE = (
    "its tool list is not available, so the names in `only` and `tools` were not checked."
    " `tu doctor` checks them once the upstream responds."
)


class NameCheck(Enum):
    """Selects the unknown names to reject. Others are reported in notes and by `tu status`."""

    # Names not yet stored in the registry, so that a removed tool cannot block a restart.
    NEW = auto()
    # Also stored names that resemble a name in the manifest.
    NEW_OR_MISSPELT = auto()
    NONE = auto()


async def check_tool_names(
    registry: Registry, bundle: ConfigBundle, records: list[Record], check: NameCheck, remote: bool
) -> None:
    """Raises `ConfigError`, or appends to `bundle.notes`. `records` is the bundle's stored form."""
    specs = {spec.name: spec for spec in bundle.upstreams if list_configured_names(spec)}
    manifests: dict[str, Manifest] = {}
    stored_names: dict[str, set[ConfiguredName]] = {}
    unverified_specs = []
    for record in records:
        if record.kind is not Kind.UPSTREAM or (spec := specs.get(record.name)) is None:
            continue
        stored_spec = await read_record(registry, Kind.UPSTREAM, spec.name, UpstreamSpec)
        stored_names[spec.name] = set(list_configured_names(stored_spec) if stored_spec else ())
        manifest = await read_record(registry, Kind.MANIFEST, spec.name, Manifest)
        unverified_names = list_configured_names(spec)
        if manifest and invoker.is_listing_current(_decode_upstream(record), manifest):
            manifests[spec.name] = manifest
            unverified_names = find_unknown_names(spec, manifest)
        exempt_names = stored_names[spec.name] if check is NameCheck.NEW else set()
        # A cluster's commands run only on its invokers, and a shared computer has no URL.
        is_reachable = spec.urls or (spec.command and not remote)
        if check is not NameCheck.NONE and is_reachable and set(unverified_names) - exempt_names:
            unverified_specs.append(spec)
    # The stored manifest may predate a new tool.
    manifests |= await _fetch_manifests(unverified_specs)

    for name, spec in specs.items():
        with prefix_errors(label := bundle.format_label(Kind.UPSTREAM, name)):
            if note := _check_upstream(spec, manifests.get(name), stored_names[name], check):
                bundle.notes.append(f"{label}: {note}")


def _check_upstream(
    spec: UpstreamSpec, manifest: Manifest | None, stored: set[ConfiguredName], check: NameCheck
) -> str:
    """Returns a note or "", or raises `ConfigError`. `stored` has the names in the registry."""
    if manifest is None:
        return "" if stored.issuperset(list_configured_names(spec)) else _UNCHECKED_NOTE
    if not (unknown_names := find_unknown_names(spec, manifest)):
        return ""
    message = invoker.describe_unknown_names(unknown_names, spec, manifest)
    if check is not NameCheck.NONE and any(
        name not in stored
        or (check is NameCheck.NEW_OR_MISSPELT and invoker.suggest_name(name, spec, manifest))
        for name in unknown_names
    ):
        hint = "Correct or remove the name, or store it unchanged with"
        raise ConfigError(f"{message} {hint} `tu apply --allow-unknown-tools`.")
    return f"{message} `tu doctor` fails until the name is corrected or removed."


async def _fetch_manifests(specs: list[UpstreamSpec]) -> dict[str, Manifest]:
    """Returns the complete manifests of the upstreams that respond before the timeout."""
    if not specs:
        return {}
    service = invoker.InvokerService()
    try:
        unfiltered_specs = [msgspec.structs.replace(spec, only=None, tools={}) for spec in specs]
        service.update_overlay(upstreams=unfiltered_specs)
        with suppress(TimeoutError):
            async with asyncio.timeout(_DISCOVERY_TIMEOUT_SECONDS):
                await service.discover()
        return {
            name: upstream.manifest
            for name, upstream in service.snapshot.upstreams.items()
            if upstream.manifest and invoker.is_listing_current(upstream.spec, upstream.manifest)
        }
    finally:
        await service.close()


async def describe_unmatched_patterns(registry: Registry, patterns: Iterable[str]) -> list[str]:
    """Returns a message for each pattern that matches no tool in the registry."""
    names = {record.name for record in await registry.list(Kind.TOOL)}
    for spec in map(_decode_upstream, await registry.list(Kind.UPSTREAM)):
        if manifest := await read_record(registry, Kind.MANIFEST, spec.name, Manifest):
            names.update(f"{spec.tool_prefix}{tool.get('name')}" for tool in manifest.tools)
    names |= set(map(get_portable_name, names))
    return [
        f"The pattern {pattern!r} matches no tool in the registry."
        + format_suggestion(pattern, names)
        for pattern in patterns
        if names and not any(fnmatchcase(name, pattern) for name in names)
    ]


def _decode_upstream(record: Record) -> UpstreamSpec:
    return msgspec.json.decode(record.spec, type=UpstreamSpec)


async def read_record[T](registry: Registry, kind: Kind, name: str, model: type[T]) -> T | None:
    record = await registry.get(kind, name)
    return msgspec.json.decode(record.spec, type=model) if record else None
