"""Writes a command's output as JSON if requested, otherwise as text and tables."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import TextIO

import msgspec
from cyclopts import Parameter
lazy from rich.console import Console
lazy from rich.table import Table
lazy from rich.text import Text

from mesh_core.encoding import jsonio
from mesh_core.errors import MeshError, TooLargeError
from tooluniverse.cli.terminal import escape_unsafe, format_one_line, print_stderr, reserve_stdout


@dataclass(frozen=True)
class OutputWriter:
    stream: TextIO
    is_json: bool
    compact: bool

    def write_json(self, value: object) -> None:
        try:
            data, changes = jsonio.encode_value(value)
        except (TypeError, ValueError, TooLargeError) as error:
            raise MeshError(f"The result cannot be encoded as JSON: {error}.") from None
        self.write_line((data if self.compact else msgspec.json.format(data)).decode())
        for change in changes:
            print_stderr(f"Warning: In the output, {change}.")

    def write_line(self, text: str = "") -> None:
        print(escape_unsafe(text), file=self.stream, flush=True)

    def write_table(self, headings: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
        """Writes a table to a terminal, or tab-separated rows without headings to a pipe."""
        cells = [[format_one_line(cell) for cell in row] for row in rows]
        if not cells:
            return
        if not self.stream.isatty():
            self.write_line("\n".join("\t".join(row) for row in cells))
            return
        table = Table(box=None, pad_edge=False)
        for index, heading in enumerate(headings):
            # Do not wrap the first column: users copy its values into the next command.
            table.add_column(Text(heading.upper()), overflow="fold", no_wrap=index == 0)
        for row in cells:
            table.add_row(*map(Text, row))
        Console(file=self.stream).print(table)


@Parameter(name="*", group="Output")
@dataclass(frozen=True, kw_only=True)
class OutputFormat:
    json: bool = False
    "Print indented JSON."
    raw: bool = False
    "Print JSON on one line."

    @contextmanager
    def open_writer(self) -> Iterator[OutputWriter]:
        """Reserves stdout for the yielded writer. In JSON mode, also writes errors as JSON."""
        with reserve_stdout() as stream:
            writer = OutputWriter(stream, self.json or self.raw, self.raw)
            try:
                yield writer
            except MeshError as error:
                if writer.is_json:
                    writer.write_json({"status": "error", "error": escape_unsafe(str(error))})
                raise


TEXT_FORMAT = OutputFormat()
