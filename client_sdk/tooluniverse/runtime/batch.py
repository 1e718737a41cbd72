"""Runs a stream of calls with bounded concurrency, and yields each result when its call ends."""

import asyncio
import math
from collections import Counter, deque
from collections.abc import (
    AsyncGenerator,
    Awaitable,
    Callable,
    Collection,
    Coroutine,
    Generator,
    Iterable,
    Mapping,
    Sequence,
)
from concurrent.futures import Future
from queue import SimpleQueue
from typing import Any, NamedTuple, Self

from tooluniverse.runtime import event_loop

DEFAULT_WORKERS = 32
# An invoker queues this many of one caller's batch calls, and rejects the rest as `overloaded`.
_MAX_WORKERS = 16_384
# The number of calls that are read ahead of an iterator while their tools are at their limits.
_MAX_DEFERRED_CALLS = 1024
_MAX_CACHED_LIMITS = 1024

# Returns the concurrency limit of each named tool that has one.
type GetLimits = Callable[[Collection[str]], Coroutine[Any, Any, Mapping[str, int]]]


class _Entry[Item](NamedTuple):
    position: int
    tool: str
    item: Item


class BatchScheduler[Item]:
    """Selects the next call to start, within `max_workers` and each tool's limit."""

    def __init__(
        self, items: Iterable[Item], get_tool_name: Callable[[Item], str], max_workers: int
    ) -> None:
        # May be changed while the batch runs.
        self.max_workers = min(max(1, max_workers), _MAX_WORKERS)
        self._entries = (_Entry(i, get_tool_name(item), item) for i, item in enumerate(items))
        self._max_deferred = math.inf if isinstance(items, Sequence) else _MAX_DEFERRED_CALLS
        self._limits: dict[str, float] = {}
        self._running_counts = Counter[str]()
        # A tool at its limit has its own queue, to avoid head-of-line blocking.
        self._deferred: dict[str, deque[_Entry[Item]]] = {}
        self._running_count = self._deferred_count = 0
        self._input_error: Exception | None = None

    def take_entry(self) -> _Entry[Item] | None:
        """Returns a candidate for `try_start`, or None until a running call ends."""
        if self._running_count >= self.max_workers:
            return None
        for tool, queue in self._deferred.items():
            if self._has_capacity(tool):
                if len(queue) == 1:
                    del self._deferred[tool]
                self._deferred_count -= 1
                return queue.popleft()
        try:
            return next(self._entries, None) if self._deferred_count < self._max_deferred else None
        except Exception as error:  # noqa: BLE001 - raised once the calls already read have ended
            self._input_error = error
            return None

    def needs_limit(self, tool: str) -> bool:
        return tool not in self._limits

    def set_limit(self, tool: str, limits: Mapping[str, int]) -> None:
        if len(self._limits) >= _MAX_CACHED_LIMITS:
            self._limits = {name: self._limits[name] for name in self._running_counts}
        self._limits[tool] = limits.get(tool, math.inf)

    def try_start(self, entry: _Entry[Item]) -> bool:
        """Counts `entry` as running, or defers it and returns False if its tool is at its limit."""
        if not self._has_capacity(entry.tool):
            self._deferred.setdefault(entry.tool, deque()).append(entry)
            self._deferred_count += 1
            return False
        self._running_counts[entry.tool] += 1
        self._running_count += 1
        return True

    def record_end(self, entry: _Entry[Item]) -> None:
        self._running_count -= 1
        self._running_counts[entry.tool] -= 1
        if not self._running_counts[entry.tool]:
            del self._running_counts[entry.tool]

    def raise_input_error(self) -> None:
        if self._input_error:
            raise self._input_error

    def _has_capacity(self, tool: str) -> bool:
        return self._running_counts[tool] < self._limits.get(tool, math.inf)


async def iter_results_async[Item, Result](
    scheduler: BatchScheduler[Item],
    run_call: Callable[[Item], Coroutine[Any, Any, Result]],
    get_limits: GetLimits,
) -> AsyncGenerator[tuple[int, Result]]:
    """Runs the calls on the current event loop. Closing the generator cancels those in flight."""
    running: dict[asyncio.Task[Result], _Entry[Item]] = {}
    completed = asyncio.Queue[asyncio.Task[Result]]()
    try:
        while True:
            while entry := scheduler.take_entry():
                if scheduler.needs_limit(entry.tool):
                    scheduler.set_limit(entry.tool, await get_limits([entry.tool]))
                if scheduler.try_start(entry):
                    running[task := asyncio.create_task(run_call(entry.item))] = entry
                    task.add_done_callback(completed.put_nowait)
            if not running:
                break
            scheduler.record_end(entry := running.pop(task := await completed.get()))
            yield entry.position, task.result()
    finally:
        for task in running:
            task.cancel()
    scheduler.raise_input_error()


def iter_results[Item, Result](
    scheduler: BatchScheduler[Item],
    run_call: Callable[[Item], Coroutine[Any, Any, Result]],
    get_limits: GetLimits,
    queue: SimpleQueue[Any] | None = None,
) -> Generator[tuple[int, Result]]:
    """Like `iter_results_async`, but blocks, and reads the input on the current thread.

    The calls run on the background loop, so they continue while the consumer handles a result. They
    may put callbacks in `queue`, which run on the current thread while it waits.
    """
    running: dict[Future[Result], _Entry[Item]] = {}
    queue = queue or SimpleQueue()
    try:
        while True:
            while entry := scheduler.take_entry():
                if scheduler.needs_limit(entry.tool):
                    limits = event_loop.run_blocking(get_limits([entry.tool]))
                    scheduler.set_limit(entry.tool, limits)
                if scheduler.try_start(entry):
                    running[future := event_loop.submit_coroutine(run_call(entry.item))] = entry
                    future.add_done_callback(queue.put)
            if not running:
                break
            while callable(item := event_loop.dequeue_item(queue)):
                item()
            scheduler.record_end(entry := running.pop(item))
            yield entry.position, item.result()
    finally:
        for future in running:
            future.cancel()
    scheduler.raise_input_error()


class BatchResults:
    """Yields a batch's `(index, result)` pairs, with either `for` or `async for`."""

    def __init__(
        self, results: Generator[tuple[int, Any]], async_results: AsyncGenerator[tuple[int, Any]]
    ) -> None:
        self._results, self._async_results = results, async_results
        self._is_async: bool | None = None

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> tuple[int, Any]:
        self._select_mode(is_async=False)
        return next(self._results)

    def __aiter__(self) -> Self:
        return self

    def __anext__(self) -> Awaitable[tuple[int, Any]]:
        self._select_mode(is_async=True)
        return anext(self._async_results)

    def close(self) -> None:
        """Cancels the calls in flight of a batch that is consumed with `for`."""
        self._select_mode(is_async=False)
        self._results.close()

    async def aclose(self) -> None:
        """Cancels the calls in flight."""
        self._results.close()
        await self._async_results.aclose()

    def _select_mode(self, *, is_async: bool) -> None:
        if self._is_async is (not is_async):
            raise TypeError("Use either `for` and close(), or `async for` and aclose(), not both.")
        self._is_async = is_async
