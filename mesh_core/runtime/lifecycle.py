"""Starts a process's components in order, and on a signal drains and stops them in reverse."""

import asyncio
import sys
from collections.abc import Awaitable, Callable, Coroutine
from contextlib import AsyncExitStack
from typing import Any, Protocol

from mesh_core.runtime.asyncio_tasks import cancel_tasks
from mesh_core.runtime.file_descriptors import raise_descriptor_limit, watch_descriptor_usage
from mesh_core.runtime.shutdown import Drainable, GracefulShutdown

if sys.platform == "win32":
    from asyncio import run as run_loop
else:
    from uvloop import run as run_loop


class Server(Drainable, Protocol):
    async def start(self) -> None: ...

    async def stop(self) -> None: ...


class ServiceRunner:
    def __init__(self, shutdown_delay: float = 0.0, drain_timeout: float | None = None) -> None:
        self.exit_stack = AsyncExitStack()
        self.ready = False
        # Called whenever `ready` changes.
        self.readiness_listeners: list[Callable[[bool], None]] = []
        # Drained concurrently, before any component stops.
        self.servers: list[Drainable] = []
        self._shutdown = GracefulShutdown(shutdown_delay, drain_timeout)
        self.delay_conditions = self._shutdown.delay_conditions
        self._stop_event = asyncio.Event()
        self._startup_task: asyncio.Task[None] | None = None
        self._failure: BaseException | None = None

    def run(self, start_components: Callable[[], Awaitable[None]]) -> None:
        """Sets `ready` after `start_components` returns. Returns when all components stop."""
        raise_descriptor_limit()
        run_loop(self._run_until_stopped(start_components))

    async def start_server(self, server: Server) -> None:
        await server.start()
        self.servers.append(server)
        self.exit_stack.push_async_callback(server.stop)

    def spawn_task(self, coroutine: Coroutine[Any, Any, None]) -> asyncio.Task[None]:
        """Runs `coroutine` as a background task. The runner stops when the task ends."""
        task = asyncio.create_task(coroutine)
        task.add_done_callback(self._on_task_done)
        self.exit_stack.push_async_callback(cancel_tasks, [task])
        return task

    async def _run_until_stopped(self, start_components: Callable[[], Awaitable[None]]) -> None:
        self._shutdown.install_handlers(self._stop)
        async with self.exit_stack:
            self.spawn_task(watch_descriptor_usage())
            if await self._start(start_components):
                self._set_ready(True)
                await self._stop_event.wait()
                await self._shutdown.wait_for_duplicates()
                self._set_ready(False)
                await self._shutdown.drain(self.servers)
        if self._failure:
            raise self._failure

    async def _start(self, start_components: Callable[[], Awaitable[None]]) -> bool:
        """Returns False if stopped during startup, which may wait indefinitely for the registry."""
        self._startup_task = task = asyncio.current_task()
        try:
            await start_components()
        except asyncio.CancelledError:
            if task is None or task.uncancel() or not self._stop_event.is_set():
                raise
        finally:
            self._startup_task = None
        return not self._stop_event.is_set()

    def _stop(self) -> None:
        if self._startup_task and not self._stop_event.is_set():
            self._startup_task.cancel()
        self._stop_event.set()

    def _set_ready(self, ready: bool) -> None:
        self.ready = ready
        for listener in self.readiness_listeners:
            listener(ready)

    def _on_task_done(self, task: asyncio.Task[None]) -> None:
        if not task.cancelled():
            self._failure = self._failure or task.exception()
            self._stop()
