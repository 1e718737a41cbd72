"""`Task`: a handle for a call that runs in a mesh, independently of this process."""

import asyncio
import math
import time
from collections.abc import Coroutine
from queue import SimpleQueue
from typing import Any

from mesh_core.errors import MeshError
from mesh_core.interfaces.invoker import Invoker
from mesh_core.model.call import Call
from mesh_core.model.outcome import Failure, NativeResult, Outcome, Reason
from mesh_core.model.principal import LOCAL
from mesh_core.model.task import TaskInfo
from tooluniverse.results import convert_outcome
from tooluniverse.runtime import event_loop
from tooluniverse.runtime.dispatch import StreamCallback, create_listener
from tooluniverse.runtime.input_relay import InputResponder
from tooluniverse.runtime.invoker_runtime import InvokerRuntime
from tooluniverse.runtime.task_polling import TaskPoller


class Task:
    """Returned by `submit` and `get_task`. Its methods raise `NotFoundError` once it expires."""

    def __init__(
        self, info: TaskInfo, runtime: InvokerRuntime, owner: object, is_wrapped: bool = False
    ) -> None:
        self.id, self.tool = info.id, info.tool
        # The `ToolUniverse`, whose finalizer would close `runtime`.
        self._runtime, self._owner = runtime, owner
        # Submitted through `execute_tool`, which always returns a dict.
        self._is_wrapped = is_wrapped

    def __repr__(self) -> str:
        return f"<Task {self.id} of {self.tool}>"

    def result(
        self,
        timeout: float | None = None,
        *,
        stream_callback: StreamCallback | None = None,
        explain: bool = False,
    ) -> Any:
        """Waits for the task to end, and returns what `run_one_function` would.

        After `timeout` seconds it raises `TimeoutError`. Neither that nor Ctrl-C cancels the task.
        """
        callbacks: event_loop.CallbackQueue = SimpleQueue()
        request = self._wait_for_outcome(timeout, stream_callback, callbacks)
        return self._convert_outcome(event_loop.run_blocking(request, callbacks), explain)

    async def result_async(
        self,
        timeout: float | None = None,
        *,
        stream_callback: StreamCallback | None = None,
        explain: bool = False,
    ) -> Any:
        request = self._wait_for_outcome(timeout, stream_callback, asyncio.get_running_loop())
        return self._convert_outcome(await event_loop.run_in_background(request), explain)

    def cancel(self) -> None:
        """Cancels the call upstream. Does nothing if the task has ended."""
        event_loop.run_blocking(self._runtime.get_client().cancel_task(self.id, LOCAL))

    async def cancel_async(self) -> None:
        await event_loop.run_in_background(self._runtime.get_client().cancel_task(self.id, LOCAL))

    def get_info(self) -> TaskInfo:
        """Returns the current `state`, progress `message` and timestamps, without waiting."""
        return event_loop.run_blocking(self._runtime.get_client().get_task(self.id, LOCAL))

    async def get_info_async(self) -> TaskInfo:
        request = self._runtime.get_client().get_task(self.id, LOCAL)
        return await event_loop.run_in_background(request)

    def _wait_for_outcome(
        self, timeout: float | None, stream: StreamCallback | None, caller: event_loop.Caller
    ) -> Coroutine[Any, Any, Outcome]:
        if not (timeout is None or (isinstance(timeout, int | float) and timeout >= 0)):
            raise ValueError(f"timeout must be a number of seconds, not {timeout!r}.")
        deadline = None if timeout is None or timeout == math.inf else time.monotonic() + timeout
        handler = self._runtime.elicitation_handler
        responder = None if handler is None else InputResponder(handler, self.tool, caller)
        listener = create_listener(stream, caller) if stream else None
        client = self._runtime.get_client()

        def get_open_client() -> Invoker:
            if self._runtime.cached_client is not client:
                raise MeshError(f"The ToolUniverse was closed. Task {self.id} was not cancelled.")
            return client

        poller = TaskPoller(get_open_client, self.id, deadline, responder, listener)

        async def wait_for_end() -> Outcome:
            try:
                info = await poller.wait_for_end()
            except TimeoutError:
                message = f"Task {self.id} has no result after {timeout} s. It was not cancelled."
                raise TimeoutError(message) from None
            except asyncio.CancelledError:
                # Closing the client cancels its requests.
                get_open_client()
                raise
            outcome = info.outcome or _build_cancellation_failure(self.id)
            return responder.add_warnings(outcome) if responder else outcome

        return wait_for_end()

    def _convert_outcome(self, outcome: Outcome, explain: bool) -> Any:
        name = "execute_tool" if self._is_wrapped else self.tool
        return convert_outcome(outcome, Call(self.tool, {}, LOCAL), name, explain)


def _build_cancellation_failure(task_id: str) -> Failure:
    """Its error dict has the reason `cancelled`, which no call can have."""
    message = f"Task {task_id} was cancelled."
    next_steps = ("The tool may have run. Check its effect before submitting it again.",)
    error = Failure(Reason.OUTCOME_UNKNOWN, message, next_steps=next_steps).to_dict()
    error["error_details"]["details"] = {"reason": "cancelled"}
    return Failure(Reason.OUTCOME_UNKNOWN, message, result=NativeResult(error))
