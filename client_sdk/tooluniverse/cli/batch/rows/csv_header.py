"""Finds the header and the delimiter of a CSV file, and maps its columns to parameters."""

import re
from collections.abc import Iterable
from dataclasses import dataclass
from itertools import islice

from mesh_core.errors import format_suggestion
from mesh_core.schemas.branches import Branches
from tooluniverse.cli.batch.rows.csv_records import Dialect
from tooluniverse.cli.batch.rows.row import quote_text
from tooluniverse.cli.batch.rows.snapshot import Snapshot

# The header is one of the first non-empty lines.
_MAX_SAMPLE_LINES = 50
# Further down, a line with a single parameter name is more probably data.
_MAX_TITLES_BEFORE_ONE_NAME = 5
_MAX_HEADER_LENGTH = 100_000
_MAX_LISTED_NAMES = 30
_DELIMITERS = ",;\t|"
_SEPARATOR_LINE = re.compile(r'"?sep=([^"\w ])"?[,;\t ]*', re.IGNORECASE)
_WORD_SEPARATORS = re.compile(r"[\s_-]+")


@dataclass(frozen=True, slots=True)
class Header:
    line_number: int
    dialect: Dialect
    cells: list[str]
    # The numbers and text of the non-empty lines above the header, without a `sep=` line.
    titles: list[tuple[int, str]]


class ParameterNames:
    """Matches a column's name in any letter case, and with any separator between its words."""

    def __init__(self, parameters: Branches) -> None:
        self.names = parameters.properties.keys()
        self.accepts_others = parameters.declares_other_properties or not self.names
        self._names_by_key: dict[str, list[str]] = {}
        for name in self.names:
            self._names_by_key.setdefault(_normalize_name(name), []).append(name)

    def find_matches(self, cell: str) -> list[str]:
        if (name := cell.strip()) in self.names:
            return [name]
        matches = self._names_by_key.get(_normalize_name(name), []) if name else []
        return [each for each in matches if each.casefold() == name.casefold()] or matches

    def occur_in(self, line: str) -> bool:
        cells = re.split(f'[{_DELIMITERS}"]', line[:_MAX_HEADER_LENGTH])
        return any(map(self.find_matches, cells))

    def format_names(self) -> str:
        names = ", ".join(map(quote_text, islice(self.names, _MAX_LISTED_NAMES)))
        return (
            f"The tool's parameters are {names}{', ...' * (len(self.names) > _MAX_LISTED_NAMES)}."
        )


def _normalize_name(name: str) -> str:
    return _WORD_SEPARATORS.sub("", name).casefold()


def find_header(
    snapshot: Snapshot, parameters: ParameterNames, default_delimiter: str
) -> Header | None:
    """Returns None if the file has only empty rows."""
    lines = ((number, line[:_MAX_HEADER_LENGTH]) for number, line in snapshot.read_lines())
    sample = list(
        islice((each for each in lines if each[1].strip(f'{_DELIMITERS} "')), _MAX_SAMPLE_LINES)
    )
    delimiters: Iterable[str] = dict.fromkeys(default_delimiter + _DELIMITERS)
    if sample and (match := _SEPARATOR_LINE.fullmatch(sample[0][1])):
        delimiters, sample = match[1], sample[1:]
    if not sample:
        return None
    candidates = [
        Header(line_number, Dialect(delimiter), cells, sample[:index])
        for index, (line_number, line) in enumerate(sample)
        for delimiter in delimiters
        if isinstance(cells := Dialect(delimiter, skips_spaces=True).split_cells(line), list)
    ]

    def score_header(header: Header) -> tuple[int, int]:
        matches = [parameters.find_matches(cell) for cell in header.cells if cell.strip()]
        name_count = len({names[0] for names in matches if names})
        if name_count == 1 and len(header.titles) > _MAX_TITLES_BEFORE_ONE_NAME:
            name_count = 0
        return name_count, -matches.count([])

    # Of equal candidates, `max` returns the first.
    header = max(candidates, key=score_header, default=None)
    if header and not score_header(header)[0]:
        is_json = sample[0][1].lstrip().startswith("{")
        header = (
            _find_header_by_shape(candidates) if parameters.accepts_others and not is_json else None
        )
    if header is None:
        raise snapshot.build_error(sample[0][0], _describe_missing_header(sample[0][1], parameters))
    return _detect_spaces(header, dict(sample)[header.line_number])


def _find_header_by_shape(candidates: list[Header]) -> Header | None:
    """Returns the first line that has as many cells as the next one, for a schema without names."""
    cell_counts = {(len(each.titles), each.dialect): len(each.cells) for each in candidates}
    first_lines = [each for each in candidates if not each.titles]
    for header in candidates:
        next_count = cell_counts.get((len(header.titles) + 1, header.dialect))
        has_several_names = sum(map(bool, header.cells)) > 1
        if has_several_names and (not header.titles or next_count == len(header.cells)):
            return header
        if len(header.titles) > 1:
            break
    return next((each for each in first_lines if any(map(str.strip, each.cells))), None)


def _detect_spaces(header: Header, line: str) -> Header:
    delimiter = header.dialect.delimiter
    skips_spaces = 0 < line.count(delimiter) == line.count(f"{delimiter} ")
    return Header(header.line_number, Dialect(delimiter, skips_spaces), header.cells, header.titles)


def _describe_missing_header(first_line: str, parameters: ParameterNames) -> str:
    if first_line.lstrip().startswith(("{", "[{")) or first_line == "[":
        return "The file contains JSON, not CSV. Use the extension .jsonl."
    first_cell = re.split(f"[{_DELIMITERS}]", first_line)[0].strip('" ')
    return (
        f"{quote_text(first_line)} is not a header: it names no parameter."
        f"{format_suggestion(first_cell, parameters.names)} Start the file with a row of parameter "
        f"names, separated by commas, semicolons or tabs. {parameters.format_names()}"
    )


def map_columns(
    snapshot: Snapshot, header: Header, parameters: ParameterNames, required: set[str]
) -> dict[str, int]:
    """Returns the column index of each argument. Omits columns that supply no argument."""
    named_cells = [
        (index, name) for index, cell in enumerate(header.cells) if (name := cell.strip())
    ]
    # Once every parameter has a column, another column cannot be a misnamed parameter.
    is_complete = parameters.names <= {
        name for _, cell in named_cells for name in parameters.find_matches(cell)
    }
    indexes: dict[str, int] = {}
    for index, cell in named_cells:
        matches = parameters.find_matches(cell)
        name, problem = matches[0] if matches else cell, None
        if len(matches) > 1:
            problem = f"matches both {matches[0]!r} and {matches[1]!r}. Use the exact name."
        elif name in indexes:
            problem = f"repeats column {indexes[name] + 1}. Remove or rename one of them."
        elif matches or parameters.accepts_others:
            indexes[name] = index
        elif not is_complete:
            problem = f"is not a parameter.{format_suggestion(cell, parameters.names)} "
            problem += f"Rename or remove it. {parameters.format_names()}"
        if problem:
            message = f"Column {index + 1} ({quote_text(cell)}) {problem}"
            raise snapshot.build_error(header.line_number, message)
    if missing := sorted(required - indexes.keys()):
        message = f"The header has no column for the required parameter {missing[0]!r}. Add one."
        raise snapshot.build_error(header.line_number, message)
    return indexes
