"""Relays input requests from the background loop to a handler on the caller's thread or loop."""

import asyncio
import inspect
import logging
import time
from collections.abc import Awaitable, Callable
from concurrent.futures import Future
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Any

from mesh_core.encoding.jsonio import JsonObject
from mesh_core.errors import MeshError, NotFoundError
from mesh_core.model.call import Call
from mesh_core.model.input_requests import (
    ELICITATION_METHOD,
    CallerInput,
    InputRequests,
    InputRequired,
    InputResponses,
)
from mesh_core.model.outcome import Failure, Fault, Outcome, Reason, Report, add_warning
from mesh_core.model.principal import Principal
from mesh_core.runtime.asyncio_tasks import cancel_tasks
from mesh_core.runtime.thread_pool import run_on_thread
from tooluniverse.elicitation import (
    ELICITATION_INPUT,
    ElicitationHandler,
    ElicitationRequest,
    build_response,
    parse_request,
)
from tooluniverse.runtime import event_loop

log = logging.getLogger(__name__)

# Time after a deadline to wait for the invoker's own failure, which has timing details.
_DEADLINE_GRACE_SECONDS = 0.1

type _AnswerInput = Callable[[str, InputResponses, Principal], Awaitable[None]]


class InputResponder:
    """Runs the handler for one call or task. Await its methods on the background loop."""

    def __init__(self, handler: ElicitationHandler, tool: str, caller: event_loop.Caller) -> None:
        self._handler, self._tool, self._caller = handler, tool, caller
        self._warnings: list[str] = []

    async def collect_responses(self, requests: InputRequests) -> InputResponses:
        """Answers the elicitation requests among `requests`, one at a time."""
        return {
            key: await self._get_response(parse_request(self._tool, request.get("params")))
            for key, request in requests.items()
            if request.get("method") == ELICITATION_METHOD
        }

    def add_warnings(self, outcome: Outcome) -> Outcome:
        """Reports the handler's exceptions with `outcome`."""
        for warning in self._warnings:
            outcome = add_warning(outcome, warning)
        return outcome

    async def _get_response(self, request: ElicitationRequest) -> JsonObject:
        if self._caller is asyncio.get_running_loop():
            # The caller is an async tool on the background loop, which a handler must not block.
            future = run_on_thread(partial(self._run_blocking, request))
        elif isinstance(self._caller, asyncio.AbstractEventLoop):
            future = asyncio.run_coroutine_threadsafe(self._run_async(request), self._caller)
        else:
            self._caller.put(partial(self._resolve_future, future := Future(), request))
        try:
            return await asyncio.wrap_future(future)
        except KeyboardInterrupt, SystemExit:
            # Either one would stop the background loop.
            raise asyncio.CancelledError from None

    def _resolve_future(self, future: Future[JsonObject], request: ElicitationRequest) -> None:
        if future.set_running_or_notify_cancel():
            future.set_result(self._run_blocking(request))

    def _run_blocking(self, request: ElicitationRequest) -> JsonObject:
        try:
            value = self._handler(request)
            return build_response(request, _wait(value) if inspect.isawaitable(value) else value)
        except Exception as error:  # noqa: BLE001 - the boundary around the user's handler
            return self._report_exception(error)

    async def _run_async(self, request: ElicitationRequest) -> JsonObject:
        try:
            value = self._handler(request)
            return build_response(request, await value if inspect.isawaitable(value) else value)
        except Exception as error:  # noqa: BLE001 - the boundary around the user's handler
            return self._report_exception(error)

    def _report_exception(self, error: Exception) -> JsonObject:
        message = f"elicitation_handler failed, so the input request of {self._tool} was cancelled."
        log.error("%s", message, exc_info=error)
        self._warnings.append(f"{message} {type(error).__name__}: {error}")
        return {"action": "cancel"}


def _wait(awaitable: Awaitable[Any]) -> Any:
    """Runs an async handler for a blocking call."""

    async def await_value() -> Any:
        return await awaitable

    run = partial(asyncio.run, await_value(), loop_factory=asyncio.new_event_loop)
    # The blocking call has stopped this thread's own loop, if it has one.
    return run_on_thread(run).result() if event_loop.has_running_loop() else run()


async def invoke_with_input(
    invoke: Callable[[Call], Awaitable[Outcome]],
    answer_input: _AnswerInput,
    call: Call,
    responder: InputResponder,
) -> Outcome:
    """Runs `call` to its end, and answers its input requests with `answer_input`."""
    call.input = ELICITATION_INPUT
    outcome = await invoke(call)
    while isinstance(outcome, InputRequired):
        # This request stays open while the handler runs, so that cancelling it, or this process's
        # exit, cancels the call. The invoker still has the call's deadline, and has paused it.
        caller_input = CallerInput(ELICITATION_INPUT.capabilities, outcome.state)
        continuation = asyncio.ensure_future(
            invoke(replace(call, deadline=None, input=caller_input))
        )
        answer = asyncio.create_task(_answer_round(answer_input, call, outcome, responder))
        tasks = [continuation, answer]
        try:
            await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
            outcome = (continuation if continuation.done() else answer).result()
        finally:
            await cancel_tasks(tasks)
    return responder.add_warnings(outcome)


async def _answer_round(
    answer_input: _AnswerInput, call: Call, input_required: InputRequired, responder: InputResponder
) -> Failure:
    """Sends the responses. Returns only if they are lost or `call.deadline`, extended, expires."""
    started_at = time.monotonic()
    try:
        responses = await responder.collect_responses(input_required.requests)
    finally:
        if call.deadline is not None:
            call.deadline += time.monotonic() - started_at
    timeout = call.deadline and call.deadline - time.monotonic() + _DEADLINE_GRACE_SECONDS
    try:
        async with asyncio.timeout(timeout):
            # If the call has ended, its continuation returns the outcome.
            with suppress(NotFoundError):
                await answer_input(input_required.state, responses, call.principal)
            return await asyncio.Future[Failure]()
    except TimeoutError:
        reason, message = Reason.DEADLINE_EXCEEDED, "did not end by its deadline."
    except MeshError as error:
        reason, message = Reason.OUTCOME_UNKNOWN, f"may not have received its input. {error}"
    next_steps = ("The tool ran at least up to its input request. Check its effect.",)
    message = f"The call to {call.tool!r} {message}"
    return Failure(reason, message, Fault.ENDPOINT_FAILED, next_steps, report=Report(1))
