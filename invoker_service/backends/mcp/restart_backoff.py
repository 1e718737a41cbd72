"""Limits how often a subprocess that fails repeatedly is started."""

import asyncio
import math

from invoker_service.backends.mcp.session import Connect, Session
from mesh_core.model.outcome import Failure, Fault
from mesh_core.runtime.backoff import compute_backoff

_INITIAL_DELAY_SECONDS = 0.1
# Below the interval of health probes, so that each of them starts the subprocess.
_MAX_DELAY_SECONDS = 0.75
# Once starts have failed for this long, the delay grows in proportion to the outage's duration.
_LONG_OUTAGE_SECONDS = 30.0
_MAX_LONG_OUTAGE_DELAY_SECONDS = 5.0
# A subprocess with this uptime counts as healthy, which resets the back-off.
_HEALTHY_UPTIME_SECONDS = 5.0


class RestartBackoff:
    def __init__(self) -> None:
        self._now = asyncio.get_running_loop().time
        self._start_count = 0
        self._next_start_at = self._failing_since = -math.inf
        self._failure: Failure | None = None

    def get_delay(self) -> float:
        """Returns the seconds for which `start` returns the last failure without a new attempt."""
        return max(0, self._next_start_at - self._now()) if self._failure else 0

    async def start(self, connect: Connect, *, has_crashed: bool) -> Session | Failure:
        """After a crash, sleeps for the back-off. After a failed start, returns that failure."""
        if self._failure and self.get_delay():
            return self._failure
        delay = self._next_start_at - self._now()
        if -delay > _HEALTHY_UPTIME_SECONDS + _MAX_DELAY_SECONDS or not (
            has_crashed or self._failure
        ):
            self._start_count = 0
        elif delay > 0:
            await asyncio.sleep(delay)
        result = await connect()
        self._record_start(result if isinstance(result, Failure) else None)
        return result

    def _record_start(self, failure: Failure | None) -> None:
        now = self._now()
        if not (self._failure and self._start_count):
            self._failing_since = now
        self._failure = failure if failure and failure.fault is Fault.UNREACHABLE else None
        delay = compute_backoff(self._start_count, _INITIAL_DELAY_SECONDS, _MAX_DELAY_SECONDS)
        if self._failure:
            delay *= max(1, (now - self._failing_since) / _LONG_OUTAGE_SECONDS)
        self._next_start_at = now + min(delay, _MAX_LONG_OUTAGE_DELAY_SECONDS)
        self._start_count += 1
