"""Batches pending messages into frames.

A write to gRPC or stdout has a high fixed cost, and only one can be in progress. Messages queued
during a write join the next frame: a single call is not delayed, and many share one write.
"""

import asyncio
from collections import deque
from collections.abc import Awaitable, Callable

# A larger entry is sent in its own frame.
FRAME_BYTES = 256 * 1024
# The overhead of an entry, in addition to its JSON.
_ENTRY_OVERHEAD_BYTES = 64
_MAX_FRAMES = 64


class BatchWriter[Frame]:
    def __init__(self, frame_factory: Callable[[], Frame]) -> None:
        self._frame_factory = frame_factory
        self._frames: deque[Frame] = deque()
        self._free_bytes = 0
        self._has_frames = asyncio.Event()
        self._frame_written = asyncio.Event()
        self._created_count = 0
        self._written_count = 0

    @property
    def is_full(self) -> bool:
        """Whether more than `_MAX_FRAMES` frames are queued, because the peer reads slowly."""
        return len(self._frames) > _MAX_FRAMES

    def reserve_frame(self, size: int = 0) -> Frame:
        """Returns a frame with capacity for `size` bytes. Add them before the next `await`."""
        if not self._frames or size > self._free_bytes:
            self._frames.append(self._frame_factory())
            self._free_bytes = FRAME_BYTES
            self._created_count += 1
            self._has_frames.set()
        self._free_bytes -= size + _ENTRY_OVERHEAD_BYTES
        return self._frames[-1]

    async def wait_flushed(self) -> None:
        """Waits until all currently queued frames have been written."""
        count = self._created_count
        while self._written_count < count:
            self._frame_written.clear()
            await self._frame_written.wait()

    async def send(self, write: Callable[[Frame], Awaitable[None]]) -> None:
        """Writes frames until cancelled, or until `write` fails."""
        while True:
            await self._has_frames.wait()
            while self._frames:
                await write(self._frames.popleft())
                self._written_count += 1
                self._frame_written.set()
            self._has_frames.clear()
