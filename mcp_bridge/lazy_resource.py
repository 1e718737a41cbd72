"""An async context manager that is entered on first use, and stays open in a dedicated task."""

import asyncio
import contextvars
from collections.abc import Callable
from contextlib import AbstractAsyncContextManager
from typing import Any


class LazyResource[T]:
    """Stays open until `close` is called or its event loop stops, and can then be reopened.

    It outlives any request, and a mounted app receives no lifespan events. Also, fastmcp's lifespan
    would wrap the exceptions of the task that entered it in exception groups.
    """

    def __init__(self, context_factory: Callable[[], AbstractAsyncContextManager[T]]) -> None:
        self._context_factory = context_factory
        self._task: asyncio.Task[None] | None = None

    async def get(self) -> T:
        if self._task is None or self._task.done():
            self._value: asyncio.Future[T] = asyncio.get_running_loop().create_future()
            self._task = asyncio.create_task(self._run_context(), context=contextvars.Context())
        if not self._value.done():
            task = self._task
            futures: list[asyncio.Future[Any]] = [task, self._value]
            await asyncio.wait(futures, return_when=asyncio.FIRST_COMPLETED)
            if task.done():
                task.result()
        return self._value.result()

    async def close(self) -> None:
        """Does nothing if the context was entered on another event loop."""
        if self._task and self._task.get_loop() is asyncio.get_running_loop():
            self._task.cancel()
            await asyncio.wait([self._task])

    async def _run_context(self) -> None:
        async with self._context_factory() as value:
            self._value.set_result(value)
            await asyncio.Future()
