"""One row of input, and the warnings about a file."""

from collections import Counter
from dataclasses import dataclass

from mesh_core.encoding.jsonio import JsonObject

_MAX_QUOTED_LENGTH = 60


@dataclass(slots=True)
class Row:
    # From 0. Empty rows are not counted.
    index: int
    # The first physical line, from 1.
    line_number: int
    # Empty if `error` is set.
    arguments: JsonObject
    # The cause and the fix, without the line number.
    error: str | None = None
    # The content of a row that has an error, for the digest.
    invalid_text: str = ""


class RowError(Exception):
    """One row is invalid. The other rows are not affected."""


class WarningLog:
    """Reports each message once, with its first line, so that memory stays bounded."""

    def __init__(self) -> None:
        self._first_line_numbers: dict[str, int] = {}
        self._counts = Counter[str]()

    def add_warning(self, line_number: int, message: str) -> None:
        self._first_line_numbers.setdefault(message, line_number)
        self._counts[message] += 1

    def format_warnings(self) -> list[str]:
        warnings = []
        for message, line_number in self._first_line_numbers.items():
            other_count = self._counts[message] - 1
            others = f" and {other_count:,} more" if other_count else ""
            warnings.append(f"Line {line_number}{others}: {message}")
        return warnings


def quote_text(text: str) -> str:
    """Returns `text` for a message: truncated, and with control characters escaped."""
    return repr(text[:_MAX_QUOTED_LENGTH]) + ("..." if len(text) > _MAX_QUOTED_LENGTH else "")
