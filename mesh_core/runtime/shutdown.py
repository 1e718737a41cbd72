"""Graceful shutdown: the first signal drains, the second aborts calls, and the third kills."""

import asyncio
import logging
import math
import signal
import sys
import threading
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Protocol

from mesh_core.runtime.asyncio_tasks import run_until_first_completes

log = logging.getLogger(__name__)

_STOP_SIGNALS = [signal.SIGINT, signal.SIGTERM]
# Closing the terminal must also release the process's leases. `nohup` ignores this signal.
if sys.platform != "win32" and signal.getsignal(signal.SIGHUP) is signal.SIG_DFL:
    _STOP_SIGNALS.append(signal.SIGHUP)
# Ctrl-C is interactive, so only calls that are nearly complete are allowed to finish.
INTERRUPT_DRAIN_TIMEOUT = 1.0
# The time allowed for the errors of aborted calls to reach their callers.
_ABORT_TIMEOUT_SECONDS = 2.0
# The longest time for which `delay_conditions` postpone the drain.
MAX_CONDITIONAL_DELAY_SECONDS = 15.0
_POLL_INTERVAL_SECONDS = 0.05
# A signal to a process group arrives twice if a parent, such as `uv run`, also forwards it.
_DUPLICATE_WINDOW_SECONDS = 0.05


class Drainable(Protocol):
    async def drain(self) -> None:
        """Stops accepting, and returns once every accepted request has its response."""

    def abort(self) -> None:
        """Ends the running calls with an error, which lets `drain` return."""


class GracefulShutdown:
    """`delay` precedes the drain. With no `drain_timeout`, only a second signal aborts calls."""

    def __init__(self, delay: float = 0.0, drain_timeout: float | None = None) -> None:
        self.signals: list[signal.Signals] = []
        # Each returns True while a call needs another request to complete.
        self.delay_conditions: list[Callable[[], bool]] = []
        self._duplicates_end_at = -math.inf
        self._delay = delay
        self._drain_timeout = math.inf if drain_timeout is None else drain_timeout

    def record_signal(self, number: int, _frame: object = None) -> None:
        """A signal handler. It needs no event loop, so the third signal kills a blocked one too."""
        if not self.signals:
            self._duplicates_end_at = time.monotonic() + _DUPLICATE_WINDOW_SECONDS
        elif self.signals == [number] and time.monotonic() < self._duplicates_end_at:
            return
        self.signals.append(signal.Signals(number))
        if self.signals[0] is signal.SIGINT:
            self._delay = 0.0
            self._drain_timeout = min(self._drain_timeout, INTERRUPT_DRAIN_TIMEOUT)
        if len(self.signals) > 1:
            self._delay = self._drain_timeout = 0.0
            for stop_signal in _STOP_SIGNALS:
                signal.signal(stop_signal, signal.SIG_DFL)

    async def wait_for_duplicates(self) -> None:
        """Call before any visible effect, so that a signal sent in response is not deduplicated."""
        await asyncio.sleep(max(0.0, self._duplicates_end_at - time.monotonic()))

    def install_handlers(self, on_signal: Callable[[], None]) -> None:
        """Handles every stop signal until the process exits. `on_signal` runs on this loop."""
        loop = asyncio.get_running_loop()

        def handle_signal(number: int, _frame: object) -> None:
            self.record_signal(number)
            if not loop.is_closed():
                loop.call_soon_threadsafe(on_signal)

        for number in _STOP_SIGNALS:
            # Unlike `loop.add_signal_handler`, this also works on Windows.
            signal.signal(number, handle_signal)

    @contextmanager
    def install_missing_handlers(self) -> Iterator[None]:
        """Handles the stop signals for which the embedding program has no handler of its own."""
        if threading.current_thread() is not threading.main_thread():
            yield
            return
        previous_handlers = {number: signal.getsignal(number) for number in _STOP_SIGNALS}
        for number, handler in previous_handlers.items():
            if handler in (signal.SIG_DFL, signal.default_int_handler):
                signal.signal(number, self.record_signal)
        try:
            yield
        finally:
            for number, handler in previous_handlers.items():
                if handler is not None:
                    signal.signal(number, handler)

    async def drain(self, servers: Sequence[Drainable]) -> None:
        """Drains `servers` together, so that none accepts new calls while another drains."""
        if self.signals:
            await self.wait_for_duplicates()
            log.info("Stopping on %s. A second signal aborts running calls.", self.signals[0].name)
        clock = asyncio.get_running_loop().time
        start_time = clock()
        # Load balancers keep sending calls until they detect the failed readiness probe.
        while clock() - start_time < self._delay:
            await asyncio.sleep(_POLL_INTERVAL_SECONDS)
        if self._should_delay_drain(clock() - start_time):
            log.info("Waiting for the responses to input requests.")
        while self._should_delay_drain(clock() - start_time):
            await asyncio.sleep(_POLL_INTERVAL_SECONDS)
        await run_until_first_completes(_drain_servers(servers), self._abort_on_timeout(servers))

    def _should_delay_drain(self, elapsed_seconds: float) -> bool:
        if len(self.signals) != 1 or self.signals[0] is signal.SIGINT:
            return False
        has_time = elapsed_seconds < min(MAX_CONDITIONAL_DELAY_SECONDS, self._drain_timeout)
        return has_time and any(condition() for condition in self.delay_conditions)

    async def _abort_on_timeout(self, servers: Iterable[Drainable]) -> None:
        clock = asyncio.get_running_loop().time
        start_time = clock()
        while clock() - start_time < self._drain_timeout:
            await asyncio.sleep(_POLL_INTERVAL_SECONDS)
        log.info("Aborting any call that is still running.")
        for server in servers:
            server.abort()
        await asyncio.sleep(_ABORT_TIMEOUT_SECONDS)


async def _drain_servers(servers: Iterable[Drainable]) -> None:
    await asyncio.gather(*(server.drain() for server in servers))
