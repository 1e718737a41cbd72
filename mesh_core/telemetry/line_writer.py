"""Writes lines to a file descriptor on a thread, so that a slow reader never blocks a call."""

import os
import threading
import time

from mesh_core.telemetry.metrics import Counter

MAX_PENDING_BYTES = 8 * 1024 * 1024
_BATCH_INTERVAL_SECONDS = 0.05

_DROPPED_LINES = Counter(
    "log_lines_dropped", "Log and audit lines dropped because stderr was too slow."
)


class LineWriter:
    """Writes batches on a thread. Lines beyond `MAX_PENDING_BYTES` are dropped and counted."""

    def __init__(self, descriptor: int) -> None:
        self._descriptor = descriptor
        # Prometheus detects the first increase only if the counter was exported at zero.
        _DROPPED_LINES.values[()] += 0
        self.restart()

    def restart(self) -> None:
        """Resets the buffer and starts the thread. A forked process inherits only the buffer."""
        self._lock = threading.Lock()
        self._buffer = bytearray()
        self._wakeup = threading.Event()
        self._close_event = threading.Event()
        self._thread = threading.Thread(target=self._run, name="toolmesh-logs", daemon=True)
        self._thread.start()

    def write(self, line: bytes) -> None:
        with self._lock:
            size = len(self._buffer)
            if size + len(line) > MAX_PENDING_BYTES:
                _DROPPED_LINES.add()
                return
            self._buffer += line
        if not size:
            self._wakeup.set()

    def close(self, timeout: float = 5.0) -> None:
        """Flushes the pending lines, waiting at most `timeout` seconds."""
        self._close_event.set()
        self._wakeup.set()
        self._thread.join(timeout)

    def _run(self) -> None:
        while self._buffer or not self._close_event.is_set():
            self._wakeup.wait(_BATCH_INTERVAL_SECONDS if self._close_event.is_set() else None)
            self._wakeup.clear()
            with self._lock:
                batch, self._buffer = self._buffer, bytearray()
            self._write_batch(memoryview(batch))
            self._close_event.wait(_BATCH_INTERVAL_SECONDS)

    def _write_batch(self, batch: memoryview) -> None:
        while batch:
            try:
                batch = batch[os.write(self._descriptor, batch) :]
            except BlockingIOError:
                # Another process that shares the descriptor made it non-blocking.
                time.sleep(_BATCH_INTERVAL_SECONDS)
            except OSError:
                _DROPPED_LINES.values[()] += bytes(batch).count(b"\n")
                return
