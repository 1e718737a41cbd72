"""Methods that run a single call or a batch, synchronously or asynchronously."""

import asyncio
import json
import math
import secrets
import time
from collections.abc import AsyncGenerator, Generator, Iterable, Mapping, Sequence
from contextlib import aclosing, closing, suppress
from functools import partial
from queue import SimpleQueue
from typing import Any, NamedTuple

from mesh_core.encoding import jsonio
from mesh_core.encoding.jsonio import JsonObject
from mesh_core.errors import TooLargeError
from mesh_core.model.call import Call
from mesh_core.model.outcome import Failure, Outcome, Reason
from mesh_core.model.principal import LOCAL
from mesh_core.model.result_values import summarize_value
from tooluniverse.results import Explained, convert_outcome
from tooluniverse.runtime import event_loop
from tooluniverse.runtime.batch import (
    DEFAULT_WORKERS,
    BatchResults,
    BatchScheduler,
    iter_results,
    iter_results_async,
)
from tooluniverse.runtime.dispatch import Dispatcher, StreamCallback
from tooluniverse.runtime.invoker_runtime import InvokerRuntime

_CALL_FORMAT_HINT = 'Use the format {"name": "my_tool", "arguments": {"x": 1}}.'

FunctionCall = Mapping[str, Any]
_Request = FunctionCall | list[FunctionCall] | None


class _CallOptions(NamedTuple):
    stream_callback: StreamCallback | None
    use_cache: bool
    validate: bool
    idempotency_key: str
    timeout: float | None
    explain: bool


class CallingMethods:
    _runtime: InvokerRuntime
    _dispatcher: Dispatcher

    def run_one_function(
        self,
        function_call_json: FunctionCall,
        stream_callback: StreamCallback | None = None,
        use_cache: bool = False,
        validate: bool = True,
        *,
        idempotency_key: str = "",
        timeout: float | None = None,
        explain: bool = False,
    ) -> Any:
        """Runs `{"name": ..., "arguments": {...}}` and returns the tool's value, or an error dict.

        `timeout` is in seconds. With `explain`, the value is wrapped in an `Explained`.
        """
        request = function_call_json
        call = self._build_call(request, use_cache, validate, idempotency_key, timeout, explain)
        name = request.get("name")
        outcome = self._dispatcher.run_call(call, stream_callback)
        return convert_outcome(outcome, call, name, explain)

    async def run_one_function_async(
        self,
        function_call_json: FunctionCall,
        stream_callback: StreamCallback | None = None,
        use_cache: bool = False,
        validate: bool = True,
        *,
        idempotency_key: str = "",
        timeout: float | None = None,
        explain: bool = False,
    ) -> Any:
        """The async version of `run_one_function`. Cancelling the task cancels the call."""
        request = function_call_json
        call = self._build_call(request, use_cache, validate, idempotency_key, timeout, explain)
        name = request.get("name")
        outcome = await self._dispatcher.run_call_async(call, stream_callback)
        return convert_outcome(outcome, call, name, explain)

    def _build_call(
        self,
        request: FunctionCall,
        use_cache: bool,
        validate: bool,
        idempotency_key: str,
        timeout: float | None,
        explain: bool,
    ) -> Call | Failure:
        if type(request) is not dict and not isinstance(request, Mapping):
            raise TypeError(f"{_CALL_FORMAT_HINT} For JSON text or a list of calls, use run().")
        name, arguments = request.get("name"), request.get("arguments")
        if not name or not isinstance(name, str):
            return _build_rejection("The call's `name` must be a non-empty string.")
        if arguments is None:
            # Ignoring a misnamed `arguments` key would silently return a wrong result.
            for key in ("args", "parameters", "params", "input", "argument"):
                if request.get(key):
                    return _build_rejection(f"The call has {key!r} instead of `arguments`.")
            arguments = {}
        elif not isinstance(arguments, dict):
            return _build_rejection(f"`arguments` must be a dict, not {type(arguments).__name__}.")
        key = request.get("idempotency_key") or idempotency_key
        if not isinstance(key, str | None):
            return _build_rejection("`idempotency_key` must be a string.")
        return Call(
            name,
            arguments,
            LOCAL,
            deadline=None if timeout is None else _compute_deadline(timeout),
            idempotency_key=key or "",
            use_cache=use_cache and self._runtime.cache_settings.is_enabled,
            validate=validate,
            explain=explain,
            native=True,
        )

    def run(
        self,
        fcall_str: FunctionCall | Sequence[FunctionCall] | str,
        return_message: bool = False,
        verbose: bool = True,
        format: str = "llama",
        stream_callback: StreamCallback | None = None,
        use_cache: bool = False,
        max_workers: int | None = None,
        *,
        validate: bool = True,
        idempotency_key: str = "",
        timeout: float | None = None,
        explain: bool = False,
    ) -> Any:
        """Runs a call or a list of calls, optionally as a JSON string. Other strings return None.

        A list returns its results and error dicts in call order; `timeout` applies to each call.
        Inside a running event loop, this returns a coroutine.
        """
        request = _parse_request(fcall_str)
        if isinstance(request, list) and (idempotency_key or (explain and return_message)):
            raise TypeError(
                "In a batch, `idempotency_key` must be set in each call's dict, and `explain` "
                "cannot be combined with `return_message`."
            )
        # Chat messages include each result's warnings.
        explain = explain or (return_message and isinstance(request, list))
        options = _CallOptions(
            stream_callback, use_cache, validate, idempotency_key, timeout, explain
        )
        if event_loop.has_running_loop():
            concurrency = DEFAULT_WORKERS if max_workers is None else max_workers
            return self._run_async(request, concurrency, return_message, options)
        if not isinstance(request, list):
            return None if request is None else self.run_one_function(request, **options._asdict())
        if max_workers is not None and max_workers > 1:
            batch = self._run_async(request, max_workers, return_message, options)
            # With a `loop_factory`, the thread's current event loop is left unchanged.
            return asyncio.run(batch, loop_factory=asyncio.new_event_loop)
        results = [result for _, result in self._iter_batch(request, 1, options)]
        return _build_chat_messages(request, results) if return_message else results

    def run_batch(
        self,
        calls: Iterable[FunctionCall],
        *,
        max_workers: int | None = None,
        use_cache: bool = False,
        validate: bool = True,
        timeout: float | None = None,
        explain: bool = False,
    ) -> BatchResults:
        """Yields `(index, result)` as each call ends. Consume it with `for` or `async for`.

        `calls` is read as workers become free, so it may be endless. `max_workers` defaults to 32,
        and `timeout` applies to each call. Closing the iterator cancels the calls in flight.
        """
        if isinstance(calls, str | bytes | Mapping) or not isinstance(calls, Iterable):
            raise TypeError(f"calls must be an iterable of calls, not {type(calls).__name__}.")
        concurrency = DEFAULT_WORKERS if max_workers is None else max_workers
        options = _CallOptions(None, use_cache, validate, "", timeout, explain)
        return BatchResults(
            self._iter_batch(map(_normalize_item, calls), concurrency, options),
            self._iter_batch_async(map(_normalize_item, calls), concurrency, options),
        )

    async def _run_async(
        self, request: _Request, max_workers: int, return_message: bool, options: _CallOptions
    ) -> Any:
        if request is None:
            return None
        if not isinstance(request, list):
            return await self.run_one_function_async(request, **options._asdict())
        results: list[Any] = [None] * len(request)
        async with aclosing(self._iter_batch_async(request, max_workers, options)) as batch:
            async for index, result in batch:
                results[index] = result
        return _build_chat_messages(request, results) if return_message else results

    def _iter_batch(
        self, requests: Iterable[FunctionCall], max_workers: int, options: _CallOptions
    ) -> Generator[tuple[int, Any]]:
        if max_workers <= 1:
            # A synchronous Python tool then runs on the caller's thread.
            for index, request in enumerate(requests):
                call = self._build_batch_call(request, options)
                outcome = self._dispatcher.run_call(call, options.stream_callback)
                yield index, convert_outcome(outcome, call, request.get("name"), options.explain)
            return
        if event_loop.is_current():
            raise RuntimeError("An async tool cannot block on a batch. Use `async for`.")
        scheduler = BatchScheduler(requests, _get_tool_name, max_workers)
        callbacks: event_loop.CallbackQueue = SimpleQueue()
        run_call = partial(self._run_batch_call, options, callbacks)
        batch = iter_results(scheduler, run_call, self._dispatcher.get_batch_limits, callbacks)
        with closing(batch):
            for index, (outcome, call, name) in batch:
                yield index, convert_outcome(outcome, call, name, options.explain)

    async def _iter_batch_async(
        self, requests: Iterable[FunctionCall], max_workers: int, options: _CallOptions
    ) -> AsyncGenerator[tuple[int, Any]]:
        scheduler = BatchScheduler(requests, _get_tool_name, max_workers)
        run_call = partial(self._run_batch_call, options, None)
        batch = iter_results_async(scheduler, run_call, self._dispatcher.get_batch_limits)
        async with aclosing(batch):
            async for index, (outcome, call, name) in batch:
                yield index, convert_outcome(outcome, call, name, options.explain)

    async def _run_batch_call(
        self,
        options: _CallOptions,
        callbacks: event_loop.CallbackQueue | None,
        request: FunctionCall,
    ) -> tuple[Outcome, Call | Failure, object]:
        """Returns the arguments of `convert_outcome`, which must warn on the consumer's thread."""
        call = self._build_batch_call(request, options)
        outcome = await self._dispatcher.run_call_async(call, options.stream_callback, callbacks)
        return outcome, call, request.get("name")

    def _build_batch_call(self, request: FunctionCall, options: _CallOptions) -> Call | Failure:
        _, use_cache, validate, idempotency_key, timeout, explain = options
        call = self._build_call(request, use_cache, validate, idempotency_key, timeout, explain)
        if isinstance(call, Call):
            call.waits_until_deadline = True
        return call


def _get_tool_name(request: FunctionCall) -> str:
    return str(request.get("name"))


def _normalize_item(item: object) -> FunctionCall:
    """A non-mapping item becomes a call without `name`, which fails at the same index."""
    if not isinstance(item, Mapping):
        return {}
    # A generator may reuse its dicts, and is advanced again before this call starts.
    arguments = item.get("arguments")
    return {**item, "arguments": dict(arguments)} if type(arguments) is dict else dict(item)


def _parse_request(request: object) -> _Request:
    if isinstance(request, str):
        try:
            request = jsonio.decode(request.encode())
        except ValueError, TooLargeError:
            return None
    if isinstance(request, list | tuple):
        # A non-mapping item becomes a call without `name`, which fails at the same index.
        return [call if isinstance(call, Mapping) else {} for call in request]
    return request if isinstance(request, Mapping) else None


def _build_rejection(cause: str) -> Failure:
    return Failure(Reason.INVALID_ARGUMENTS, cause, next_steps=(_CALL_FORMAT_HINT,))


def _compute_deadline(timeout: float) -> float | None:
    if not (isinstance(timeout, int | float) and timeout >= 0):
        raise ValueError(f"timeout must be a number of seconds, not {timeout!r}.")
    return None if timeout == math.inf else time.monotonic() + timeout


def _build_chat_messages(calls: list[FunctionCall], results: list[Explained]) -> list[JsonObject]:
    """Converts a batch and its results to chat messages."""
    calls_with_ids = [{**call, "call_id": secrets.token_hex(5)[:9]} for call in calls]
    messages = [{"role": "assistant", "content": "", "tool_calls": _encode_json(calls_with_ids)}]
    for call, entry in zip(calls_with_ids, results, strict=True):
        content = {"content": entry.result, "call_id": call["call_id"]}
        if entry.report.cache == "stale":
            content["stale"] = True
        if warnings := [*entry.warnings, *_describe_json_changes(entry.result)]:
            content["warnings"] = warnings
        messages.append({"role": "tool", "content": _encode_json(content)})
    return messages


def _describe_json_changes(result: object) -> list[str]:
    """Returns a warning for each value in `result` that JSON encoding changes."""
    try:
        return [f"In the result, {change}." for change in jsonio.encode_value(result)[1]]
    except TypeError, ValueError, TooLargeError:
        return []


def _encode_json(value: object) -> str:
    try:
        return jsonio.encode_value(value)[0].decode()
    except TypeError, ValueError, TooLargeError:
        # The calls have already run, so one unserializable result must not fail the whole batch.
        with suppress(ValueError, RecursionError):
            return json.dumps(value, default=repr, skipkeys=True)
        return json.dumps(summarize_value(value))
