"""The directory that stores local state."""

import os
import tempfile
from contextlib import suppress
from pathlib import Path

from mesh_core.settings import Setting


def get_data_directory() -> Path:
    """Returns `$TOOLUNIVERSE_HOME` or its default. The directory may not exist yet."""
    return Path(Setting.HOME.read() or "~/.tooluniverse").expanduser()


def create_private_file(path: Path) -> None:
    """Creates an empty file that only its owner can read, unless `path` exists."""
    path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
    # Never open an existing file: closing it would release this process's POSIX locks on it.
    with suppress(FileExistsError):
        path.touch(mode=0o600, exist_ok=False)


def write_private_file(path: Path, text: str) -> None:
    """Atomically replaces `path` with a file that only its owner can read."""
    path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
    descriptor, temp_path = tempfile.mkstemp(dir=path.parent)
    try:
        with os.fdopen(descriptor, "w", encoding="utf-8", newline="") as file:
            file.write(text)
            file.flush()
            os.fsync(descriptor)
        Path(temp_path).replace(path)
    finally:
        Path(temp_path).unlink(missing_ok=True)
