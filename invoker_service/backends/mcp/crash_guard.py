"""Sends the suspects of a crash one at a time, and rejects the call that caused two crashes."""

import asyncio
import contextlib
import hashlib
from collections.abc import Iterator
from contextvars import Context
from dataclasses import dataclass, field

from invoker_service.backends.mcp.crash_history import MAX_ISOLATION_SECONDS, CallKey, CrashHistory
from invoker_service.context import CallContext, Deadline
from mesh_core.encoding.jsonio import encode_sorted
from mesh_core.model.outcome import Failure, Reason
from mesh_core.model.tool import ToolSpec
from mesh_core.runtime.asyncio_tasks import wait_for_event

# A call waits for the suspects for at most this fraction of the time until its deadline.
_MAX_DEADLINE_FRACTION = 1 / 3


def compute_call_key(tool: ToolSpec, context: CallContext) -> CallKey:
    """Includes the caller, so that an error never quotes another caller's crash."""
    fields = [context.call.principal.id, tool.method, tool.upstream_name, context.arguments]
    try:
        data = encode_sorted(fields)
    except TypeError, ValueError, RecursionError:
        # The session rejects such arguments without sending them.
        data = b""
    return hashlib.sha256(data).digest()


@dataclass(slots=True, eq=False)
class Permit:
    key: CallKey
    granted: asyncio.Event = field(default_factory=asyncio.Event)


class CrashGuard:
    """One for each tenant whose subprocess has crashed recently."""

    def __init__(self, upstream: str) -> None:
        self._upstream = upstream
        self._loop = asyncio.get_running_loop()
        self.history = CrashHistory(self._loop.time)
        self._crash_ages: dict[CallKey, float] = {}
        self._waiting: list[Permit] = []
        self._in_flight: set[Permit] = set()
        self._idle_event = asyncio.Event()
        self._dispatcher: asyncio.Task[None] | None = None

    def is_expired(self) -> bool:
        return self.history.is_empty() and not (self._crash_ages or self._dispatcher)

    def record_crash(self, key: CallKey, age: float, exit_cause: str, stderr_tail: str) -> None:
        """Called for each call that a crash fails. They all fail in one iteration of the loop."""
        if not self._crash_ages:
            self._loop.call_soon(self._commit_crash, exit_cause, stderr_tail)
        self._crash_ages[key] = age

    def _commit_crash(self, exit_cause: str, stderr_tail: str) -> None:
        ages, self._crash_ages = self._crash_ages, {}
        self.history.record_crash(ages, exit_cause, stderr_tail)

    def check_call(self, key: CallKey, context: CallContext) -> Failure | None:
        """Returns a `Failure` if the call must not be sent."""
        if (culprit := self.history.culprits.get(key)) is None:
            return None
        # The count includes this attempt.
        is_resend = context.stats.possible_executions > 1
        remaining_seconds = culprit.quarantine_end - self._loop.time()
        if not is_resend and remaining_seconds <= 0:
            return None
        message = (
            f"A call with these arguments crashed upstream {self._upstream!r}"
            f" {culprit.crash_count} times: its process {culprit.exit_cause}."
            f" This call was not sent{' again' if is_resend else ''}.{culprit.stderr_tail}"
        )
        return Failure(
            Reason.UNAVAILABLE,
            message,
            next_steps=("Change the arguments, or fix the server.",),
            retry_after=None if is_resend else remaining_seconds,
            retriable=False,
            details={"crash_count": culprit.crash_count},
        )

    @contextlib.contextmanager
    def request_permit(self, key: CallKey) -> Iterator[Permit]:
        """It is granted at once, unless `key` is a suspect or another call is being isolated."""
        self._waiting.append(permit := Permit(key))
        if self._dispatcher is None and self.history.get_isolation_seconds(key):
            self._dispatcher = asyncio.create_task(self._dispatch_calls(), context=Context())
        if self._dispatcher is None:
            self._grant(permit)
        try:
            yield permit
        finally:
            if not permit.granted.is_set():
                self._waiting.remove(permit)
            self._in_flight.discard(permit)
            if not self._in_flight:
                self._idle_event.set()

    async def wait_for_permit(self, permit: Permit, deadline: Deadline) -> None:
        timeout = (deadline.get_expiry() - self._loop.time()) * _MAX_DEADLINE_FRACTION
        await wait_for_event(permit.granted, min(timeout, MAX_ISOLATION_SECONDS))
        self._grant(permit)

    def _grant(self, permit: Permit) -> None:
        if not permit.granted.is_set():
            permit.granted.set()
            self._waiting.remove(permit)
            self._in_flight.add(permit)
            self._idle_event.clear()

    async def _dispatch_calls(self) -> None:
        # The first iteration only waits for the calls in flight.
        has_drained = False
        while self._waiting:
            key = max((permit.key for permit in self._waiting), key=self.history.get_priority)
            seconds = self.history.get_isolation_seconds(key)
            if has_drained or not seconds:
                for permit in [each for each in self._waiting if each.key == key or not seconds]:
                    self._grant(permit)
            has_drained = True
            if seconds and self._in_flight:
                await wait_for_event(self._idle_event, seconds)
        self._dispatcher = None

    def close(self) -> None:
        if self._dispatcher:
            self._dispatcher.cancel()
        for permit in list(self._waiting):
            self._grant(permit)
