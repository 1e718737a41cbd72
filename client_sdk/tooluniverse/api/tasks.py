"""Methods that submit and look up tasks."""

import asyncio
from contextlib import suppress
from functools import partial

from mesh_core.errors import ConfigError, NotFoundError, UnauthenticatedError
from mesh_core.interfaces.invoker import Invoker
from mesh_core.model.call import Call
from mesh_core.model.outcome import Failure, Outcome
from mesh_core.model.principal import LOCAL
from mesh_core.model.task import TaskCreated, TaskInfo
from mesh_core.runtime.thread_pool import run_on_thread
from tooluniverse.api.calls import CallingMethods, FunctionCall
from tooluniverse.results import convert_outcome
from tooluniverse.runtime import event_loop
lazy from tooluniverse.exceptions import SubmissionError
lazy from tooluniverse.task import Task


class TaskMethods(CallingMethods):
    def submit(
        self,
        call: FunctionCall,
        *,
        use_cache: bool = False,
        validate: bool = True,
        idempotency_key: str = "",
        timeout: float | None = None,
    ) -> Task:
        """Starts `call` as a task in the mesh, and returns once the mesh has stored it.

        `timeout` bounds the task itself, and has no default. Raises `SubmissionError`.
        """
        self._get_task_client()
        request = self._build_call(call, use_cache, validate, idempotency_key, timeout, True)
        outcome = request if isinstance(request, Failure) else self._dispatcher.submit_call(request)
        name = call.get("name")
        if isinstance(outcome, TaskCreated) and isinstance(request, Call):
            return Task(outcome.task, self._runtime, self, is_wrapped=request.tool != name)
        result = convert_outcome(outcome, request, name, False)
        raise SubmissionError(_describe_rejection(outcome), result)

    async def submit_async(
        self,
        call: FunctionCall,
        *,
        use_cache: bool = False,
        validate: bool = True,
        idempotency_key: str = "",
        timeout: float | None = None,
    ) -> Task:
        # On a thread, since it may have to load tools.
        submit = partial(
            self.submit,
            call,
            use_cache=use_cache,
            validate=validate,
            idempotency_key=idempotency_key,
            timeout=timeout,
        )
        return await asyncio.wrap_future(run_on_thread(submit))

    def get_task(self, task_id: str) -> Task:
        """Raises `NotFoundError` for an unknown, expired or other caller's task."""
        if not isinstance(task_id, str):
            raise TypeError(f"task_id must be a string, not {type(task_id).__name__}.")
        task_id = task_id.strip()
        try:
            info = event_loop.run_blocking(self._get_task_client().get_task(task_id, LOCAL))
        except NotFoundError:
            if runtime := self._runtime.find_admin_runtime():
                with suppress(UnauthenticatedError):
                    info = event_loop.run_blocking(runtime.get_client().get_task(task_id, LOCAL))
                    return Task(info, runtime, self)
            raise
        return Task(info, self._runtime, self)

    async def get_task_async(self, task_id: str) -> Task:
        return await asyncio.wrap_future(run_on_thread(partial(self.get_task, task_id)))

    def list_tasks(self) -> list[TaskInfo]:
        """Returns this caller's tasks, newest first."""
        tasks = list(event_loop.run_blocking(self._get_task_client().list_tasks(LOCAL)))
        if runtime := self._runtime.find_admin_runtime():
            with suppress(UnauthenticatedError):
                tasks += event_loop.run_blocking(runtime.get_client().list_tasks(LOCAL))
        return sorted(tasks, key=lambda task: task.created_at, reverse=True)

    async def list_tasks_async(self) -> list[TaskInfo]:
        return await asyncio.wrap_future(run_on_thread(self.list_tasks))

    def _get_task_client(self) -> Invoker:
        if not self._runtime.mesh_address:
            raise ConfigError(
                "Tasks run in a mesh, so that they outlive this process. Start one with `tu up`, "
                'and pass its gRPC address: ToolUniverse(mesh="127.0.0.1:50051").'
            )
        return self._runtime.get_client()


def _describe_rejection(outcome: Outcome) -> str:
    if isinstance(outcome, Failure):
        return outcome.text
    return "The mesh ran the call directly, because it does not support tasks. Upgrade the mesh."
