"""Drives pybreaker with outcomes, since it only observes synchronous calls."""

from collections.abc import Callable
from contextlib import suppress
from typing import cast

from pybreaker import CircuitBreaker, CircuitBreakerListener, CircuitBreakerState

from mesh_core.model.status import BreakerState

# Disables pybreaker's own transition to half-open, which reads the wall clock.
_RESET_TIMEOUT_SECONDS = 100 * 365 * 24 * 3600


class _AttemptError(Exception):
    """Represents a failed attempt."""


class BreakerStateMachine(CircuitBreakerListener):
    """Counts failures, opens at the threshold, and calls `on_change` on every transition."""

    def __init__(self, on_change: Callable[[BreakerState], None]) -> None:
        self._on_change = on_change
        self.breaker = CircuitBreaker(
            reset_timeout=_RESET_TIMEOUT_SECONDS, listeners=[self], throw_new_error_on_trip=False
        )

    def state_change(self, cb: object, old_state: object, new_state: CircuitBreakerState) -> None:
        self._on_change(cast(BreakerState, new_state.name))

    def report_success(self) -> None:
        self.breaker.call(lambda: None)

    def report_failure(self, threshold: int) -> None:
        self.breaker.fail_max = threshold
        with suppress(_AttemptError):
            self.breaker.call(_raise_attempt_error)


def _raise_attempt_error() -> None:
    raise _AttemptError
