"""Selects the input's format, and checks the whole input before any call is made."""

import hashlib
import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import msgspec

from mesh_core.encoding.jsonio import JsonObject
from mesh_core.schemas.branches import Branches
from tooluniverse.cli.batch.rows.csv_header import ParameterNames
from tooluniverse.cli.batch.rows.csv_rows import CsvReader, open_csv_reader
from tooluniverse.cli.batch.rows.json_lines import JsonLinesReader
from tooluniverse.cli.batch.rows.row import Row, WarningLog
from tooluniverse.cli.batch.rows.snapshot import Snapshot, open_snapshot

_JSON_EXTENSIONS = (".jsonl", ".ndjson", ".json")
# The delimiter that a header with one column implies.
_DELIMITERS_BY_EXTENSION = {".csv": ",", ".tsv": "\t"}
# Not a title such as `[Draft] Samples`.
_JSON_START = re.compile(r'\{|\[\s*([\[\]{"0-9]|$)')
_encode_sorted = msgspec.json.Encoder(order="deterministic").encode


class RowSource:
    """Each iteration yields the same rows from the start, and is independent of the others."""

    def __init__(self, reader: CsvReader | JsonLinesReader | None) -> None:
        self._reader = reader
        warnings, digest = WarningLog(), hashlib.sha256()
        self.row_count = 0
        for row in self._read_rows(warnings):
            digest.update(_encode_sorted(row.invalid_text if row.error else row.arguments))
            self.row_count += 1
        # Of the parsed rows. Output files store it, so a change to it prevents their resumption.
        self.digest = digest.hexdigest()
        self.warnings = warnings.format_warnings()

    def __iter__(self) -> Iterator[Row]:
        return self._read_rows(WarningLog())

    def _read_rows(self, warnings: WarningLog) -> Iterator[Row]:
        return self._reader.read_rows(warnings) if self._reader else iter(())


@contextmanager
def read_rows(path: str, schema: JsonObject) -> Iterator[RowSource]:
    """Reads `path`, or stdin for `-`. Raises `ConfigError` on entry for an invalid file."""
    with open_snapshot(path) as snapshot:
        extension = Path(path).suffix.lower()
        if extension in _DELIMITERS_BY_EXTENSION:
            yield RowSource(open_csv_reader(snapshot, schema, _DELIMITERS_BY_EXTENSION[extension]))
        elif extension in _JSON_EXTENSIONS or _contains_json(snapshot, schema):
            yield RowSource(JsonLinesReader(snapshot))
        else:
            yield RowSource(open_csv_reader(snapshot, schema, ","))


def _contains_json(snapshot: Snapshot, schema: JsonObject) -> bool:
    lines = (text for _, line in snapshot.read_lines() if (text := line.strip()))
    first_line, second_line = next(lines, ""), next(lines, "")
    if _JSON_START.match(first_line):
        return True
    # The first line is a bad row, unless it is the header of a column of objects.
    names = ParameterNames(Branches.from_schema(schema))
    return second_line.startswith("{") and not names.occur_in(first_line)
