"""Runs Python tools in this process, isolating each tool's failures from the others."""

import asyncio
import itertools
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection
from concurrent.futures import Future
from contextvars import ContextVar
from dataclasses import dataclass
from functools import partial
from types import CoroutineType
from typing import Any

from msgspec.structs import replace

from invoker_service.backends.base import Backend
from invoker_service.backends.python.failures import build_encoding_failure, classify_error
from invoker_service.context import CallContext, Handler
from invoker_service.stage import Stage
from mesh_core.encoding import jsonio
from mesh_core.encoding.jsonio import JsonObject
from mesh_core.limits import check_size
from mesh_core.model.call import Call, Notice
from mesh_core.model.outcome import Failure, JsonResult, NativeResult, Outcome, Reason, Success
from mesh_core.model.result_values import build_tool_failure, is_error_value
from mesh_core.model.tool import ToolSpec
from mesh_core.runtime.thread_pool import run_on_thread
from mesh_core.secrets.redaction import redact_failure, redact_secrets

# A thread cannot be killed, so a tool that hangs would otherwise leak one on every timeout.
MAX_ABANDONED_THREADS = 64

_Loop = asyncio.AbstractEventLoop

# The event loop of an in-process caller that awaits the call. An async tool runs on it, since the
# tool may share that caller's sessions and queues.
caller_loop: ContextVar[_Loop | None] = ContextVar("caller_loop", default=None)

StreamCallback = Callable[[Any], None]


class NotRunError(Exception):
    """Raised from an error that occurred before the tool's own code started."""


class ToolImplementation(ABC):
    """The interface through which `PythonBackend` runs a user's tool."""

    # `run` returns a coroutine.
    is_async: bool
    # `run` reports partial results.
    streams = False
    # False until `prepare` has succeeded.
    is_prepared = True

    def prepare(self) -> None:  # noqa: B027
        """Initializes what `run` needs, which may be slow. Raises `NotRunError`."""

    @abstractmethod
    def run(self, arguments: JsonObject, call: Call, stream: StreamCallback | None) -> Any: ...

    def translate_error(self, error: BaseException) -> BaseException:
        """Maps an `error` that the tool raised to the exception to report."""
        return error

    def get_secrets(self) -> Collection[str]:
        """Returns the values to redact from errors."""
        return ()


class PythonBackend(Backend):
    def __init__(self, implementation: ToolImplementation) -> None:
        self.implementation = implementation
        self._abandoned_calls: set[Future[Outcome]] = set()

    def bind(self, tool: ToolSpec) -> Handler:
        stage_type = _AsyncTool if self.implementation.is_async else _BlockingTool
        return stage_type(tool.name, self.implementation, self._abandoned_calls)


@dataclass(slots=True)
class _PythonTool(Stage):
    """The boundary around a user's tool: its result or exception becomes an `Outcome`."""

    name: str
    tool: ToolImplementation
    abandoned_calls: set[Future[Outcome]]

    def _create_stream(self, context: CallContext, loop: _Loop | None) -> _ProgressStream | None:
        is_streamed = self.tool.streams and context.call.listener
        return _ProgressStream(context, loop) if is_streamed else None

    def _call_tool(self, context: CallContext, stream: _ProgressStream | None) -> Any:
        # Tools often pop keys, which must affect neither the caller nor a retry.
        return self.tool.run(dict(context.arguments), context.call, stream)

    def _build_failure(self, error: BaseException) -> Failure:
        has_run = not isinstance(error, NotRunError)
        error = self.tool.translate_error(error) if has_run else error.__cause__ or error
        return classify_error(self.name, error, self.tool.get_secrets(), ran=has_run)

    def _build_outcome(self, call: Call, value: Any, stream: _ProgressStream | None) -> Outcome:
        name = self.name
        if is_error := is_error_value(value):
            value = redact_secrets(value, self.tool.get_secrets())
        outcome = Success(NativeResult(value)) if call.native else _encode_result(name, value)
        warnings = outcome.warnings
        if stream:
            warnings += tuple(f"In a partial result of {name}, {loss}." for loss in stream.changes)
        if is_error and isinstance(outcome, Success):
            # Encoding can expose a secret that was inside an object.
            failure = build_tool_failure(name, value, outcome.result)
            outcome = redact_failure(failure, self.tool.get_secrets())
        return replace(outcome, warnings=warnings) if warnings else outcome


class _BlockingTool(_PythonTool):
    async def __call__(self, context: CallContext) -> Outcome:
        if len(self.abandoned_calls) >= MAX_ABANDONED_THREADS:
            message = f"{self.name} is still running {len(self.abandoned_calls)} abandoned calls."
            next_step = "Debug the blocked tool, or increase its `timeout`."
            return Failure(Reason.OVERLOADED, message, next_steps=(next_step,))
        future = run_on_thread(partial(self._run_tool, context, asyncio.get_running_loop()))
        try:
            return await asyncio.wrap_future(future)
        except asyncio.CancelledError:
            self.abandoned_calls.add(future)
            future.add_done_callback(self.abandoned_calls.discard)
            raise

    def can_run_inline(self, call: Call) -> bool:
        return True

    def run_inline(self, context: CallContext) -> Outcome:
        return self._run_tool(context, None)

    def _run_tool(self, context: CallContext, loop: _Loop | None) -> Outcome:
        """`loop` is the pipeline's event loop, or None on the caller's thread."""
        stream = self._create_stream(context, loop)
        try:
            if not self.tool.is_prepared:
                self.tool.prepare()
            if isinstance(value := self._call_tool(context, stream), CoroutineType):
                # An async function wrapped by a sync decorator. This thread may already run a loop.
                value = run_on_thread(partial(asyncio.run, value)).result()
        except BaseException as error:
            if loop is None and isinstance(error, KeyboardInterrupt):
                raise
            return self._build_failure(error)
        return self._build_outcome(context.call, value, stream)


class _AsyncTool(_PythonTool):
    async def __call__(self, context: CallContext) -> Outcome:
        loop = asyncio.get_running_loop()
        attempt = self._run_tool(context, self._create_stream(context, loop))
        if (target_loop := caller_loop.get()) is None or target_loop is loop:
            return await attempt
        return await asyncio.wrap_future(asyncio.run_coroutine_threadsafe(attempt, target_loop))

    async def _run_tool(self, context: CallContext, stream: _ProgressStream | None) -> Outcome:
        try:
            if not self.tool.is_prepared:
                await asyncio.wrap_future(run_on_thread(self.tool.prepare))
            value = await self._call_tool(context, stream)
        except BaseException as error:
            if isinstance(error, GeneratorExit):
                raise
            if (task := asyncio.current_task()) and task.cancelling():
                raise
            return self._build_failure(error)
        return self._build_outcome(context.call, value, stream)


class _ProgressStream:
    """Converts a tool's partial results to progress notifications. Thread-safe."""

    def __init__(self, context: CallContext, loop: _Loop | None) -> None:
        self._context, self._loop = context, loop
        self._counter = itertools.count(1)
        # The lossy conversions of the first chunk that JSON could not represent exactly.
        self.changes: list[str] = []

    def __call__(self, chunk: Any) -> None:
        if not (self._context.call.native or (isinstance(chunk, str) and chunk.isascii())):
            payload, changes = jsonio.encode_value(chunk)
            chunk = jsonio.decode(payload) if isinstance(chunk, str) else payload.decode()
            self.changes = self.changes or changes
        notification = Notice("progress", {"progress": next(self._counter), "message": chunk})
        if self._loop is None:
            self._context.notify(notification)
        else:
            self._loop.call_soon_threadsafe(self._context.notify, notification)


def _encode_result(name: str, value: Any) -> Outcome:
    try:
        payload, changes = jsonio.encode_value(value)
        check_size(len(payload))
    except Exception as error:  # noqa: BLE001 - encoding runs the value's own methods
        return build_encoding_failure(name, error)
    warnings = tuple(f"In the result of {name}, {change}." for change in changes)
    return Success(JsonResult(payload), warnings=warnings)
