"""Converts a cell to its parameter's type, as `tu run key=value` does."""

from typing import Any

from mesh_core.schemas.branches import Branches
from mesh_core.schemas.coercion import convert_string
from tooluniverse.cli.arguments import parse_value
from tooluniverse.cli.batch.rows.csv_numbers import (
    AMBIGUOUS_NUMBER,
    PLAIN_NUMBER,
    normalize_integer,
    normalize_number,
)
from tooluniverse.cli.batch.rows.csv_survey import CsvSurvey
from tooluniverse.cli.batch.rows.row import RowError, quote_text

_TYPE_DESCRIPTIONS = {
    "integer": "an integer",
    "number": "a number",
    "boolean": "true or false",
    "array": 'a JSON array such as ["a", "b"]',
    "object": 'a JSON object such as {"key": "value"}',
    "string": "one of its enumerated values",
}


def is_numeric(parameter: Branches) -> bool:
    return not parameter.types.isdisjoint(("integer", "number"))


class Column:
    def __init__(
        self, name: str, index: int, parameter: Branches, survey: CsvSurvey, *, is_required: bool
    ) -> None:
        self.name, self.index, self.parameter = name, index, parameter
        self.is_required = is_required
        self._is_numeric = is_numeric(parameter)
        self._is_text = parameter.types - {"null"} == {"string"}
        self._has_fast_path = self._is_numeric and "string" not in parameter.types
        self._survey = survey

    def convert_cell(self, cell: str) -> Any:
        """Raises `RowError`. Constraints other than the type are left to the call's validation."""
        if self._has_fast_path and (match := PLAIN_NUMBER.fullmatch(cell)):
            if not match[1]:
                return int(cell)
            if "number" in self.parameter.types:
                return float(cell)
        parameter, token = self.parameter, cell.strip()
        if not token:
            if "null" in parameter.types:
                return None
            raise RowError(
                f"The cell for the required parameter {self.name!r} is empty. Fill it in."
            )
        if self._is_text:
            return cell if parameter.accepts_string(cell) else token
        if not isinstance(value := parse_value(token, parameter), str):
            return value
        if parameter.is_untyped or parameter.accepts_string(cell):
            return cell
        if "null" in parameter.types and token.lower() == "null":
            return None
        value = (
            self._convert_number(token) if self._is_numeric else convert_string(token, parameter)
        )
        if isinstance(value, str) and not parameter.accepts_string(value):
            expected = " or ".join(
                text for name, text in _TYPE_DESCRIPTIONS.items() if name in parameter.types
            )
            raise RowError(f"Column {self.name!r} must be {expected}, not {quote_text(cell)}.")
        return value

    def _convert_number(self, token: str) -> object:
        number = token if token.isdecimal() else self._normalize_number(token)
        value = convert_string(number, self.parameter)
        # `3` stays an integer, as in JSON: an API may reject `3.0`.
        if isinstance(value, float) and number.lstrip("+-").isdecimal():
            return int(value)
        return token if isinstance(value, str) else value

    def _normalize_number(self, token: str) -> str:
        number = token.replace("\N{MINUS SIGN}", "-")
        # Where an array is valid too, `1,5` may be meant as a list.
        if "array" not in self.parameter.types:
            if match := AMBIGUOUS_NUMBER.fullmatch(number):
                number = self._resolve_ambiguous_number(number, match[1])
            else:
                number = normalize_number(number, ".") or normalize_number(number, ",") or number
        return number if "number" in self.parameter.types else normalize_integer(number)

    def _resolve_ambiguous_number(self, number: str, mark: str) -> str:
        accepts_fraction = "number" in self.parameter.types
        marks = self._survey.decimal_marks
        # Spreadsheets use semicolons where the decimal mark is a comma and `1.234` means 1234.
        if not marks and accepts_fraction and self._survey.delimiter != ";":
            marks = {"."}
        if marks == {mark}:
            return number.replace(",", ".")
        if len(marks) == 1 and not accepts_fraction:
            return number.replace(mark, "")
        fix = number.replace(mark, "") + (f" or {number}0" if accepts_fraction else "")
        raise RowError(
            f"{number!r} in column {self.name!r} is ambiguous: {mark!r} can be a thousands "
            f"separator or a decimal mark. Write it without a thousands separator: {fix}."
        )
