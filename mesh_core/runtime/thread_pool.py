"""An unbounded pool of daemon threads for blocking code.

`ThreadPoolExecutor` is unsuitable: it joins its threads at exit, so one hung tool would block the
exit, and its fixed size lets one tool starve the rest. Each tool's `max_concurrency` bounds the
thread count.
"""

import os
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import suppress
from contextvars import copy_context
from functools import partial
from queue import Empty, SimpleQueue
from threading import Thread
from typing import Any

_IDLE_TIMEOUT_SECONDS = 30.0

_WorkQueue = SimpleQueue[tuple[Callable[[], Any], Future[Any]]]
# The work queues of idle threads. Popping a queue from the list reserves its thread.
_idle_queues: list[_WorkQueue] = []
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_idle_queues.clear)


def run_on_thread[T](function: Callable[[], T]) -> Future[T]:
    """Starts `function` immediately on a daemon thread, with this thread's context variables."""
    future: Future[T] = Future()
    try:
        work_queue = _idle_queues.pop()
    except IndexError:
        work_queue = SimpleQueue()
        Thread(target=_run_worker, args=(work_queue,), name="toolmesh-worker", daemon=True).start()
    work_queue.put((partial(copy_context().run, function), future))
    return future


def _run_worker(work_queue: _WorkQueue) -> None:
    while True:
        try:
            _run_work_item(*work_queue.get(timeout=_IDLE_TIMEOUT_SECONDS), work_queue)
        except Empty:
            # A queue that is not in the list is reserved, and is about to receive a work item.
            with suppress(ValueError):
                _idle_queues.remove(work_queue)
                return


def _run_work_item(function: Callable[[], Any], future: Future[Any], queue: _WorkQueue) -> None:
    resolve_future: Callable[[], None] | None = None
    if future.set_running_or_notify_cancel():
        try:
            resolve_future = partial(future.set_result, function())
        except BaseException as error:  # noqa: BLE001 - re-raised by the future
            resolve_future = partial(future.set_exception, error)
    # Mark the thread idle first, so that the caller's next call reuses it.
    _idle_queues.append(queue)
    if resolve_future:
        resolve_future()
