"""Probes a failing endpoint until it recovers, with a request that runs no tool."""

import asyncio
import logging
import math
from collections.abc import Awaitable, Callable
from contextvars import Context

from invoker_service.context import Clock
from mesh_core.model.outcome import ENDPOINT_FAULTS, Failure, Fault

log = logging.getLogger(__name__)

_FIRST_DELAY_SECONDS = 0.05
# An attempt to connect that fails this quickly is nearly free, and gets the shorter interval.
_MAX_REFUSAL_SECONDS = 0.05
_CONNECT_INTERVAL_SECONDS = 0.25
_REQUEST_INTERVAL_SECONDS = 1.0
# After this long, the interval grows in proportion to the outage's duration.
_BACKOFF_START_SECONDS = 30.0
_MAX_INTERVAL_SECONDS = 5.0
# The interval at which a waiting call checks an inconclusive probe. Each failure costs it a retry.
_TRIAL_SECONDS = 10.0


class HealthProbe:
    """`send` probes in a tenant's session. `on_change` receives an outage's cause, or None."""

    def __init__(
        self,
        send: Callable[[str], Awaitable[Failure | None]],
        on_change: Callable[[Failure | None], None],
        clock: Clock,
    ) -> None:
        self._send, self._on_change, self._clock = send, on_change, clock
        # Whether the endpoint has ever responded to this process.
        self.is_reached = False
        # When a call or a probe first failed to reach the endpoint. None while it is reachable.
        self.down_since: float | None = None
        # The latest probe's failure: an outage, or a rejected credential.
        self.failure: Failure | None = None
        # When a probe last succeeded after a failed one.
        self.recovered_at = -math.inf
        # Whether the latest call got a response from its tool.
        self._is_responding = False
        self._call_failed_at = -math.inf
        # None until a probe gets a valid response, or fails although calls get responses.
        self._is_reliable: bool | None = None
        self._tenant, self._is_enabled = "", True
        self._task: asyncio.Task[None] | None = None
        self._next_probe_at = -math.inf
        self._is_stopped = False

    @property
    def is_running(self) -> bool:
        return self._task is not None

    @property
    def needs_trial_call(self) -> bool:
        return self._is_inconclusive and self._clock() - self._call_failed_at > _TRIAL_SECONDS

    @property
    def _is_inconclusive(self) -> bool:
        """The endpoint may reject only probes, as a proxy with no route for `/` does."""
        has_failed = bool(self.failure and self.failure.fault is Fault.ENDPOINT_FAILED)
        return has_failed and self._is_reliable is None

    def start(self, tenant: str, *, is_enabled: bool = True) -> None:
        """Probes until one succeeds. If not `is_enabled`, each probe succeeds without a request."""
        self._tenant, self._is_enabled = tenant, is_enabled
        if self._task is None and not self._is_stopped:
            # An empty context keeps the probes out of the trace of the call that started them.
            self._task = asyncio.create_task(self._run_probes(), context=Context())

    def record_call_failure(self, fault: Fault) -> None:
        if fault in ENDPOINT_FAULTS:
            self._is_responding, self._call_failed_at = False, self._clock()
        if fault is Fault.UNREACHABLE and self.down_since is None:
            self.down_since = self._clock()

    def record_response(self, sent_at: float, *, is_success: bool) -> None:
        self.is_reached = self._is_responding = True
        if self._task is None:
            return
        if self.down_since is None:
            has_recovered = is_success and self.failure is not None
        else:
            # A server that is shutting down still completes the calls that it had accepted.
            has_recovered = sent_at > self.down_since
        if has_recovered:
            should_verify = self._is_inconclusive
            self._task.cancel()
            self._task = self.down_since = self.failure = None
            if should_verify:
                self.start(self._tenant)

    def stop(self) -> None:
        self._is_stopped = True
        if self._task:
            self._task.cancel()

    async def _run_probes(self) -> None:
        first_probe_at = self._clock()
        await asyncio.sleep(max(_FIRST_DELAY_SECONDS, self._next_probe_at - first_probe_at))
        while True:
            sent_at = self._clock()
            self._next_probe_at = sent_at + _REQUEST_INTERVAL_SECONDS
            if (failure := await self._send_probe()) is None:
                break
            is_refused = failure.is_connect_error and self._clock() - sent_at < _MAX_REFUSAL_SECONDS
            self._record_failure(failure, is_refused)
            interval = _CONNECT_INTERVAL_SECONDS if is_refused else _REQUEST_INTERVAL_SECONDS
            interval *= max(1, (sent_at - first_probe_at) / _BACKOFF_START_SECONDS)
            await asyncio.sleep(min(interval, _MAX_INTERVAL_SECONDS))
        if self.failure:
            self.recovered_at = self._clock()
            self._on_change(None)
        self._task = self.down_since = self.failure = None

    async def _send_probe(self) -> Failure | None:
        """Returns an outage or a rejected credential. An unreliable probe only tests connecting."""
        try:
            failure = await self._send(self._tenant) if self._is_enabled else None
        except Exception:
            log.exception("A health probe failed with an internal error.")
            return None
        if failure is None or failure.fault not in ENDPOINT_FAULTS:
            self._is_reliable = True
            return failure if failure and failure.error_type == "ToolAuthError" else None
        if failure.fault is Fault.ENDPOINT_FAILED and self._is_responding and not self.failure:
            self._is_reliable = bool(self._is_reliable)
            return None
        return failure if self._is_reliable is not False or failure.never_ran else None

    def _record_failure(self, failure: Failure, is_refused: bool) -> None:
        if failure.fault in ENDPOINT_FAULTS:
            self.down_since = self.down_since or self._clock()
            # A refusal is as cheap for a call, and a failed handshake may concern one caller.
            if not is_refused and (failure.is_connect_error or not failure.never_ran):
                self._on_change(failure)
        elif self.down_since is not None:
            self.down_since = None
            self._on_change(None)
        self.failure = failure
