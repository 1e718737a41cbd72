"""Serializes outcomes for the cache and the idempotency store. Each reader gets its own copy."""

import pickle

import msgspec
from msgspec.structs import replace

from mesh_core.encoding import jsonio
from mesh_core.encoding.json_conversion import convert_value
from mesh_core.model.outcome import Failure, NativeResult, Outcome


class StoredOutcome(msgspec.Struct, frozen=True):
    # Unix time.
    at: float
    outcome: Outcome
    # Seconds until it is stale, if the tool set a TTL.
    ttl: float | None = None
    # `Failure.details` as JSON, if MessagePack cannot represent the outcome.
    details: bytes | None = None


def serialize_outcome(outcome: Outcome, stored_at: float, ttl: float | None = None) -> bytes:
    """Returns `b""` if `outcome` contains a Python object that cannot be serialized."""
    try:
        if isinstance(outcome.result, NativeResult):
            payload = NativeResult(pickle.dumps(outcome.result.value))
            outcome = replace(outcome, result=payload)
        entry = StoredOutcome(stored_at, outcome, ttl)
        try:
            return msgspec.msgpack.encode(entry)
        except UnicodeEncodeError, OverflowError:
            return msgspec.msgpack.encode(_convert_entry(entry))
    except Exception:  # noqa: BLE001 - pickling runs a tool's own code
        return b""


def _convert_entry(entry: StoredOutcome) -> StoredOutcome:
    """MessagePack has no lone surrogates, and no integers of more than 64 bits."""
    outcome, details = entry.outcome, None
    text_fields = ["warnings"]
    if isinstance(outcome, Failure):
        text_fields += "message", "next_steps", "error_type"
        details = jsonio.encode_value(outcome.details)[0]
        outcome = replace(outcome, details=None)
    texts = {name: convert_value(getattr(outcome, name))[0] for name in text_fields}
    return replace(entry, outcome=replace(outcome, **texts), details=details)


def deserialize_outcome(data: bytes, *, native: bool) -> StoredOutcome | None:
    """Returns None if `data` cannot be decoded.

    Unpickles only if `native`: such a caller reads its user's data directory, never a shared store.
    """
    try:
        entry = msgspec.msgpack.decode(data, type=StoredOutcome)
        if entry.details:
            details = jsonio.decode(entry.details)
            entry = replace(entry, outcome=replace(entry.outcome, details=details))
        if not isinstance(entry.outcome.result, NativeResult):
            return entry
        if not native:
            return None
        result = NativeResult(pickle.loads(entry.outcome.result.value))
        return replace(entry, outcome=replace(entry.outcome, result=result))
    except Exception:  # noqa: BLE001 - unpickling runs a tool's own code
        return None
