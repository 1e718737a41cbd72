"""Detects an expired session, using probe requests that run no tool.

No status or error code confirms expiry, since a tool's handler can return any after it has run.
A session has expired if it rejects probes that a new session accepts. A call never ran if its
rejection is identical to that of the probes.
"""

import asyncio
import contextlib
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import NamedTuple
from weakref import WeakKeyDictionary

from msgspec.structs import replace

from invoker_service.backends.mcp import messages
from invoker_service.backends.mcp.messages import INVALID_PARAMS, METHOD_NOT_FOUND
from invoker_service.backends.mcp.session import Connect, Session
from mesh_core.model.outcome import Failure, Fault, Reason
from mesh_core.runtime.asyncio_tasks import cancel_tasks

_PROBE_TIMEOUT_SECONDS = 5.0
# Probes alternate between the two sessions, so that a transient outage is not treated as expiry.
_COMPARISON_ROUNDS = 2
# These limits prevent a failing tool from doubling the requests to its upstream.
_DIAGNOSIS_WINDOW_SECONDS = 1.0
_MAX_DIAGNOSES_PER_WINDOW = 3
_REJECTION_FAULTS = frozenset({Fault.ANSWERED, Fault.TOOL_FAILED, Fault.ENDPOINT_FAILED})


class _Signature(NamedTuple):
    status: object
    code: object
    # None matches any message.
    message: str | None

    def matches(self, failure: Failure) -> bool:
        other = _get_signature(failure)
        return self in (other, other._replace(message=None))


@dataclass(slots=True)
class _Diagnosis:
    # The failures that triggered a diagnosis in the current window, and the window's start time.
    triggers: set[_Signature]
    window_start: float
    task: asyncio.Task[None] | None = None
    # The signature with which the session rejects every request, or None.
    rejection: _Signature | None = None
    # False although `rejection` is set if no new session could be opened for comparison.
    has_expired: bool = False


@dataclass
class ExpiryDetector:
    """`connect` opens a session and `discard` closes one. `on_expiry` receives (old, new)."""

    connect: Connect
    discard: Callable[[Session], None]
    on_expiry: Callable[[Session, Session], None]
    _diagnoses: WeakKeyDictionary[Session, _Diagnosis] = field(default_factory=WeakKeyDictionary)

    async def classify_failure(self, session: Session, failure: Failure) -> Failure:
        if not _should_probe(session, failure):
            return failure
        diagnosis = await self._get_diagnosis(session, failure)
        # After a 5xx or a disconnect, the server may have crashed while the tool ran.
        rejection = diagnosis.rejection
        if failure.fault is not Fault.ANSWERED or not (rejection and rejection.matches(failure)):
            return failure
        if diagnosis.has_expired:
            return messages.build_expiry_failure(session.transport.upstream)
        return replace(failure, reason=Reason.UNAVAILABLE, fault=Fault.ENDPOINT_FAILED)

    async def close(self) -> None:
        await cancel_tasks(entry.task for entry in list(self._diagnoses.values()) if entry.task)

    async def _get_diagnosis(self, session: Session, failure: Failure) -> _Diagnosis:
        """Concurrent failures share one diagnosis, which outlives a cancelled call."""
        now, trigger = asyncio.get_running_loop().time(), _get_signature(failure)
        diagnosis = self._diagnoses.get(session)
        if diagnosis is None or not _is_current(diagnosis, failure, now):
            if diagnosis and now - diagnosis.window_start < _DIAGNOSIS_WINDOW_SECONDS:
                diagnosis = _Diagnosis(diagnosis.triggers | {trigger}, diagnosis.window_start)
            else:
                diagnosis = _Diagnosis({trigger}, now)
            self._diagnoses[session] = diagnosis
            diagnosis.task = asyncio.create_task(self._run_probes(session, trigger, diagnosis))
        if diagnosis.task:
            await asyncio.wait([diagnosis.task])
        return diagnosis

    async def _run_probes(self, session: Session, trigger: _Signature, result: _Diagnosis) -> None:
        control = None
        try:
            # A ping is cheap, but some servers accept it in any session, and some in none.
            if session.transport.has_session and trigger.status not in (400, 404):
                async with asyncio.timeout(_PROBE_TIMEOUT_SECONDS):
                    if await session.ping() is None:
                        return
            method = "tools/list" if session.transport.has_session else ""
            rejection = await _send_probe(session, method)
            if rejection is None or rejection.fault not in _REJECTION_FAULTS:
                return
            control = await self.connect()
            if isinstance(control, Session) and await _is_rejected(control, method):
                # A server in a restart loop may have dropped the new session too.
                self.discard(control)
                control = await self.connect()
            if isinstance(control, Failure):
                if control.fault is not Fault.REFUSED:
                    result.rejection = _get_signature(rejection)
            elif signature := await _compare_sessions(session, control, method, rejection):
                result.rejection, result.has_expired = signature, True
                self.on_expiry(session, control)
        except TimeoutError:
            pass
        finally:
            result.task = None
            if isinstance(control, Session) and not result.has_expired:
                self.discard(control)


def _is_current(diagnosis: _Diagnosis, failure: Failure, now: float) -> bool:
    if diagnosis.task or diagnosis.has_expired:
        return True
    if diagnosis.rejection and failure.fault is Fault.ANSWERED:
        # Only the handshake failed, and it may succeed now.
        return False
    triggers = diagnosis.triggers
    is_skipped = _get_signature(failure) in triggers or len(triggers) >= _MAX_DIAGNOSES_PER_WINDOW
    return is_skipped and now - diagnosis.window_start < _DIAGNOSIS_WINDOW_SECONDS


def _should_probe(session: Session, failure: Failure) -> bool:
    """Returns whether `failure` could be caused by an expired session."""
    details, transport = failure.details or {}, session.transport
    if failure.fault not in _REJECTION_FAULTS or failure.result is not None:
        return False
    if transport.is_broken and not transport.per_request:
        # The stream has ended, so the next call opens a new session regardless.
        return False
    if not (transport.has_session or transport.has_cookies):
        # Only the protocol version can be out of date.
        return details.get("status_code") in (400, 404, 405, 406)
    if failure.fault is Fault.ANSWERED and "status_code" not in details:
        return details.get("code") not in (None, INVALID_PARAMS)
    return True


def _get_signature(failure: Failure) -> _Signature:
    """Equal for two responses with the same status, JSON-RPC code and error message."""
    details = failure.details or {}
    return _Signature(details.get("status_code"), details.get("code"), failure.message)


async def confirm_throttling(session: Session, failure: Failure) -> Failure:
    """If a probe also gets a 429, a rate limiter rejected the call and the tool did not run."""
    if failure.retry_after is None:
        with contextlib.suppress(TimeoutError):
            rejection = await _send_probe(session)
            if rejection and rejection.fault is Fault.THROTTLED and not rejection.may_have_run:
                return replace(failure, retry_after=0.0)
    return failure


async def _send_probe(
    session: Session, method: str = "", timeout: float = _PROBE_TIMEOUT_SECONDS
) -> Failure | None:
    """Returns None if `session` accepts requests. Raises `TimeoutError`."""
    async with asyncio.timeout(timeout):
        failure = await session.ping(method)
    # A server that lacks the method has still accepted the session.
    if failure and (failure.details or {}).get("code") == METHOD_NOT_FOUND:
        return None
    return failure


async def _is_rejected(control: Session, method: str) -> bool:
    return await _send_probe(control, method, control.transport.handshake_timeout) is not None


async def _compare_sessions(
    session: Session, control: Session, method: str, rejection: Failure
) -> _Signature | None:
    """Returns the rejection's signature if `session` rejects all probes and `control` none."""
    old, new = session.transport, control.transport
    if old.version == new.version and not (old.has_session or old.has_cookies or new.has_session):
        # The server cannot distinguish the requests of the two sessions.
        return None
    signature = _get_signature(rejection)
    for _ in range(_COMPARISON_ROUNDS):
        if await _is_rejected(control, method):
            return None
        if (next_rejection := await _send_probe(session, method)) is None:
            return None
        if not signature.matches(next_rejection):
            # The message may contain a request id or a timestamp.
            signature = signature._replace(message=None)
            if not signature.matches(next_rejection):
                return None
    return signature
