"""Properties of a whole CSV file that resolve an ambiguous row."""

import math
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from functools import cached_property

from tooluniverse.cli.batch.rows.csv_numbers import detect_decimal_mark, normalize_number
from tooluniverse.cli.batch.rows.csv_records import Record


class CsvSurvey:
    """Each property reads the file once, when a row first needs it."""

    def __init__(
        self,
        read_records: Callable[[], Iterable[Record]],
        delimiter: str,
        numeric_indexes: list[int],
    ) -> None:
        self.delimiter = delimiter
        self._read_records, self._numeric_indexes = read_records, numeric_indexes

    @cached_property
    def decimal_marks(self) -> set[str]:
        """Those that the unambiguous cells of the numeric columns use."""
        cells = (cell for _, numbers in self._read_numbers() for cell in numbers)
        return {
            mark for cell in cells if not cell.isdecimal() and (mark := detect_decimal_mark(cell))
        }

    @cached_property
    def majority_cell_count(self) -> int | None:
        counts = Counter(len(record.cells) for record in self._read_records())
        return next(
            (size for size, count in counts.most_common(1) if count > counts.total() / 2), None
        )

    @cached_property
    def total_line_number(self) -> int | None:
        """The last row's line number, if one of its numbers is the sum of its column."""
        mark = "," if self.decimal_marks == {","} else "."
        sums = last_values = [0.0] * len(self._numeric_indexes)
        last_line_number = None
        for line_number, numbers in self._read_numbers():
            last_line_number = line_number
            sums = [total + value for total, value in zip(sums, last_values, strict=True)]
            last_values = [_parse_number(cell, mark) for cell in numbers]
        pairs = zip(sums, last_values, strict=True)
        is_total = any(value and math.isclose(total, value) for total, value in pairs)
        return last_line_number if is_total else None

    def _read_numbers(self) -> Iterator[tuple[int, list[str]]]:
        last_index = max(self._numeric_indexes, default=0)
        for record in self._read_records():
            if len(record.cells) > last_index and not record.error:
                yield (
                    record.line_number,
                    [record.cells[index].strip() for index in self._numeric_indexes],
                )


def _parse_number(cell: str, decimal_mark: str) -> float:
    try:
        return float(normalize_number(cell, decimal_mark) or 0)
    except ValueError:
        return 0.0
