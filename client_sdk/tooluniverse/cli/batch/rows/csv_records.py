"""Splits CSV into records.

`csv.reader` alone would buffer every line after an unclosed quote as one cell. Here a second
reader first finds the end of a multi-line record, and stores nothing.
"""

import csv
from collections.abc import Iterator
from dataclasses import dataclass
from enum import Enum, auto
from itertools import dropwhile, islice

from mesh_core.limits import MAX_MESSAGE_BYTES, TOO_LARGE
from tooluniverse.cli.batch.rows.snapshot import Snapshot

_QUOTE_HINT = 'Enclose the whole cell in quotes, and write each quote inside it as "".'
_UNCLOSED_QUOTE = f"A cell starts with a quote that is not closed. {_QUOTE_HINT}"
_TEXT_AFTER_QUOTE = f"A cell has text after its closing quote. {_QUOTE_HINT}"
_NUL_CHARACTER = "The row contains a NUL character. Remove it, or export the file again."


class QuoteError(Enum):
    UNCLOSED = auto()
    TEXT_AFTER_QUOTE = auto()


@dataclass(frozen=True, slots=True)
class Dialect:
    delimiter: str
    # Whether the spaces after a delimiter belong to it, as in `a, b`.
    skips_spaces: bool = False

    def split_cells(self, text: str) -> list[str] | QuoteError:
        if '"' not in text:
            cells = text.split(self.delimiter)
            return [cell.lstrip(" ") for cell in cells] if self.skips_spaces else cells
        # The reader consumes the second line only if `text` ends inside a quoted cell.
        reader = csv.reader(
            (text, '"'), delimiter=self.delimiter, skipinitialspace=self.skips_spaces, strict=True
        )
        try:
            cells = next(reader)
        except csv.Error:
            return QuoteError.TEXT_AFTER_QUOTE
        return cells if reader.line_num == 1 else QuoteError.UNCLOSED


@dataclass(slots=True)
class Record:
    line_number: int
    # The line as one cell, if `error` is set.
    cells: list[str]
    error: str | None = None
    line_count: int = 1
    # Whether most lines of this multi-line record have as many delimiters as a row.
    resembles_rows: bool = False


class RecordReader:
    """Iterates once over the non-empty records after the header."""

    def __init__(
        self, snapshot: Snapshot, dialect: Dialect, header_line_number: int, column_count: int
    ) -> None:
        self._snapshot, self._dialect, self._column_count = snapshot, dialect, column_count
        self._lines = islice(snapshot.read_lines(), header_line_number, None)
        self._lookahead_lines = snapshot.read_lines()

    def __iter__(self) -> Iterator[Record]:
        for line_number, line in self._lines:
            self._check_size(line_number, len(line))
            cells = self._dialect.split_cells(line)
            if isinstance(cells, list):
                record = Record(line_number, cells, _NUL_CHARACTER if "\0" in line else None)
            elif cells is QuoteError.UNCLOSED or line.count('"') % 2:
                record = self._read_multiline_record(line_number, line)
            else:
                record = Record(line_number, [line], _TEXT_AFTER_QUOTE)
            if any(map(str.strip, record.cells)):
                yield record

    def _read_multiline_record(self, line_number: int, first_line: str) -> Record:
        size, are_rows = len(first_line), self._column_count > 1
        # The loop ends at the line that closes the record, at a syntax error or at the file's end.
        for number, line in dropwhile(lambda each: each[0] <= line_number, self._lookahead_lines):
            size += len(line) + 1
            result = self._dialect.split_cells(f'"{line}') if '"' in line else QuoteError.UNCLOSED
            if isinstance(result, list):
                self._check_size(line_number, size)
                return self._join_lines(line_number, first_line, number - line_number)
            are_rows = are_rows and self._can_start_row(line)
            if result is QuoteError.TEXT_AFTER_QUOTE:
                break
            # The lookahead cannot rewind, so it must not pass the start of a multi-line record.
            are_rows = are_rows and self._dialect.split_cells(line) is not QuoteError.UNCLOSED
        # Unless the next lines are rows, they may be fragments of the cell, which must not be run.
        if not are_rows and size > len(first_line):
            raise self._snapshot.build_error(line_number, _UNCLOSED_QUOTE)
        return Record(line_number, [first_line], _UNCLOSED_QUOTE)

    def _join_lines(self, line_number: int, first_line: str, other_count: int) -> Record:
        lines = [first_line, *(line for _, line in islice(self._lines, other_count))]
        cells = self._dialect.split_cells("\n".join(lines))
        if not isinstance(cells, list):
            raise self._snapshot.build_error(line_number, _TEXT_AFTER_QUOTE)
        delimiter, delimiter_count = self._dialect.delimiter, self._column_count - 1
        are_rows = [line.count(delimiter) >= delimiter_count for line in lines if line]
        resembles_rows = sum(are_rows) > len(are_rows) / 2
        return Record(line_number, cells, line_count=len(lines), resembles_rows=resembles_rows)

    def _can_start_row(self, line: str) -> bool:
        prefix, quote, _ = line.partition('"')
        if self._dialect.skips_spaces:
            prefix = prefix.rstrip(" ")
        # A quote in the middle of a cell may be the one that closes it.
        if quote and prefix[-1:] not in ("", self._dialect.delimiter):
            return False
        cells = self._dialect.split_cells(line)
        if not isinstance(cells, list):
            return cells is QuoteError.UNCLOSED
        cell_count = self._column_count if len(cells) >= self._column_count else 0
        return not any(map(str.strip, cells[cell_count:]))

    def _check_size(self, line_number: int, size: int) -> None:
        if size > MAX_MESSAGE_BYTES:
            message = f"The row is {TOO_LARGE}. Remove it, or check it for an unclosed quote."
            raise self._snapshot.build_error(line_number, message)
