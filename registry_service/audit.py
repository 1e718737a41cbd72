"""The audit log of registry changes. It records object names, never their specs."""

import itertools
import logging
from collections.abc import Iterator, Sequence
from datetime import UTC, datetime

from mesh_core.encoding.jsonio import JsonObject, encode
from mesh_core.interfaces.registry import ApplyResult, Kind, Record, Ref
from mesh_core.runtime.data_directory import create_private_file, get_data_directory

log = logging.getLogger(__name__)

_MAX_NAMES_PER_ENTRY = 100
_Refs = Sequence[Ref]


def build_entry(caller: str, outcome: str, puts: _Refs, deletes: _Refs) -> JsonObject:
    def format_refs(refs: _Refs) -> list[str]:
        return [f"{ref.kind}/{ref.name[:512]}" for ref in refs[:_MAX_NAMES_PER_ENTRY]]

    names = {"puts": format_refs(puts), "deletes": format_refs(deletes)}
    return {"principal": caller, "outcome": outcome, "revision": None, **names}


def build_entries(caller: str, result: ApplyResult, puts: Sequence[Record]) -> Iterator[JsonObject]:
    """Yields as many entries as are needed to name every object that a write changed."""
    put_refs = {Ref(record.kind, record.name) for record in puts}
    # Omit leases, whose frequent renewals would dominate the log.
    changed_refs = [ref for ref in result.changed if ref.kind is not Kind.LEASE]
    for refs in itertools.batched(changed_refs, _MAX_NAMES_PER_ENTRY, strict=False):
        put_batch = [ref for ref in refs if ref in put_refs]
        delete_batch = [ref for ref in refs if ref not in put_refs]
        yield build_entry(caller, "ok", put_batch, delete_batch) | {"revision": result.revision}


def append_to_local_log(result: ApplyResult, puts: Sequence[Record]) -> None:
    """Audits a command that writes directly to the local database, bypassing the service."""
    common_fields = {"time": datetime.now(UTC), "audit": "apply"}
    entries = build_entries("local", result, puts)
    if not (lines := [encode(common_fields | entry) + b"\n" for entry in entries]):
        return
    path = get_data_directory() / "audit.log"
    try:
        create_private_file(path.resolve())
        with path.open("ab") as file:
            file.write(b"".join(lines))
    except OSError as error:
        # The change is already committed, so the command must not fail.
        log.warning("The change was committed, but not appended to %s: %s.", path, error.strerror)
