"""Reads CSV: a header of parameter names, and one row of arguments per record."""

import csv
import re
from collections.abc import Iterator
from functools import partial

from mesh_core.encoding.jsonio import JsonObject
from mesh_core.limits import MAX_MESSAGE_BYTES
from mesh_core.schemas.branches import Branches
from tooluniverse.cli.batch.rows.csv_cells import Column, is_numeric
from tooluniverse.cli.batch.rows.csv_header import Header, ParameterNames, find_header, map_columns
from tooluniverse.cli.batch.rows.csv_records import Record, RecordReader
from tooluniverse.cli.batch.rows.csv_survey import CsvSurvey
from tooluniverse.cli.batch.rows.row import Row, RowError, WarningLog, quote_text
from tooluniverse.cli.batch.rows.snapshot import Snapshot

# The invoker supplies this argument for a multi-operation tool.
_SUPPLIED_NAMES = {"operation"}
# What a spreadsheet or a database writes in place of text: an error, a null, a formula, or a long
# number that has lost digits.
_EXPORT_ARTIFACT = re.compile(
    r'#N/A|#(REF|VALUE|NUM|NULL|DIV/0)!|#NAME\?|NULL|null|NaN|\\N|=".*"|[0-9][.,][0-9]+E\+[0-9]{2}'
)
_TOTAL_LABELS = {"total", "totals", "grand total", "sum"}


def open_csv_reader(
    snapshot: Snapshot, schema: JsonObject, default_delimiter: str
) -> CsvReader | None:
    """Returns None if the file has only empty rows."""
    # The default limit is 128 KiB, and there is no setting per reader.
    csv.field_size_limit(2 * MAX_MESSAGE_BYTES)
    parameters = Branches.from_schema(schema)
    header = find_header(snapshot, ParameterNames(parameters), default_delimiter)
    return CsvReader(snapshot, header, parameters) if header else None


class CsvReader:
    def __init__(self, snapshot: Snapshot, header: Header, parameters: Branches) -> None:
        self._header, self._names = header, ParameterNames(parameters)
        required = parameters.find_always_required() - _SUPPLIED_NAMES
        indexes = map_columns(snapshot, header, self._names, required)
        names = [cell.strip() for cell in header.cells]
        self._column_count = count = max(index for index, name in enumerate(names) if name) + 1
        self._unnamed_indexes = [index for index in range(count) if not names[index]]
        self._read_records = partial(
            RecordReader, snapshot, header.dialect, header.line_number, count
        )
        properties = {name: parameters.get_property(name) for name in indexes}
        numeric_indexes = [indexes[name] for name, each in properties.items() if is_numeric(each)]
        self._survey = CsvSurvey(self._read_records, header.dialect.delimiter, numeric_indexes)
        self._columns = [
            Column(name, index, properties[name], self._survey, is_required=name in required)
            for name, index in indexes.items()
        ]

    def read_rows(self, warnings: WarningLog) -> Iterator[Row]:
        self._add_header_warnings(warnings)
        for index, record in enumerate(self._read_records()):
            try:
                self._check_cell_positions(record, warnings)
                self._check_is_data(record, warnings)
                yield Row(index, record.line_number, self._convert_record(record, warnings))
            except RowError as error:
                message = f"{error}{_describe_span(record)}"
                yield Row(index, record.line_number, {}, message, "\0".join(record.cells))

    def _add_header_warnings(self, warnings: WarningLog) -> None:
        for line_number, title in self._header.titles:
            warnings.add_warning(line_number, f"Skipped {quote_text(title)} above the header.")
        columns = {column.index: column for column in self._columns}
        for index, cell in enumerate(self._header.cells):
            column = columns.get(index)
            if column is None and cell.strip():
                problem = "is not a parameter, and is ignored."
            elif column and column.parameter.is_untyped:
                problem = "has no type in the tool's schema, so its numbers are passed as text."
            elif column and column.name not in self._names.names:
                problem = "is not a declared parameter, and is passed under that name."
            else:
                continue
            warnings.add_warning(self._header.line_number, f"Column {quote_text(cell)} {problem}")

    def _check_cell_positions(self, record: Record, warnings: WarningLog) -> None:
        cells = record.cells
        if record.error:
            raise RowError(record.error)
        if len(cells) != self._column_count:
            self._check_cell_count(cells)
        for index in self._unnamed_indexes:
            if index == 0 and cells[0].isdecimal():
                # pandas and R write row numbers there.
                message = "Ignored the row number in column 1, which has no name."
                warnings.add_warning(record.line_number, message)
            elif cells[index].strip():
                cause = f"Column {index + 1} contains {quote_text(cells[index])}, but has no name"
                raise RowError(f"{cause}. Name it in the header, or remove it.")
        if record.resembles_rows:
            message = (
                "A quoted cell spans lines that look like rows. If they are, remove its quotes."
            )
            warnings.add_warning(record.line_number, message)

    def _check_cell_count(self, cells: list[str]) -> None:
        column_count, delimiter = self._column_count, self._header.dialect.delimiter
        if len(cells) < column_count:
            fix = f"Write an empty cell for each omitted value, with {delimiter!r} between cells."
        elif any(map(str.strip, cells[column_count:])) or self._may_be_shifted(cells):
            fix = (
                f"Enclose a cell that contains {delimiter!r} in quotes, or remove the extra cells."
            )
        else:
            return
        cell_count = f"{len(cells)} cell{'s' * (len(cells) > 1)}"
        raise RowError(f"The row has {cell_count}, but the header has {column_count}. {fix}")

    def _may_be_shifted(self, cells: list[str]) -> bool:
        """Whether an unquoted delimiter may have moved an empty last cell past the last column."""
        return (
            self._column_count > 1
            and len(cells) != len(self._header.cells)
            and len(cells) != self._survey.majority_cell_count
        )

    def _check_is_data(self, record: Record, warnings: WarningLog) -> None:
        cells = record.cells
        if self._column_count == 1:
            if cells[0].casefold() == self._header.cells[0].casefold():
                warnings.add_warning(record.line_number, "The row equals the header, and is run.")
        elif cells == self._header.cells:
            raise RowError("The row repeats the header. Remove it.")
        elif (
            cells[0].lower().rstrip(": ") in _TOTAL_LABELS
            and record.line_number == self._survey.total_line_number
        ):
            raise RowError("The row is the total of the rows above it. Remove it.")

    def _convert_record(self, record: Record, warnings: WarningLog) -> JsonObject:
        arguments: JsonObject = {}
        for column in self._columns:
            cell = record.cells[column.index]
            if not ((token := cell.strip()) or column.is_required):
                continue
            value = arguments[column.name] = column.convert_cell(cell)
            if value is not cell:
                continue
            if len(token) != len(cell):
                problem = "starts or ends with whitespace, which is passed to the tool."
            elif _EXPORT_ARTIFACT.fullmatch(cell):
                problem = (
                    "looks like an error, null, formula or rounded number. It is sent as text."
                )
            else:
                continue
            message = f"A cell in column {quote_text(column.name)} {problem}"
            warnings.add_warning(record.line_number, message)
        return arguments


def _describe_span(record: Record) -> str:
    if record.line_count == 1:
        return ""
    last_line_number = record.line_number + record.line_count - 1
    return (
        f" A quoted cell extends the row to line {last_line_number}: check for an unclosed quote."
    )
