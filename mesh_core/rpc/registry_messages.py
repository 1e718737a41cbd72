"""Converts the registry's values to and from protobuf messages."""

from collections.abc import Iterator, Sequence

from mesh_core.errors import ConfigError
from mesh_core.interfaces.registry import Kind, Record, Ref
from mesh_core.rpc.chunking import split_into_chunks
from toolmesh.v1 import registry_pb2 as pb

KIND_NUMBERS = {kind: pb.Kind.Value(f"KIND_{kind.name}") for kind in Kind}
_KINDS = {number: kind for kind, number in KIND_NUMBERS.items()}


def read_kind(number: pb.Kind.ValueType) -> Kind:
    if number not in _KINDS:
        raise ConfigError(f"`kind` must be one of {', '.join(pb.Kind.keys()[1:])}.")
    return _KINDS[number]


def build_ref_message(ref: Ref) -> pb.Ref:
    return pb.Ref(kind=KIND_NUMBERS[ref.kind], name=_replace_unprintable(ref.name))


def read_ref(message: pb.Ref) -> Ref:
    return Ref(read_kind(message.kind), message.name)


def build_record_message(record: Record) -> pb.Record:
    kind, name = KIND_NUMBERS[record.kind], _replace_unprintable(record.name)
    return pb.Record(kind=kind, name=name, spec=record.spec, revision=record.revision)


def read_record(message: pb.Record) -> Record:
    return Record(read_kind(message.kind), message.name, message.spec, message.revision)


def estimate_wire_size(item: Record | Ref) -> int:
    return 16 + len(item.name) + (len(item.spec) if isinstance(item, Record) else 0)


def split_changes(
    puts: Sequence[Record], deletes: Sequence[Ref]
) -> Iterator[tuple[list[pb.Record], list[pb.Ref], bool]]:
    """Yields each chunk's puts and deletes, and whether another chunk follows."""
    items: list[Record | Ref] = [*puts, *deletes]
    chunks = list(split_into_chunks(items, estimate_wire_size))
    for chunk in chunks:
        records = [build_record_message(item) for item in chunk if isinstance(item, Record)]
        refs = [build_ref_message(item) for item in chunk if isinstance(item, Ref)]
        yield records, refs, chunk is not chunks[-1]


def _replace_unprintable(name: str) -> str:
    """Protobuf raises on a lone surrogate. Substitutes NUL, so the registry rejects `name`."""
    return name if name.isprintable() else "".join(c if c.isprintable() else "\0" for c in name)
