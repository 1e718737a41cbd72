"""A pool with one session or subprocess for each caller of one endpoint."""

import asyncio
import contextlib
from pkgutil import resolve_name
from time import monotonic

from msgspec.structs import replace

from invoker_service.backends.base import BackendContext
from invoker_service.backends.mcp.handshake_history import HandshakeHistory
from invoker_service.backends.mcp.input_history import InputHistory
from invoker_service.backends.mcp.messages import McpRequestError
from invoker_service.backends.mcp.restart_backoff import RestartBackoff
from invoker_service.backends.mcp.session import Session
from invoker_service.backends.mcp.session_expiry import ExpiryDetector
from invoker_service.backends.mcp.transport import Transport
from invoker_service.context import CallContext
from mesh_core.errors import ConfigError, MeshError
from mesh_core.model.outcome import Failure, Fault, Reason
from mesh_core.model.principal import ANONYMOUS
from mesh_core.runtime.asyncio_tasks import TaskBody, cancel_tasks, spawn_task
from mesh_core.secrets.redaction import redact_failure

# Callers without an API key share one session with discovery. An API key's session could list other
# tools, which must not appear in the shared tool list.
ANONYMOUS_TENANT = ""
# The default `idle_timeout`, which applies only to sessions that store no caller state.
DEFAULT_IDLE_TIMEOUT_SECONDS = 600.0
_FINAL_TASK_TIMEOUT_SECONDS = 1.0
_URL_HINT = "Check its URL: most end in /mcp. One that ends in /sse needs `transport: sse`."

# Import paths, so that a process with only stdio upstreams never imports aiohttp.
_TRANSPORTS = {
    "http": "invoker_service.backends.mcp.streamable_http:StreamableTransport",
    "sse": "invoker_service.backends.mcp.sse:SseTransport",
    "stdio": "invoker_service.backends.mcp.stdio:StdioTransport",
}


class SessionPool:
    def __init__(self, backend_context: BackendContext) -> None:
        self._context = backend_context
        self._upstream = backend_context.upstream
        self._is_stdio = self._upstream.kind == "stdio"
        self._idle_timeout = self._upstream.idle_timeout or DEFAULT_IDLE_TIMEOUT_SECONDS
        self._sessions: dict[str, Session] = {}
        self._open_tasks: dict[str, asyncio.Task[Session | Failure]] = {}
        self._backoffs: dict[str, RestartBackoff] = {}
        # The idle timer of every session that is not closed yet.
        self._timers: dict[Session, asyncio.TimerHandle] = {}
        self._expiry = ExpiryDetector(self._connect, self._schedule_close, self._on_expiry)
        self._handshakes = HandshakeHistory(monotonic)
        self._input_history = InputHistory()
        self._diagnosed_sessions: set[Session] = set()
        self._background_tasks: set[asyncio.Task[None]] = set()
        self._final_tasks: set[asyncio.Task[None]] = set()
        self._is_closed = False
        # The most recently opened transport.
        self.latest_transport: Transport | None = None
        # Stays open while idle, to receive change notifications.
        self.watched_session: Session | None = None

    @property
    def is_busy(self) -> bool:
        return any(session.in_flight_count for session in self._timers)

    def get_active(self, tenant: str) -> Session | None:
        session = self._sessions.get(_normalize_tenant(tenant))
        return None if session is None or session.is_broken else session

    def get_restart_delay(self, tenant: str) -> float:
        """Returns the seconds for which `open` repeats its last failure without a new attempt."""
        backoff = self._backoffs.get(_normalize_tenant(tenant))
        return backoff.get_delay() if backoff else 0

    async def open(self, tenant: str, *, listing: bool = False) -> Session:
        """Raises `McpRequestError`. `listing` skips `on_change`: the caller reads the lists."""
        if session := self.get_active(tenant):
            return session
        if self._is_closed:
            raise McpRequestError(self._build_failure("was reconfigured or removed."))
        tenant = _normalize_tenant(tenant)
        if tenant not in self._open_tasks:
            # A separate task, so that cancelling one caller does not fail the others.
            self._open_tasks[tenant] = asyncio.create_task(self._replace_session(tenant, listing))
        open_task = self._open_tasks[tenant]
        await asyncio.wait([open_task])
        if open_task.cancelled():
            raise McpRequestError(self._build_failure("was reconfigured or removed."))
        if isinstance(result := open_task.result(), Failure):
            raise McpRequestError(result)
        return result

    async def open_for_attempt(self, context: CallContext) -> Session:
        """Like `open`. A task whose invoker stops during the handshake can still be sent."""
        if not context.hooks:
            return await self.open(context.tenant)
        try:
            return await context.hooks.wait_unsent(self.open(context.tenant))
        except MeshError as error:
            failure = Failure(Reason.UNAVAILABLE, f"The call was not sent. {error}")
            raise McpRequestError(failure) from None

    async def _replace_session(self, tenant: str, listing: bool) -> Session | Failure:
        try:
            is_replacement = tenant in self._sessions
            self.drain(tenant)
            if self._is_stdio:
                backoff = self._backoffs.setdefault(tenant, RestartBackoff())
                result = await backoff.start(self._connect, has_crashed=is_replacement)
            else:
                result = await self._connect()
        finally:
            del self._open_tasks[tenant]
        if isinstance(result, Session):
            # The stored listing may come from an older version of the program.
            is_first_process = self._is_stdio and not self._timers
            self._install_session(tenant, result)
            if not listing and (is_replacement or tenant == ANONYMOUS_TENANT or is_first_process):
                self._context.on_change()
        return result

    def _install_session(self, tenant: str, session: Session) -> None:
        self._sessions[tenant] = session
        self._schedule_idle_check(tenant, session, self._idle_timeout)

    async def classify_failure(self, session: Session, failure: Failure) -> Failure:
        """Replaces an expired session. Returns `SESSION_EXPIRED` only if probes confirm expiry."""
        if self._is_stdio or self._is_closed:
            return failure
        if failure.fault is not Fault.ENDPOINT_FAILED:
            return await self._expiry.classify_failure(session, failure)
        # No diagnosis changes this fault. If every call waited, the breaker would open late.
        if session in self._diagnosed_sessions or not self._handshakes.is_diagnosis_due:
            return failure
        self._diagnosed_sessions.add(session)
        try:
            return await self._expiry.classify_failure(session, failure)
        finally:
            self._diagnosed_sessions.remove(session)

    def _on_expiry(self, old_session: Session, replacement: Session) -> None:
        old_session.transport.is_broken = True
        if (tenant := self._evict_session(old_session)) is None:
            self._schedule_close(replacement)
        else:
            self._install_session(tenant, replacement)
            self._context.on_change()

    def _evict_session(self, session: Session) -> str | None:
        """Drains `session` if it is active, and returns its tenant."""
        tenant = next((t for t, entry in self._sessions.items() if entry is session), None)
        if tenant is not None:
            self.drain(tenant)
        return tenant

    def _schedule_close(self, session: Session) -> None:
        spawn_task(session.transport.close(), self._background_tasks)

    async def _connect(self) -> Session | Failure:
        transport_class = resolve_name(_TRANSPORTS[self._upstream.kind])
        transport: Transport = transport_class(self._context, self._input_history)
        session, limit = Session(transport), self._context.subprocess_limit
        if self._is_stdio and not limit.acquire(session, lambda: self._evict_session(session)):
            return limit.build_overload_failure(self._upstream.name)
        self.latest_transport = transport
        try:
            async with asyncio.timeout(transport.handshake_timeout):
                await transport.open()
                await session.perform_handshake(self._handshakes.expected_version)
            transport.is_established = True
            self._handshakes.record_success(transport.version)
        except McpRequestError as error:
            self._handshakes.record_failure(error.failure)
            return redact_failure(_build_handshake_failure(error.failure), transport.secrets)
        except TimeoutError:
            cause = f"did not finish its handshake within {transport.handshake_timeout:g} s."
            next_step = "If the upstream is slow, increase its `handshake_timeout`."
            return self._build_failure(cause + transport.format_stderr_tail(), next_step)
        except ConfigError as error:
            message = f"Upstream {self._upstream.name!r} cannot be used. {error}"
            failure = Failure(Reason.UNAVAILABLE, message, error_type="ToolConfigError")
            return replace(failure, retriable=False)
        finally:
            if not transport.is_established:
                self._schedule_close(session)
        if self._is_stdio and session.supports_list_changed:
            spawn_task(_listen_once(session), self._background_tasks)
        return session

    def _build_failure(self, cause: str, *next_steps: str) -> Failure:
        message = f"Upstream {self._upstream.name!r} {cause}"
        return Failure(Reason.UNAVAILABLE, message, Fault.UNREACHABLE, next_steps)

    def drain(self, tenant: str) -> None:
        """Later calls get a new session. The current one closes after its in-flight calls end."""
        if session := self._sessions.pop(_normalize_tenant(tenant), None):
            self._close_if_idle(tenant, session)

    def _schedule_idle_check(self, tenant: str, session: Session, delay: float) -> None:
        loop = asyncio.get_running_loop()
        self._timers[session] = loop.call_later(delay, self._close_if_idle, tenant, session)

    def _close_if_idle(self, tenant: str, session: Session) -> None:
        self._timers.pop(session).cancel()
        timeout, is_active = self._idle_timeout, self._sessions.get(tenant) is session
        remaining_seconds = session.last_use_time + timeout - asyncio.get_running_loop().time()
        if session.in_flight_count or (is_active and self._should_stay_open(session)):
            self._schedule_idle_check(tenant, session, timeout if is_active else min(timeout, 1))
        elif is_active and remaining_seconds > 0:
            self._schedule_idle_check(tenant, session, remaining_seconds)
        else:
            if is_active:
                del self._sessions[tenant]
            self._schedule_close(session)

    def _should_stay_open(self, session: Session) -> bool:
        """Closing a used session would lose caller state, so it requires an `idle_timeout`."""
        transport = session.transport
        if session is self.watched_session:
            return True
        if self._upstream.idle_timeout or transport.is_broken:
            return False
        return session.is_used and (transport.has_session or transport.has_cookies)

    def run_before_close(self, coroutine: TaskBody) -> None:
        """Runs `coroutine` in the background. `close` gives it a short time to end."""
        spawn_task(coroutine, self._final_tasks)

    async def close(self) -> None:
        if self._final_tasks:
            await asyncio.wait(self._final_tasks, timeout=_FINAL_TASK_TIMEOUT_SECONDS)
            await cancel_tasks(self._final_tasks)
        self._is_closed = True
        await cancel_tasks(self._open_tasks.values())
        await self._expiry.close()
        for session, timer in self._timers.items():
            timer.cancel()
            self._schedule_close(session)
        self._timers.clear()
        self._sessions.clear()
        # Unlike `gather`, `wait` does not cancel the tasks when it is cancelled.
        if self._background_tasks:
            await asyncio.wait(self._background_tasks)


def _normalize_tenant(tenant: str) -> str:
    return ANONYMOUS_TENANT if tenant == ANONYMOUS.id else tenant


async def _listen_once(session: Session) -> None:
    with contextlib.suppress(McpRequestError):
        await session.listen()


def _build_handshake_failure(failure: Failure) -> Failure:
    """Reclassifies a handshake `failure`: regardless of its cause, no call was sent."""
    if failure.fault is Fault.UNREACHABLE:
        return failure
    if failure.fault is Fault.THROTTLED:
        return replace(failure, retry_after=failure.retry_after or 0.0)
    # A retry with the same credential would only mask the cause with an open circuit breaker.
    if failure.error_type == "ToolAuthError":
        return replace(failure, fault=Fault.REFUSED)
    next_steps = failure.next_steps
    if failure.details and failure.details.get("status_code") in (400, 404, 405):
        next_steps = (_URL_HINT,)
    message = f"The MCP handshake failed. {failure.message}"
    return Failure(Reason.UNAVAILABLE, message, Fault.UNREACHABLE, next_steps)
