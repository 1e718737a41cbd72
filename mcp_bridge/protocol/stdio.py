"""Reserves the process's stdin and stdout for the protocol. It has no slow imports.

Not every platform can poll them or interrupt a read, so daemon threads do the I/O.
"""

import asyncio
import contextlib
import os
import sys
import threading
from collections.abc import AsyncIterator
from functools import cache, partial
from typing import BinaryIO

from mcp_bridge.protocol.jsonrpc import Buffers, iter_chunks, replace_line_breaks
from mesh_core.limits import MAX_MESSAGE_BYTES
from mesh_core.runtime.batch_writer import BatchWriter
from mesh_core.runtime.thread_pool import run_on_thread

_MAX_READ_AHEAD_LINES = 16


@cache
def claim_stdio() -> tuple[BinaryIO, BinaryIO]:
    """Redirects stdout to stderr and stdin to the null device, and returns the original pair.

    It replaces the file descriptors, so it also applies to C code and subprocesses. Call it before
    importing any tool.
    """
    sys.stdout.flush()
    stdin_fd, stdout_fd = os.dup(0), os.dup(1)
    with open(os.devnull, "rb") as devnull:  # noqa: PTH123
        os.dup2(devnull.fileno(), 0)
    os.dup2(2, 1)
    sys.stdout = sys.stderr
    return os.fdopen(stdin_fd, "rb"), os.fdopen(stdout_fd, "wb")


class MessageWriter:
    """Writes each message as one line, in order, while `run` is running."""

    def __init__(self, file: BinaryIO) -> None:
        self._file = file
        self._batch_writer = BatchWriter[list[Buffers]](list)
        self.flush = self._batch_writer.wait_flushed

    def put(self, message: Buffers) -> None:
        self._batch_writer.reserve_frame(sum(map(len, message))).append(message)

    async def send(self, message: bytes) -> None:
        self.put([message])
        await self.flush()

    async def run(self) -> None:
        """Raises `OSError` when the reader closes the pipe."""
        await self._batch_writer.send(self._write_on_thread)

    async def _write_on_thread(self, messages: list[Buffers]) -> None:
        await asyncio.wrap_future(run_on_thread(partial(self._write_messages, messages)))

    def _write_messages(self, messages: list[Buffers]) -> None:
        for message in messages:
            self._file.writelines(replace_line_breaks(chunk) for chunk, _ in iter_chunks(message))
            self._file.write(b"\n")
        self._file.flush()


async def read_lines(file: BinaryIO) -> AsyncIterator[bytes]:
    """Yields lines. An oversized line is truncated to `MAX_MESSAGE_BYTES + 1` bytes."""
    loop = asyncio.get_running_loop()
    queue, capacity = asyncio.Queue[bytes](), threading.Semaphore(_MAX_READ_AHEAD_LINES)

    def enqueue_lines() -> None:
        line: bytes | None = None
        with contextlib.suppress(RuntimeError):  # the event loop is closed
            while line != b"" and capacity.acquire():
                loop.call_soon_threadsafe(queue.put_nowait, line := _read_line(file))

    threading.Thread(target=enqueue_lines, name="stdin", daemon=True).start()
    while line := await queue.get():
        capacity.release()
        yield line


def _read_line(file: BinaryIO) -> bytes:
    try:
        line = remainder = file.readline(MAX_MESSAGE_BYTES + 1)
        while len(line) > MAX_MESSAGE_BYTES and remainder and not remainder.endswith(b"\n"):
            remainder = file.readline(1 << 20)
    except OSError:
        return b""
    return line
