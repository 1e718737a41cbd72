"""A private copy of the input, which can be read repeatedly.

A pipe can be read only once, and a file may be edited during a run, after its digest was computed.
"""

import io
import re
import shutil
import sys
import tempfile
import threading
from collections.abc import Buffer, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import IO

from mesh_core.errors import ConfigError
from mesh_core.limits import MAX_MESSAGE_BYTES

STDIN_PATH = "-"
_BLOCK_BYTES = 64 * 1024
_SIGNATURE_BYTES = 4
_SAVE_AS_UTF_8 = 'Save it as UTF-8 ("CSV UTF-8" in Excel).'
_BINARY_FORMATS = {
    b"PK\x03\x04": f"a workbook (.xlsx, .ods) or a ZIP archive, not text. {_SAVE_AS_UTF_8}",
    b"\xd0\xcf\x11\xe0": f"an Excel workbook (.xls), not text. {_SAVE_AS_UTF_8}",
    b"\x1f\x8b": "compressed with gzip. Decompress it, or pipe it through `gzip -dc`.",
}
# `surrogateescape` decodes each invalid byte to one of these.
_INVALID_BYTE = re.compile("[\udc80-\udcff]")


class Snapshot:
    def __init__(self, name: str, file: IO[bytes]) -> None:
        # The subject of an error message.
        self.name = name
        self._file = file
        self._lock = threading.Lock()

    def read_block(self, offset: int, size: int) -> bytes:
        with self._lock:
            self._file.seek(offset)
            return self._file.read(size)

    def read_lines(self) -> Iterator[tuple[int, str]]:
        """Yields each line with its number. LF, CRLF and CR all end a line, and are removed.

        A line of more than `MAX_MESSAGE_BYTES` characters is truncated to one more than that.
        """
        buffer = io.BufferedReader(_SnapshotReader(self), _BLOCK_BYTES)
        with io.TextIOWrapper(buffer, "utf-8", "surrogateescape") as file:
            line_number = 0
            while line := file.readline(MAX_MESSAGE_BYTES + 1):
                line_number += 1
                if line[-1] == "\n":
                    line = line[:-1]
                else:
                    while (rest := file.readline(_BLOCK_BYTES)) and rest[-1] != "\n":
                        pass
                yield line_number, line if line.isascii() else self._check_line(line_number, line)

    def _check_line(self, line_number: int, line: str) -> str:
        if match := _INVALID_BYTE.search(line):
            cause = f"line {line_number} has the byte 0x{ord(match[0]) & 0xFF:02X}"
            raise ConfigError(f"{self.name} is not UTF-8: {cause}. {_SAVE_AS_UTF_8}")
        # Concatenated files have a byte-order mark on a later line too.
        return line if len(line) > MAX_MESSAGE_BYTES else line.lstrip("\ufeff")

    def build_error(self, line_number: int, message: str) -> ConfigError:
        return ConfigError(f"{self.name}, line {line_number}: {message}")


class _SnapshotReader(io.RawIOBase):
    """Has its own offset, so that iterations are independent."""

    def __init__(self, snapshot: Snapshot) -> None:
        self._snapshot, self._offset = snapshot, 0

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Buffer) -> int:
        view = memoryview(buffer)
        block = self._snapshot.read_block(self._offset, len(view))
        view[: len(block)] = block
        self._offset += len(block)
        return len(block)


@contextmanager
def open_snapshot(path: str) -> Iterator[Snapshot]:
    name = "Standard input" if path == STDIN_PATH else path
    with tempfile.TemporaryFile() as copy:
        with ExitStack() as stack:
            try:
                file = (
                    sys.stdin.buffer
                    if path == STDIN_PATH
                    else stack.enter_context(Path(path).open("rb"))
                )
            except OSError as error:
                raise ConfigError(
                    f"Cannot read {name}: {error.strerror}. Check the path."
                ) from None
            signature = file.read(_SIGNATURE_BYTES)
            _check_signature(name, signature)
            copy.write(signature)
            shutil.copyfileobj(file, copy)
        yield Snapshot(name, copy)


def _check_signature(name: str, signature: bytes) -> None:
    for prefix, description in _BINARY_FORMATS.items():
        if signature.startswith(prefix):
            raise ConfigError(f"{name} is {description}")
    if b"\0" in signature:
        raise ConfigError(f"{name} is not UTF-8: it is UTF-16 or binary. {_SAVE_AS_UTF_8}")
