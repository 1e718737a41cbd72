"""Waits for a task to end, and answers its input requests."""

import asyncio
import logging
import time
from collections.abc import Callable

from mesh_core.errors import UnavailableError
from mesh_core.interfaces.invoker import Invoker
from mesh_core.model.call import Notice
from mesh_core.model.input_requests import InputResponses
from mesh_core.model.principal import LOCAL
from mesh_core.model.task import TaskInfo, TaskState
from tooluniverse.runtime.input_relay import InputResponder

log = logging.getLogger(__name__)

_LONG_POLL_SECONDS = 20.0
# For the states that have no long poll, and for progress messages, which do not end one.
_POLL_INTERVAL_SECONDS = 0.5
# Lets `timeout=0` return the result of a task that has ended.
_MIN_REQUEST_SECONDS = 1.0


class TaskPoller:
    """Await `wait_for_end` on the background loop."""

    def __init__(
        self,
        get_client: Callable[[], Invoker],
        task_id: str,
        deadline: float | None,
        responder: InputResponder | None,
        listener: Callable[[Notice], None] | None,
    ) -> None:
        self._get_client, self._task_id, self._deadline = get_client, task_id, deadline
        self._responder, self._listener = responder, listener
        # Kept so that a failed update does not ask the user again.
        self._responses: InputResponses = {}
        self._message = ""
        self._last_cause: str | None = None

    async def wait_for_end(self) -> TaskInfo:
        """Raises `TimeoutError` at the deadline, which excludes the time in the handler."""
        while True:
            # A draining invoker ends a long poll at once.
            next_poll_at = time.monotonic() + _POLL_INTERVAL_SECONDS
            try:
                task = await self._poll_task()
                if task.state.is_final:
                    return task
                self._report_progress(task.message)
                if task.state is TaskState.WORKING:
                    self._last_cause = None
                elif await self._answer_requests(task):
                    next_poll_at = 0.0
            except UnavailableError as error:
                self._warn_once("outage", f"Still waiting for task {self._task_id}. {error}")
            if self._deadline is not None and time.monotonic() >= self._deadline:
                raise TimeoutError
            await asyncio.sleep(self._limit_wait(next_poll_at - time.monotonic()))

    async def _poll_task(self) -> TaskInfo:
        wait = self._limit_wait(_POLL_INTERVAL_SECONDS if self._listener else _LONG_POLL_SECONDS)
        async with self._limit_request():
            return await self._get_client().get_task(self._task_id, LOCAL, wait=wait)

    async def _answer_requests(self, task: TaskInfo) -> bool:
        """Returns whether the handler gave a new response."""
        requests = task.input_requests
        responses = {key: value for key, value in self._responses.items() if key in requests}
        new_responses: InputResponses = {}
        if self._responder:
            started_at = time.monotonic()
            new_requests = {key: value for key, value in requests.items() if key not in responses}
            new_responses = await self._responder.collect_responses(new_requests)
            if self._deadline is not None:
                self._deadline += time.monotonic() - started_at
        self._responses = responses | new_responses
        if self._responses:
            async with self._limit_request():
                await self._get_client().update_task(task.id, self._responses, LOCAL)
        else:
            self._warn_once(
                "input",
                f"Task {task.id} is waiting for input that this client cannot give. Answer it with"
                f" `tu task wait {task.id}` on a terminal, or in the client that submitted it.",
            )
        return bool(new_responses)

    def _limit_wait(self, seconds: float) -> float:
        if self._deadline is None:
            return seconds
        return max(0.0, min(seconds, self._deadline - time.monotonic()))

    def _limit_request(self) -> asyncio.Timeout:
        if self._deadline is None:
            return asyncio.timeout(None)
        return asyncio.timeout(max(self._deadline - time.monotonic(), _MIN_REQUEST_SECONDS))

    def _report_progress(self, message: str) -> None:
        if self._listener and message and message != self._message:
            self._message = message
            self._listener(Notice("progress", {"message": message}))

    def _warn_once(self, cause: str, warning: str) -> None:
        if cause != self._last_cause:
            log.warning("%s", warning)
        self._last_cause = cause
