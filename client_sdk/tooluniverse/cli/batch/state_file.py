"""The state file beside a batch's output: the batch's identity, and which rows may have run.

The format is one line of JSON, followed by one byte per row that is overwritten in place.
"""

import asyncio
import os
import threading
from enum import IntEnum
from pathlib import Path

import msgspec
from filelock import lock_descriptor

from mesh_core.errors import ConfigError
from mesh_core.runtime.thread_pool import run_on_thread

STATE_SUFFIX = ".tu-state"
_MAX_HEADER_BYTES = 64 * 1024


class RowState(IntEnum):
    NOT_RUN = ord(".")
    MAY_HAVE_RUN = ord("x")
    # As `MAY_HAVE_RUN`, but the row's output line describes another attempt, which did not run.
    OUTDATED_LINE = ord("?")


class BatchIdentity(msgspec.Struct, frozen=True, tag="tu-batch-1", tag_field="format"):
    tool: str
    input_digest: str
    row_count: int


class StateFile:
    """Holds an exclusive lock until `close`, so that one process at a time runs the batch."""

    def __init__(self, path: Path) -> None:
        self.path = path
        path.touch()
        self._file = path.open("r+b", buffering=0)
        if not lock_descriptor(self._file.fileno(), blocking=False):
            self._file.close()
            output_name = path.name.removesuffix(STATE_SUFFIX)
            raise ConfigError(f"Another `tu batch` is writing {output_name}. Wait until it ends.")
        self._header_size = 0
        self._states = bytearray()
        self._next_sync: asyncio.Task[None] | None = None
        self._sync_lock = asyncio.Lock()
        # An in-process invoker sets states from its own thread.
        self._write_lock = threading.Lock()

    def load(self) -> BatchIdentity | None:
        """Returns the stored identity, or None if the file is empty or corrupt."""
        header = self._file.readline(_MAX_HEADER_BYTES)
        try:
            identity = msgspec.json.decode(header, type=BatchIdentity)
        except ValueError:
            return None
        states = bytearray(self._file.read())
        if len(states) != identity.row_count or states.translate(None, bytes(RowState)):
            return None
        self._header_size, self._states = len(header), states
        return identity

    def reset(self, identity: BatchIdentity) -> None:
        """Allocates every row's byte, so that later writes need no disk space."""
        header = msgspec.json.encode(identity) + b"\n"
        self._header_size = len(header)
        self._states = bytearray([RowState.NOT_RUN]) * identity.row_count
        self._file.seek(0)
        self._file.truncate()
        data = header + self._states
        while data:
            data = data[self._file.write(data) :]
        os.fsync(self._file.fileno())

    def count_started_rows(self) -> int:
        return len(self._states) - self._states.count(RowState.NOT_RUN)

    def get_state(self, index: int) -> RowState:
        return RowState(self._states[index])

    def set_state(self, index: int, state: RowState) -> None:
        """The write survives the death of this process, and after `sync` a power failure too."""
        if self._states[index] != state:
            with self._write_lock:
                self._file.seek(self._header_size + index)
                self._file.write(bytes([state]))
                self._states[index] = state

    async def sync(self) -> None:
        """Returns when the earlier writes are on disk. Callers on one loop share an fsync."""
        self._next_sync = self._next_sync or asyncio.create_task(self._run_sync())
        await asyncio.shield(self._next_sync)

    def close(self) -> None:
        self._file.close()

    async def _run_sync(self) -> None:
        async with self._sync_lock:
            self._next_sync = None
            descriptor = self._file.fileno()
            await asyncio.wrap_future(run_on_thread(lambda: os.fsync(descriptor)))
