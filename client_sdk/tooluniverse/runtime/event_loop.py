"""The SDK's background event loop, on a daemon thread that starts on first use.

Connections, subprocesses and gRPC channels are bound to the loop that created them. Creating them
all on this loop lets a `ToolUniverse` serve any thread and outlive any `asyncio.run`.
"""

import asyncio
import os
import threading
from collections.abc import Callable, Coroutine
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from functools import partial
from queue import Empty, SimpleQueue
from typing import Any

from mesh_core.runtime.thread_pool import run_on_thread

# Windows delivers Ctrl-C only between blocking waits.
_POLL_INTERVAL_SECONDS = 0.2

# Callbacks for the blocked thread to run. None signals completion.
CallbackQueue = SimpleQueue[Callable[[], None] | None]
# Where a call's callbacks run: the loop of a caller that awaits, or the queue of one that blocks.
type Caller = asyncio.AbstractEventLoop | CallbackQueue

_loop: asyncio.AbstractEventLoop | None = None
_thread: threading.Thread | None = None
_start_lock = threading.Lock()
# Objects inherited through a fork. Garbage-collecting them would close the parent's sockets.
inherited_objects: list[object] = []


class _DaemonExecutor(ThreadPoolExecutor):
    """The standard executor rejects work after the main thread ends, and delays process exit."""

    def submit[T](self, fn: Callable[..., T], /, *args: Any, **kwargs: Any) -> Future[T]:
        return run_on_thread(partial(fn, *args, **kwargs))


def is_started() -> bool:
    return _loop is not None


def is_current() -> bool:
    """Returns whether the caller is running on the background loop."""
    return threading.current_thread() is _thread


def has_running_loop() -> bool:
    """Returns whether the current thread is running any event loop."""
    try:
        asyncio.get_running_loop()
    except RuntimeError:
        return False
    return True


def submit_coroutine[T](coroutine: Coroutine[Any, Any, T]) -> Future[T]:
    return asyncio.run_coroutine_threadsafe(coroutine, _loop or _start_loop())


def run_blocking[T](coroutine: Coroutine[Any, Any, T], callbacks: CallbackQueue | None = None) -> T:
    """Runs `coroutine` and blocks until it completes, running `callbacks`. Ctrl-C cancels it."""
    if is_current():
        coroutine.close()
        raise RuntimeError("An async tool cannot make a blocking call. Use `await tu.run(...)`.")
    queue, loop = callbacks or SimpleQueue(), _loop or _start_loop()
    tasks: list[asyncio.Task[T]] = []

    # Avoids `submit_coroutine`, whose extra future and loop iterations add measurable latency.
    def start_task() -> None:
        tasks.append(task := loop.create_task(coroutine, eager_start=True))
        task.add_done_callback(lambda _: queue.put(None))

    try:
        loop.call_soon_threadsafe(start_task)
        while (callback := dequeue_item(queue)) is not None:
            callback()
    except BaseException:
        loop.call_soon_threadsafe(lambda: [task.cancel() for task in tasks])
        raise
    return tasks[0].result()


def dequeue_item[T](queue: SimpleQueue[T]) -> T:
    """Blocks until `queue` has an item. Ctrl-C interrupts it on every platform."""
    while True:
        with suppress(Empty):
            return queue.get(timeout=_POLL_INTERVAL_SECONDS)


async def run_in_background[T](coroutine: Coroutine[Any, Any, T]) -> T:
    """Runs `coroutine` on the background loop and awaits it. Cancellation propagates to it."""
    return await (coroutine if is_current() else asyncio.wrap_future(submit_coroutine(coroutine)))


def _start_loop() -> asyncio.AbstractEventLoop:
    global _loop, _thread
    with _start_lock:
        if _loop is None:
            # The application's default on Windows may be unable to start subprocesses.
            loop = asyncio.EventLoop()
            loop.set_default_executor(_DaemonExecutor())
            _thread = threading.Thread(target=loop.run_forever, name="tooluniverse", daemon=True)
            _thread.start()
            _loop = loop
        return _loop


def _reset_after_fork() -> None:
    global _loop, _thread, _start_lock
    inherited_objects.append(_loop)
    _loop, _thread, _start_lock = None, None, threading.Lock()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_reset_after_fork)
