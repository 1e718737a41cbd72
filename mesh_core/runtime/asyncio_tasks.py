"""Helpers that start and cancel asyncio tasks, for cases where `TaskGroup` is unsuitable."""

import asyncio
from collections.abc import Callable, Coroutine, Iterable
from contextlib import suppress
from typing import Any

type TaskBody = Coroutine[Any, Any, None]
_CHECK_INTERVAL_SECONDS = 0.25


def spawn_task(coroutine: TaskBody, tasks: set[asyncio.Task[None]]) -> asyncio.Task[None]:
    """Starts a task and keeps it in `tasks` until done: the loop has only a weak reference."""
    task = asyncio.create_task(coroutine)
    tasks.add(task)
    task.add_done_callback(tasks.discard)
    return task


async def cancel_tasks(tasks: Iterable[asyncio.Task[Any]]) -> None:
    """Cancels `tasks` and waits for them to finish, ignoring their exceptions."""
    tasks = list(tasks)
    for task in tasks:
        task.cancel()
    await asyncio.gather(*tasks, return_exceptions=True)


async def run_until_first_completes(*coroutines: TaskBody) -> None:
    """Waits for the first coroutine, then cancels the rest. Raises its exception unwrapped."""
    tasks = [asyncio.create_task(coroutine) for coroutine in coroutines]
    try:
        done, _ = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
        next(task for task in tasks if task in done).result()
    finally:
        await cancel_tasks(tasks)


async def wait_for_event(event: asyncio.Event, timeout: float | None) -> None:
    """Returns once `event` is set, or after `timeout` seconds."""
    with suppress(TimeoutError):
        async with asyncio.timeout(timeout):
            await event.wait()


async def poll_checks(*checks: Callable[[], object]) -> None:
    """Calls `checks` periodically until one raises, as when a stream's API key is revoked."""
    while True:
        await asyncio.sleep(_CHECK_INTERVAL_SECONDS)
        for check in checks:
            check()
