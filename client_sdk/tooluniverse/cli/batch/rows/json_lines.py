"""Reads JSON Lines: one object of arguments per line."""

from collections.abc import Iterator

from mesh_core.encoding import jsonio
from mesh_core.encoding.jsonio import JsonObject
from mesh_core.errors import ConfigError, TooLargeError
from tooluniverse.cli.batch.rows.row import Row, RowError, WarningLog, quote_text
from tooluniverse.cli.batch.rows.snapshot import Snapshot

_FORMAT_HINT = 'Write one object per line, such as {"key": "value"}.'


class JsonLinesReader:
    def __init__(self, snapshot: Snapshot) -> None:
        self._snapshot = snapshot
        self._check_layout()

    def read_rows(self, warnings: WarningLog) -> Iterator[Row]:
        for index, (line_number, line) in enumerate(self._read_lines()):
            try:
                yield Row(index, line_number, _parse_line(line))
            except RowError as error:
                yield Row(index, line_number, {}, str(error), line)

    def _read_lines(self) -> Iterator[tuple[int, str]]:
        return (each for each in self._snapshot.read_lines() if each[1] and not each[1].isspace())

    def _check_layout(self) -> None:
        """Rejects a file in another format, whose nested objects could be mistaken for rows."""
        name, lines = self._snapshot.name, self._read_lines()
        first_line, second_line = (next(lines, (0, ""))[1].strip() for _ in range(2))
        # Before a complete object, an incomplete first line is only a bad row.
        is_continued = not (second_line.startswith("{") and second_line.endswith("}"))
        is_array = is_continued and not (second_line and first_line.endswith("]"))
        if first_line == "[" or (first_line.startswith("[") and is_array):
            fix = "Convert it with `jq -c '.[]'`, which writes one object per line."
            raise ConfigError(f"{name} is a JSON array, not JSON Lines. {fix}")
        is_open = first_line.startswith("{") and first_line.endswith(("{", "[", ","))
        if is_open and second_line and is_continued and not first_line.endswith("},"):
            fix = "Convert it with `jq -c .`, which writes one object per line."
            raise ConfigError(f"{name} has a JSON object that spans several lines. {fix}")
        if first_line and not any(line.lstrip().startswith("{") for _, line in self._read_lines()):
            cause = f"{name} has no JSON object: it starts with {quote_text(first_line)}."
            raise ConfigError(f"{cause} {_FORMAT_HINT} If it is CSV, use the extension .csv.")


def _parse_line(line: str) -> JsonObject:
    try:
        arguments = jsonio.decode(line.encode())
    except TooLargeError as error:
        raise RowError(f"The line is {error}. Reduce its size.") from None
    except ValueError as error:
        raise RowError(f"The line is not valid JSON ({error}). {_FORMAT_HINT}") from None
    if not isinstance(arguments, dict):
        raise RowError(f"{quote_text(line)} is not a JSON object. {_FORMAT_HINT}")
    return arguments
