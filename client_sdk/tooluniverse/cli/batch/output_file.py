"""A batch's output: JSON Lines that are appended as calls end. A row's last line is its result."""

import os
import shutil
from array import array
from collections.abc import Iterator
from contextlib import suppress
from enum import IntEnum
from pathlib import Path
from typing import Annotated

import msgspec

from mesh_core.errors import ConfigError

_LINE_PREFIX = b'{"index":'


class RowStatus(IntEnum):
    MISSING = 0
    SUCCEEDED = 1
    FAILED = 2


class OutputLine(msgspec.Struct, forbid_unknown_fields=True):
    index: Annotated[int, msgspec.Meta(ge=0)]
    ok: bool
    result: msgspec.Raw


_decode_line = msgspec.json.Decoder(OutputLine).decode


class OutputFile:
    def __init__(self, path: Path, row_count: int) -> None:
        self.path = path
        # A `RowStatus` per row.
        self.statuses = bytearray(row_count)
        # The lines that could not be written, and the cause.
        self.unwritten_lines: list[bytes] = []
        self.write_error: OSError | None = None
        self._line_counts = array("H", [0]) * row_count
        self._has_superseded_lines = False
        self._size = 0
        self._file = path.open("a+b", buffering=0)

    def load(self) -> None:
        """Reads the results of earlier runs, and removes a torn last line."""
        for line_number, data in enumerate(self._iter_raw_lines(), 1):
            is_terminated = data.endswith(b"\n")
            if line := self._parse_line(data):
                self._record_line(line)
                if not is_terminated:
                    self._size += self._file.write(b"\n")
                    self._size += len(data)
                    return
            elif not is_terminated and _is_torn_line(data):
                self._file.truncate(self._size)
                return
            elif data.strip():
                raise ConfigError(
                    f"Line {line_number} of {self.path} is not a result of this batch. "
                    "Delete that line to resume, or choose another --output."
                )
            self._size += len(data)

    def append_result(self, index: int, ok: bool, result_json: bytes) -> None:
        """After a write error, such as a full disk, the line is kept in `unwritten_lines`."""
        line = OutputLine(index, ok, msgspec.Raw(result_json))
        data = remainder = msgspec.json.encode(line) + b"\n"
        if not self.write_error:
            try:
                while remainder:
                    remainder = remainder[self._file.write(remainder) :]
            except OSError as error:
                self.write_error = error
                # If this fails too, the next run removes the torn line.
                with suppress(OSError):
                    self._file.truncate(self._size)
            else:
                self._size += len(data)
                self._record_line(line)
                return
        self.unwritten_lines.append(data)

    def sync(self) -> None:
        os.fsync(self._file.fileno())

    def compact(self) -> None:
        """Atomically removes the superseded lines. Also restores a file that was deleted."""
        if not self._has_superseded_lines and self.path.exists():
            return
        temp_path = self.path.with_name(f"{self.path.name}.tu-tmp")
        try:
            with temp_path.open("wb") as temp_file:
                with suppress(FileNotFoundError):
                    shutil.copymode(self.path, temp_path)
                temp_file.writelines(data for data, _ in self.iter_current_lines())
                temp_file.flush()
                os.fsync(temp_file.fileno())
            # Windows cannot replace an open file.
            self._file.close()
            temp_path.replace(self.path)
        finally:
            temp_path.unlink(missing_ok=True)

    def iter_current_lines(self) -> Iterator[tuple[bytes, OutputLine]]:
        """Yields each row's last line, as text and parsed."""
        remaining_counts = self._line_counts[:]
        for data in self._iter_raw_lines():
            if line := self._parse_line(data):
                remaining_counts[line.index] -= 1
                if not remaining_counts[line.index]:
                    yield data, line

    def close(self) -> None:
        self._file.close()

    def _iter_raw_lines(self) -> Iterator[bytes]:
        with open(self._file.fileno(), "rb", closefd=False) as reader:
            reader.seek(0)
            yield from reader

    def _parse_line(self, data: bytes) -> OutputLine | None:
        try:
            line = _decode_line(data)
        except ValueError, RecursionError:
            return None
        return line if line.index < len(self.statuses) else None

    def _record_line(self, line: OutputLine) -> None:
        self._has_superseded_lines |= self._line_counts[line.index] > 0
        self._line_counts[line.index] += 1
        self.statuses[line.index] = RowStatus.SUCCEEDED if line.ok else RowStatus.FAILED


def _is_torn_line(data: bytes) -> bool:
    """After a power failure, the unwritten end of a file can read as zeros."""
    return _LINE_PREFIX.startswith(data[: len(_LINE_PREFIX)].rstrip(b"\0"))
