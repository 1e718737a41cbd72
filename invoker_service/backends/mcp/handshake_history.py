"""Limits the requests that handshakes and expiry diagnoses send to a server that is down."""

import math

from invoker_service.backends.mcp.messages import STATELESS_VERSION
from invoker_service.context import Clock
from mesh_core.model.outcome import Failure, Fault

# During an outage, one handshake in this many tries both protocols: the server may have changed.
_FULL_HANDSHAKE_PERIOD = 8
# The delay before the next diagnosis, as a multiple of the outage's duration.
_DIAGNOSIS_BACKOFF_FACTOR = 5
_MAX_DIAGNOSIS_DELAY_SECONDS = 30.0


class HandshakeHistory:
    """One per endpoint. Only failures such as a 502, a 503 or a dropped connection count."""

    def __init__(self, clock: Clock) -> None:
        self._clock = clock
        self._version = STATELESS_VERSION
        self._failure_count = 0
        self._failing_since = self._next_diagnosis_at = -math.inf

    @property
    def expected_version(self) -> str:
        """The only version to try while the server is down, or empty for a full handshake."""
        is_full = self._failure_count < 2 or self._failure_count % _FULL_HANDSHAKE_PERIOD == 0
        return "" if is_full else self._version

    @property
    def is_diagnosis_due(self) -> bool:
        """False for a time after a failed handshake, which rules out an expired session."""
        return self._clock() >= self._next_diagnosis_at

    def record_success(self, version: str) -> None:
        self._version, self._failure_count, self._next_diagnosis_at = version, 0, -math.inf

    def record_failure(self, failure: Failure) -> None:
        if failure.fault is not Fault.ENDPOINT_FAILED:
            return
        now = self._clock()
        if not self._failure_count:
            self._failing_since = now
        self._failure_count += 1
        delay = _DIAGNOSIS_BACKOFF_FACTOR * max(1, now - self._failing_since)
        self._next_diagnosis_at = now + min(delay, _MAX_DIAGNOSIS_DELAY_SECONDS)
