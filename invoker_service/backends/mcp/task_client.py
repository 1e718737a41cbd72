"""Sends the requests that concern one task of an upstream, and retries those that fail.

No failure here permits a retry of the call: the task exists, and may still be running.
"""

import asyncio
import contextlib
from collections.abc import Awaitable, Callable

import msgspec

from invoker_service.backends.base import BackendContext
from invoker_service.backends.mcp import messages
from invoker_service.backends.mcp.capabilities import build_call_capabilities
from invoker_service.backends.mcp.messages import McpRequestError, Message, RpcError
from invoker_service.backends.mcp.session import Session
from invoker_service.backends.mcp.session_pool import SessionPool
from invoker_service.context import CallContext
from mesh_core.encoding.jsonio import JsonObject
from mesh_core.model.call import Notice
from mesh_core.model.outcome import Failure, Fault, Reason
from mesh_core.runtime.backoff import compute_backoff
from mesh_core.secrets.redaction import redact_failure

_INITIAL_DELAY_SECONDS = 0.05
_DEFAULT_POLL_INTERVAL_SECONDS = 1.0
# Below the default timeout, which each poll restarts.
_MAX_POLL_INTERVAL_SECONDS = 60.0
_MAX_BACKOFF_SECONDS = 5.0
# A task has no default timeout, so this bounds the wait for an upstream that never recovers.
_MAX_OUTAGE_SECONDS = 600.0
_CANCEL_TIMEOUT_SECONDS = 5.0
_UNKNOWN_TASK_CODES = (messages.INVALID_PARAMS, messages.METHOD_NOT_FOUND)


class TaskStatus(msgspec.Struct, rename="camel"):
    task_id: str
    status: str = "working"
    status_message: str | None = None
    poll_interval_ms: float | None = None
    # The name of `poll_interval_ms` in version 2025-11-25.
    poll_interval: float | None = None
    input_requests: dict[str, JsonObject] | None = None
    result: msgspec.Raw = msgspec.Raw()
    error: RpcError | None = None


class TaskClient:
    """Its coroutines raise `McpRequestError`. `close` must be called once the call has ended."""

    def __init__(
        self,
        backend_context: BackendContext,
        sessions: SessionPool,
        context: CallContext,
        task_id: str,
    ) -> None:
        self.upstream, self.address = backend_context.upstream, backend_context.address
        self.sessions, self.task_id, self._context = sessions, task_id, context
        self._session: Session | None = None
        # Marks `_session` as busy, since its subprocess may hold the task.
        self._exit_stack = contextlib.ExitStack()
        self._poll_interval, self._poll_index = _DEFAULT_POLL_INTERVAL_SECONDS, 0
        # False once the task has ended or was lost, after which there is nothing to cancel.
        self.is_running = True
        self.is_closed = False

    def use_session(self, session: Session) -> None:
        self._exit_stack.close()
        self._exit_stack.enter_context(session.mark_busy())
        self._session = session

    async def report_creation(self, status: TaskStatus) -> None:
        self._record_status(status)
        if self._context.hooks:
            await self._context.hooks.on_upstream_task(self.address, self.task_id)

    async def get_status(self) -> TaskStatus:
        response = await self.request("tasks/get", {})
        try:
            status = msgspec.json.decode(response.result, type=TaskStatus)
        except ValueError as error:
            raise McpRequestError(messages.build_parse_failure(self.upstream.name, error)) from None
        self._record_status(status)
        return status

    async def wait_for_next_poll(self) -> None:
        """The first polls are frequent, so that a short task is not delayed by a long interval."""
        delay = compute_backoff(self._poll_index, _INITIAL_DELAY_SECONDS, self._poll_interval)
        self._poll_index += 1
        await asyncio.sleep(delay)

    async def send_responses(self, responses: JsonObject) -> None:
        await self.request("tasks/update", {"inputResponses": responses})
        self._poll_index = 0

    async def request(self, method: str, params: JsonObject) -> Message:
        async def send_request(session: Session) -> Message:
            async with asyncio.timeout(self.upstream.handshake_timeout):
                return await self._send_request(session, method, params)

        return await self.retry_request(send_request)

    async def open_session(self) -> Session:
        return await self.retry_request(lambda session: asyncio.sleep(0, session))

    async def retry_request[T](self, send_request: Callable[[Session], Awaitable[T]]) -> T:
        now, retry_index, failing_since = asyncio.get_running_loop().time, 0, None
        while isinstance(result := await self._try_request(send_request), Failure):
            if result.reason is Reason.TOO_LARGE:
                raise McpRequestError(result)
            if messages.get_error_code(result) in _UNKNOWN_TASK_CODES:
                self.is_running = False
                raise self._build_loss_error("no longer knows", result)
            failing_since = failing_since or now()
            if now() - failing_since > _MAX_OUTAGE_SECONDS:
                cause = f"has not reported for {_MAX_OUTAGE_SECONDS:g} s on"
                raise self._build_loss_error(cause, result)
            backoff = compute_backoff(retry_index, _INITIAL_DELAY_SECONDS, _MAX_BACKOFF_SECONDS)
            retry_after = min(result.retry_after or 0, _MAX_POLL_INTERVAL_SECONDS)
            await asyncio.sleep(max(backoff, retry_after))
            retry_index += 1
        return result

    def close(self) -> None:
        """Cancels the task if it is running, unless another invoker has taken it over."""
        if self.is_closed:
            return
        self.is_closed, hooks = True, self._context.hooks
        if self.is_running and not (hooks and hooks.is_handed_over):
            self.sessions.run_before_close(self._cancel_task())
        else:
            self._exit_stack.close()

    async def _cancel_task(self) -> None:
        with self._exit_stack, contextlib.suppress(McpRequestError, TimeoutError):
            async with asyncio.timeout(_CANCEL_TIMEOUT_SECONDS):
                await self.retry_request(lambda each: self._send_request(each, "tasks/cancel", {}))

    async def _try_request[T](self, send_request: Callable[[Session], Awaitable[T]]) -> T | Failure:
        try:
            if (session := self._session) is None or session.is_broken:
                self.use_session(session := await self.sessions.open(self._context.tenant))
        except McpRequestError as error:
            return error.failure
        try:
            return await send_request(session)
        except McpRequestError as error:
            failure = await self.sessions.classify_failure(session, error.failure)
            return self.redact_failure(failure)
        except TimeoutError:
            message = f"It did not respond within {self.upstream.handshake_timeout:g} s."
            return Failure(Reason.UNAVAILABLE, message)

    def redact_failure(self, failure: Failure) -> Failure:
        return redact_failure(failure, self._session.transport.secrets if self._session else set())

    def _send_request(
        self, session: Session, method: str, params: JsonObject
    ) -> Awaitable[Message]:
        declared = build_call_capabilities(self.upstream, self._context, allows_task=True)
        return session.request(method, {"taskId": self.task_id, **params}, capabilities=declared)

    def _record_status(self, status: TaskStatus) -> None:
        if interval := status.poll_interval_ms or status.poll_interval:
            seconds = min(interval / 1000, _MAX_POLL_INTERVAL_SECONDS)
            self._poll_interval = max(seconds, _INITIAL_DELAY_SECONDS)
        self.is_running = status.status not in ("completed", "failed", "cancelled")
        if self.is_running:
            params: JsonObject = {"progress": max(self._context.stats.progress, 0) + 1}
            params |= {"message": status.status_message} if status.status_message else {}
            self._context.notify(Notice("progress", params))

    def _build_loss_error(self, cause: str, failure: Failure) -> McpRequestError:
        message = (
            f"Upstream {self.upstream.name!r} {cause} the task that it created for this call, so"
            f" the outcome is unknown. {failure.message}"
        )
        steps = ("Check its effect before calling it again.",)
        retriable = self._context.repeatable
        return McpRequestError(
            Failure(Reason.OUTCOME_UNKNOWN, message, Fault.ANSWERED, steps, retriable=retriable)
        )
