"""Sends each call to a subprocess or HTTP+SSE session that responds, and records its crashes."""

import asyncio
from collections.abc import Awaitable, Callable
from time import monotonic

from invoker_service.backends.mcp.crash_guard import CrashGuard, compute_call_key
from invoker_service.backends.mcp.session import Session
from invoker_service.backends.mcp.session_pool import SessionPool
from invoker_service.backends.mcp.stdio import StdioTransport
from invoker_service.context import CallContext
from invoker_service.suspension import Suspended
from mesh_core.model.outcome import Failure, Fault, Outcome
from mesh_core.model.tool import ToolSpec

type Send = Callable[[Session, CallContext], Awaitable[Outcome]]


class Supervisor:
    def __init__(self, upstream: str, sessions: SessionPool) -> None:
        self._upstream, self._sessions = upstream, sessions
        # By tenant.
        self._guards: dict[str, CrashGuard] = {}

    async def run_call(self, tool: ToolSpec, context: CallContext, send: Send) -> Outcome:
        """Calls `send` at most once. Raises `McpRequestError` if no session can be opened."""
        sessions, tenant = self._sessions, context.tenant
        outcome: Outcome | None = None
        while outcome is None:
            session = sessions.get_active(tenant) or await sessions.open_for_attempt(context)
            if (guard := self._guards.get(tenant)) and guard.is_expired():
                guard = None
                del self._guards[tenant]
            if guard is None:
                outcome = await self._send_if_responsive(tool, session, context, send)
            else:
                outcome = await self._send_guarded(guard, tool, session, context, send)
        return outcome

    async def _send_guarded(
        self, guard: CrashGuard, tool: ToolSpec, session: Session, context: CallContext, send: Send
    ) -> Outcome | None:
        key = compute_call_key(tool, context)
        if rejection := guard.check_call(key, context):
            return rejection
        was_open = not session.is_broken
        with guard.request_permit(key) as permit:
            if not permit.granted.is_set():
                await wait_before_send(context, guard.wait_for_permit(permit, context.deadline))
            if was_open and self._sessions.get_active(context.tenant) is not session:
                return None
            outcome = await self._send_if_responsive(tool, session, context, send)
            if isinstance(outcome, Suspended):
                return outcome
            if outcome and (not isinstance(outcome, Failure) or outcome.fault is Fault.ANSWERED):
                guard.history.record_response(key)
            return outcome

    async def _send_if_responsive(
        self, tool: ToolSpec, session: Session, context: CallContext, send: Send
    ) -> Outcome | None:
        """Returns None, without sending, if `session` ended while the call waited."""
        if session.liveness and not session.is_broken and session.liveness.is_silent:
            await wait_before_send(context, asyncio.wait([session.liveness.start_check()]))
            if self._sessions.get_active(context.tenant) is not session:
                return None
        sent_at = monotonic()
        outcome = await send(session, context)
        if isinstance(outcome, Failure) and outcome.fault is Fault.ENDPOINT_FAILED:
            self._record_crash(tool, session, context, sent_at)
        return outcome

    def _record_crash(
        self, tool: ToolSpec, session: Session, context: CallContext, sent_at: float
    ) -> None:
        transport = session.transport
        if not (isinstance(transport, StdioTransport) and transport.exit_cause):
            return
        if context.tenant not in self._guards:
            self._guards = {t: guard for t, guard in self._guards.items() if not guard.is_expired()}
            self._guards[context.tenant] = CrashGuard(self._upstream)
        key, tail = compute_call_key(tool, context), transport.format_stderr_tail()
        age = transport.exited_at - sent_at
        self._guards[context.tenant].record_crash(key, age, transport.exit_cause, tail)

    def close(self) -> None:
        for guard in self._guards.values():
            guard.close()


async def wait_before_send(context: CallContext, condition: Awaitable[object]) -> None:
    started_at = monotonic()
    try:
        await condition
    except asyncio.CancelledError:
        # The caller can then be told that the tool did not run.
        context.stats.possible_executions -= 1
        raise
    finally:
        context.stats.wait_seconds += monotonic() - started_at
