"""Stores a `ConfigBundle` in a registry atomically."""

import re
from collections.abc import Sequence
from functools import partial

from mesh_config.bundle import ConfigBundle
from mesh_config.conversion import prefix_errors, to_identifier
from mesh_config.secret_extraction import SecretExtractor
from mesh_config.secret_files import SecretNameAllocator, write_secret_files
from mesh_config.tool_json import get_tool_url
from mesh_config.tool_names import NameCheck, check_tool_names
from mesh_config.validation import check_tool, check_upstream
from mesh_core.encoding import jsonio
from mesh_core.errors import ConfigError
from mesh_core.interfaces.registry import ApplyResult, Kind, Record, Ref, Registry
from mesh_core.model.tool_names import slugify_name


async def apply_bundle(
    registry: Registry,
    bundle: ConfigBundle,
    *,
    remote: bool,
    deletes: Sequence[Ref] = (),
    if_revision: int | None = None,
    name_check: NameCheck = NameCheck.NEW,
) -> ApplyResult:
    """`remote` is true if the registry's invokers cannot read this machine's files."""
    records = build_records(bundle, remote=remote)
    await _check_owners(registry, bundle)
    await check_tool_names(registry, bundle, records, name_check, remote=remote)
    with write_secret_files(bundle.secrets):
        return await registry.apply(records, deletes, if_revision=if_revision)


def build_records(bundle: ConfigBundle, *, remote: bool) -> list[Record]:
    """Validates each entry and replaces its literal secrets with references. Writes nothing.

    The secrets are added to `bundle.secrets`. Store the records inside
    `write_secret_files(bundle.secrets)`.
    """
    secret_names = SecretNameAllocator(bundle.secrets)

    def register_secret(owner: str, name: str, value: str) -> str:
        stem = to_identifier(f"{slugify_name(owner)[:40]}_{slugify_name(name)[:40]}")
        if remote:
            cause = f"{name!r} looks like a literal secret, and a remote registry stores none."
            hint = "and set that variable in the invokers' environment."
            raise ConfigError(f"{cause} Write ${{env:{stem.upper()}}} instead, {hint}")
        return secret_names.allocate_name(stem, value)

    records = []
    for spec in bundle.upstreams:
        with prefix_errors(bundle.format_label(Kind.UPSTREAM, spec.name)):
            spec = SecretExtractor(partial(register_secret, spec.name)).rewrite_upstream(spec)
            check_upstream(spec)
        records.append(Record(Kind.UPSTREAM, spec.name, jsonio.encode(spec)))
    valid_schemas: set[bytes] = set()
    for config in bundle.tools:
        with prefix_errors(bundle.format_label(Kind.TOOL, config["name"])):
            extractor = SecretExtractor(partial(register_secret, _get_tool_host(config)))
            config = extractor.rewrite_tool(config)
            check_tool(config, valid_schemas)
        records.append(Record(Kind.TOOL, config["name"], jsonio.encode(config)))
    return records


def _get_tool_host(config: jsonio.JsonObject) -> str:
    """Returns the prefix of a tool's secret names, so that one API's tools share a secret."""
    host = re.match(r"\w+://([\w.-]+)(?::\d+)?(?:[/?]|$)", get_tool_url(config))
    return host[1] if host else "tool"


async def _check_owners(registry: Registry, bundle: ConfigBundle) -> None:
    """Rejects a change of `owner`, which would reassign a shared computer to another API key."""
    for spec in bundle.upstreams:
        stored_record = await registry.get(Kind.UPSTREAM, spec.name) if spec.owner else None
        if stored_record and jsonio.decode(stored_record.spec).get("owner") != spec.owner:
            label = bundle.format_label(Kind.UPSTREAM, spec.name)
            hint = "Keep the value that `tu export` writes, or `tu disconnect` it first."
            raise ConfigError(f"{label}: `owner` cannot be changed. {hint}")
