"""Dispatches a call to the current thread, the background event loop, or the mesh."""

import asyncio
import logging
import time
from collections.abc import Callable, Collection, Coroutine
from contextlib import suppress
from functools import partial
from queue import SimpleQueue
from typing import Any

import msgspec

from mesh_core.errors import ConfigError, MeshError, format_suggestion
from mesh_core.interfaces.invoker import Invoker
from mesh_core.model.call import Call, Notice
from mesh_core.model.outcome import Failure, Outcome, Reason, get_failure_reason
from mesh_core.model.principal import LOCAL
from mesh_core.model.task import TaskMode
from mesh_core.model.tool import ToolConfig
from mesh_core.runtime.thread_pool import run_on_thread
from mesh_core.telemetry import tracing
from tooluniverse.authoring import declarations
from tooluniverse.runtime import event_loop, meta_tools
from tooluniverse.runtime.invoker_runtime import InvokerRuntime
from tooluniverse.runtime.loader import Loader
from tooluniverse.runtime.tool_view import ToolView
lazy from mesh_config.science_catalog import get_missing_tool_hint
lazy from tooluniverse.runtime.embedded_invoker import EmbeddedInvoker
lazy from tooluniverse.runtime.input_relay import InputResponder, invoke_with_input

log = logging.getLogger(__name__)

StreamCallback = Callable[[Any], object]
type _Route = EmbeddedInvoker | Invoker


class Dispatcher:
    def __init__(self, runtime: InvokerRuntime, view: ToolView, loader: Loader) -> None:
        self._runtime = runtime
        self._view = view
        self._loader = loader

    def run_call(self, call: Call | Failure, stream: StreamCallback | None) -> Outcome:
        """Runs `call` and blocks until it completes. `stream` is called on the current thread."""
        if isinstance(call, Failure):
            return call
        if tracing.is_enabled():
            with tracing.start_span("run", kind="client", tool=call.tool):
                call.trace = tracing.get_carrier()
                return self._dispatch_call(call, stream)
        return self._dispatch_call(call, stream)

    async def run_call_async(
        self,
        call: Call | Failure,
        stream: StreamCallback | None,
        callbacks: event_loop.CallbackQueue | None = None,
    ) -> Outcome:
        """Runs `call` without blocking the caller's event loop.

        `stream` and the elicitation handler run on that loop, or else through `callbacks`.
        """
        if isinstance(call, Failure):
            return call
        with tracing.start_span("run", kind="client", tool=call.tool):
            call.trace = tracing.get_carrier()
            route: _Route | Outcome | None = self._get_cached_route(call.tool)
            if route is None:
                route = await asyncio.wrap_future(run_on_thread(partial(self._find_route, call)))
            if isinstance(route, Outcome):
                return route
            loop = asyncio.get_running_loop()
            request = self._invoke(route, call, stream, callbacks or loop, loop)
            outcome = await event_loop.run_in_background(request)
            return self._add_unknown_tool_hints(call, outcome)

    def submit_call(self, call: Call) -> Outcome:
        """Sends `call` to the mesh as a task, even if this process has the tool too. Blocks."""
        route = self._get_cached_route(call.tool) or self._find_route(call)
        if isinstance(route, Failure):
            return route
        if isinstance(route, Outcome):
            return _build_local_tool_failure(call.tool)
        call.task_mode, call.input = TaskMode.ALWAYS, self._runtime.caller_input
        with tracing.start_span("submit", kind="client", tool=call.tool):
            call.trace = tracing.get_carrier()
            outcome = event_loop.run_blocking(self._runtime.get_client().invoke(call))
        is_unknown = isinstance(outcome, Failure) and outcome.reason is Reason.UNKNOWN_TOOL
        if is_unknown and route is self._runtime.embedded:
            return _build_local_tool_failure(call.tool)
        return self._add_unknown_tool_hints(call, outcome)

    async def get_batch_limits(self, names: Collection[str]) -> dict[str, int]:
        """Returns `batch_max_concurrency` for each in-process tool in `names` that sets it."""
        if not all(map(self._get_cached_route, names)) and self._view.filter_set.is_empty:
            # A load error is reported later, by each call.
            with suppress(MeshError):
                await asyncio.wrap_future(run_on_thread(self._loader.load))
        limits = {}
        for name in names:
            limit = (self._runtime.find_local_config(name) or {}).get("batch_max_concurrency")
            if isinstance(limit, int) and limit > 0:
                limits[name] = limit
        return limits

    def describe_tool(self, name: str) -> ToolConfig | Failure:
        """Returns the config of the tool that `name` resolves to. May block to load tools."""
        if self._loader.is_outdated(name) or not self._view.find_config(name):
            self._loader.load_for_tool(name)
        if not self._view.find_config(name) and name not in meta_tools.NAMES:
            self._loader.discover_tool(name)
        if config := self._view.find_config(name) or (name in meta_tools.NAMES and {"name": name}):
            return config
        if self._runtime.find_local_config(name):
            return _build_not_loaded_failure(name)
        failure = self._runtime.get_embedded().build_lookup_failure(name)
        mesh_configs = self._view.get_configs() if self._runtime.mesh_address else {}
        if hint := format_suggestion(name, mesh_configs):
            failure = msgspec.structs.replace(failure, next_steps=(hint.strip(),))
        return self._add_unknown_tool_hints(Call(name, {}, LOCAL), failure)

    def _dispatch_call(self, call: Call, stream: StreamCallback | None) -> Outcome:
        route = self._get_cached_route(call.tool) or self._find_route(call)
        if isinstance(route, Outcome):
            return route
        if route is (embedded := self._runtime.embedded):
            if stream:
                call.listener = partial(_deliver_notification, stream)
            if (outcome := embedded.service.invoke_inline(call)) is not None:
                return outcome
        callbacks: event_loop.CallbackQueue = SimpleQueue()
        outcome = event_loop.run_blocking(self._invoke(route, call, stream, callbacks), callbacks)
        return self._add_unknown_tool_hints(call, outcome)

    def _invoke(
        self,
        route: _Route,
        call: Call,
        stream: StreamCallback | None,
        caller: event_loop.Caller,
        loop: asyncio.AbstractEventLoop | None = None,
    ) -> Coroutine[Any, Any, Outcome]:
        """Returns the coroutine to run on the background loop. An async tool runs on `loop`."""
        if stream:
            call.listener = create_listener(stream, caller)
        embedded = self._runtime.embedded
        invoke = partial(embedded.invoke, loop=loop) if route is embedded else route.invoke
        if (handler := self._runtime.elicitation_handler) is None:
            return invoke(call)
        responder = InputResponder(handler, call.tool, caller)
        return invoke_with_input(invoke, route.answer_input, call, responder)

    def _get_cached_route(self, name: str) -> _Route | None:
        """The fast path: returns the invoker for `name` if it can be resolved without I/O."""
        matches_all = self._view.filter_set.matches_all
        if embedded := self._runtime.embedded:
            if tool := embedded.snapshot.find_tool(name):
                if self._loader.is_outdated(tool.spec.name):
                    return None
                return embedded if matches_all or self._view.is_included(tool.full_config) else None
            if name in embedded.snapshot.gated_tools or embedded.find_upstreams_to_discover(name):
                return None
        if name in meta_tools.NAMES or name in declarations.tools:
            return None
        return self._runtime.cached_client if matches_all or self._view.is_listed(name) else None

    def _find_route(self, call: Call) -> _Route | Outcome:
        """The slow path: may block to load or list tools. Unwraps an `execute_tool` call."""
        try:
            self._loader.load_for_tool(call.tool)
            if call.tool in meta_tools.NAMES and not self._view.find_config(call.tool):
                return meta_tools.handle_call(call, self._view) or self._find_route(call)
            return self._get_cached_route(call.tool) or self._discover_route(call)
        except MeshError as error:
            return _build_load_failure(error)

    def _discover_route(self, call: Call) -> _Route | Failure:
        runtime, name = self._runtime, call.tool
        if not runtime.find_local_config(name):
            self._loader.discover_tool(name, call.deadline)
        if config := runtime.find_local_config(name):
            is_loaded = self._view.is_included(config)
            return runtime.get_embedded() if is_loaded else _build_not_loaded_failure(name)
        is_gated = (embedded := runtime.embedded) and name in embedded.snapshot.gated_tools
        if runtime.mesh_address and not is_gated:
            is_loaded = self._view.filter_set.matches_all or bool(self._view.find_config(name))
            return runtime.get_client() if is_loaded else _build_not_loaded_failure(name)
        if call.deadline is not None and time.monotonic() >= call.deadline:
            message = f"The upstream for {name!r} did not list its tools before the timeout."
            return Failure(Reason.DEADLINE_EXCEEDED, message, next_steps=("Increase the timeout.",))
        failure = runtime.get_embedded().build_lookup_failure(name)
        return self._add_unknown_tool_hints(call, failure)

    def _add_unknown_tool_hints[T: Outcome](self, call: Call, outcome: T) -> T | Failure:
        """Adds load errors and a catalog hint to an `UNKNOWN_TOOL` failure."""
        if not isinstance(outcome, Failure) or outcome.reason is not Reason.UNKNOWN_TOOL:
            return outcome
        errors = self._loader.errors
        if call.tool in errors:
            hints = [errors[call.tool]]
        else:
            hints = [*list(errors.values())[:3], get_missing_tool_hint(call.tool)]
        next_steps = (*outcome.next_steps, *filter(None, hints))
        # ToolUniverse 1.5.7 returns this error type for an unknown tool with `validate=False`.
        error_type = outcome.error_type if call.validate else "ToolValidationError"
        return msgspec.structs.replace(outcome, next_steps=next_steps, error_type=error_type)


def _build_load_failure(error: MeshError) -> Failure:
    """Converts a load or listing error to a `Failure`, because calls do not raise."""
    message = str(error)
    if isinstance(error, ConfigError):
        return Failure(Reason.UNAVAILABLE, message, error_type="ToolConfigError", retriable=False)
    return Failure(get_failure_reason(error), message)


def _build_not_loaded_failure(name: str) -> Failure:
    message = f"Tool {name[:200]!r} was not found among the loaded tools."
    hint = "Call load_tools() with filters that match it."
    return Failure(Reason.UNKNOWN_TOOL, message, next_steps=(hint,))


def _build_local_tool_failure(name: str) -> Failure:
    message = f"Tool {name!r} is loaded only in this process, and tasks run in the mesh."
    hint = "Call it directly, or add it to the mesh with `tu up FILE` or `tu connect`."
    return Failure(Reason.UNKNOWN_TOOL, message, next_steps=(hint,))


def create_listener(stream: StreamCallback, caller: event_loop.Caller) -> Callable[[Notice], None]:
    """Returns a listener for the background loop, which calls `stream` on `caller`."""
    schedule = caller.put if isinstance(caller, SimpleQueue) else caller.call_soon_threadsafe
    return partial(_schedule_notification, schedule, stream)


def _schedule_notification(
    schedule: Callable[[Callable[[], None]], object], stream: StreamCallback, notification: Notice
) -> None:
    # A call shared by single-flight may outlive the event loop of its first caller.
    with suppress(RuntimeError):
        schedule(partial(_deliver_notification, stream, notification))


def _deliver_notification(stream: StreamCallback, notification: Notice) -> None:
    """Passes a progress message to `stream`. Its exceptions are logged and do not fail the call."""
    if notification.kind == "progress" and "message" in notification.params:
        try:
            stream(notification.params["message"])
        except Exception:
            log.exception("A stream_callback failed; the call continues.")
