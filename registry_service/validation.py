"""Validates records before they are stored, since every watcher must be able to decode them."""

import re
import time
from collections.abc import Iterable, Sequence
from itertools import pairwise
from typing import NamedTuple

import msgspec

from mesh_core.auth.api_keys import ApiKey
from mesh_core.encoding import jsonio
from mesh_core.errors import ConfigError, ConflictError, TooLargeError
from mesh_core.interfaces.idempotency_lease import decode_idempotency_lease, is_idempotency_lease
from mesh_core.interfaces.registry import Kind, Record, Ref
from mesh_core.model.principal import ANONYMOUS, LOCAL
from mesh_core.model.tool_names import slugify_name
from mesh_core.model.upstream import Lease, Manifest, UpstreamSpec, check_url
from mesh_core.sharing.publication import Publication

# Fits in a PostgreSQL index entry for any characters.
MAX_NAME_LENGTH = 512


class ValidatedRecord(NamedTuple):
    """A valid spec, with the derived columns that are stored with it."""

    spec: bytes | None
    upstream: str | None = None
    tools: int = 0


DELETED = ValidatedRecord(None)

Write = dict[Ref, ValidatedRecord]


def is_valid_name(name: str) -> bool:
    return len(name) <= MAX_NAME_LENGTH and name.isprintable() and bool(name.strip())


def validate_write(puts: Sequence[Record], deletes: Sequence[Ref]) -> Write:
    """Validates each object independently. Raises `ConfigError` or `TooLargeError`."""
    write = {ref: DELETED for ref in deletes if is_valid_name(ref.name)}
    for record in puts:
        ref, subject = Ref(record.kind, record.name), f"The {record.kind} {record.name[:100]!r}"
        if ref in write:
            raise ConfigError(f"{subject} appears twice in one write. Remove the duplicate.")
        try:
            write[ref] = _validate_record(record)
        except TooLargeError as error:
            raise TooLargeError(f"{subject} is {error}. Reduce its size.") from None
        except ValueError as error:
            raise ConfigError(f"{subject} is not valid: {error}") from None
    return write


def _validate_record(record: Record) -> ValidatedRecord:
    if not is_valid_name(record.name):
        raise ValueError(f"`name` must have 1 to {MAX_NAME_LENGTH} printable characters.")
    spec = jsonio.decode(record.spec)
    if not isinstance(spec, dict):
        raise ValueError("its spec must be a JSON object.")
    if record.kind in (Kind.UPSTREAM, Kind.TOOL, Kind.KEY) and spec.get("name") != record.name:
        raise ValueError("the `name` in its spec must equal the record's name.")
    match record.kind:
        case Kind.TOOL:
            return ValidatedRecord(record.spec, tools=1)
        case Kind.MANIFEST:
            tool_count = len(msgspec.convert(spec, Manifest).tools)
            return ValidatedRecord(record.spec, record.name, tool_count)
        case Kind.LEASE if is_idempotency_lease(record.kind, record.name):
            if decode_idempotency_lease(record.spec).upstream:
                raise ValueError("an idempotency store's lease must not set `upstream`.")
        case Kind.LEASE:
            lease = msgspec.json.decode(record.spec, type=Lease)
            check_url(lease.url)
            return _build_child_record(record, lease.upstream)
        case Kind.UPSTREAM:
            decode_upstream(record.spec)
        case Kind.PUBLICATION:
            publication = msgspec.json.decode(record.spec, type=Publication)
            if publication.id != record.name:
                raise ValueError("the `id` in its spec must equal the record's name.")
            return _build_child_record(record, publication.upstream)
        case Kind.KEY:
            _check_key(decode_key(record.spec))
    return ValidatedRecord(record.spec)


def _build_child_record(record: Record, upstream: str) -> ValidatedRecord:
    if not is_valid_name(upstream):
        raise ValueError("its `upstream` must be a valid name.")
    return ValidatedRecord(record.spec, upstream)


decode_upstream = msgspec.json.Decoder(UpstreamSpec).decode
decode_key = msgspec.json.Decoder(ApiKey).decode


def _check_key(key: ApiKey) -> None:
    if key.name in (LOCAL.name, ANONYMOUS.name):
        raise ValueError(f"the name {key.name!r} is reserved. Choose another name.")
    if not re.fullmatch(r"[0-9a-f]{64}", key.digest):
        raise ValueError("its `digest` must be the key's SHA-256 hash, in hexadecimal.")


def check_upstreams(specs: Iterable[bytes]) -> None:
    """Rejects upstreams whose tool names could collide."""
    upstreams = [decode_upstream(spec) for spec in specs]
    slugs = sorted((slugify_name(upstream.name), upstream.name) for upstream in upstreams)
    for (slug, name), (next_slug, next_name) in pairwise(slugs):
        if slug == next_slug:
            raise ConfigError(
                f"The upstream names {name!r} and {next_name!r} collide: both normalize to "
                f"{slug!r}. Choose another name, or disconnect the existing upstream."
            )
    # If any string is a prefix of another, it is also a prefix of its successor in sort order.
    prefixes = sorted((u.tool_prefix, u.name) for u in upstreams if u.tool_prefix)
    for (prefix, name), (next_prefix, next_name) in pairwise(prefixes):
        if next_prefix.startswith(prefix):
            upstream_names = f"{name!r} ({prefix}) and {next_name!r} ({next_prefix})"
            hint = "Choose another name or `prefix`, or disconnect the existing upstream."
            raise ConfigError(f"The tool prefixes of upstreams {upstream_names} overlap. {hint}")


def check_keys(specs: Iterable[bytes]) -> None:
    """Rejects one API key under two names, which would make its permissions ambiguous."""
    digests = sorted((key.digest, key.name) for key in map(decode_key, specs))
    for (digest, name), (next_digest, next_name) in pairwise(digests):
        if digest == next_digest:
            message = f"API keys {name!r} and {next_name!r} have the same value. Create a new key."
            raise ConfigError(message)


def check_idempotency_lease(new_spec: bytes, stored_specs: Iterable[bytes]) -> None:
    """Rejects a second store, in which each idempotency key could run a second time."""
    now, new_lease = time.time(), decode_idempotency_lease(new_spec)
    for lease in map(decode_idempotency_lease, stored_specs):
        if lease.expires > now and lease.conflicts_with(new_lease):
            raise ConflictError("Another idempotency store is registered for this mesh.")
