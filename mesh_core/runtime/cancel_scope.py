"""A cancel scope for the call path. It is far cheaper than a task or `asyncio.timeout`."""

import asyncio


class CancelScope:
    """Calling it cancels its `with` block, which then exits without an exception."""

    __slots__ = ("_outer_cancels", "cancel_called", "task")

    def __enter__(self) -> CancelScope:
        self.task = task = asyncio.current_task()
        self._outer_cancels = task.cancelling() if task else 0
        self.cancel_called = False
        return self

    def __call__(self) -> None:
        if self.task and not self.cancel_called:
            self.cancel_called = True
            self.task.cancel()

    def __exit__(self, exc_type: type[BaseException] | None, *_: object) -> bool:
        task, self.task = self.task, None
        if not (task and self.cancel_called):
            return False
        # Any further cancellation belongs to an outer scope, and must propagate.
        return task.uncancel() <= self._outer_cancels and exc_type is asyncio.CancelledError
