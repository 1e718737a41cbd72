"""Limits retries in proportion to calls, so that retries do not amplify an overload."""

import math

# The tokens at the start, and the most that calls that have ended can leave to later ones.
INITIAL_TOKENS = 10
MAX_SAVED_TOKENS = 20


class RetryBudget:
    """One per upstream. Each call deposits tokens, and each retry or hedge withdraws one."""

    def __init__(self) -> None:
        self._balance = float(INITIAL_TOKENS)
        self.calls_in_flight = 0
        self._last_trial_at = -math.inf

    @property
    def available(self) -> float:
        return max(0, self._balance)

    def record_call_start(self, deposit: float) -> None:
        self.calls_in_flight += 1
        self._balance = min(
            self._balance + deposit, MAX_SAVED_TOKENS + deposit * self.calls_in_flight
        )

    def record_call_end(self) -> None:
        self.calls_in_flight -= 1

    def try_withdraw(self, *, is_prepaid: bool = False) -> bool:
        """`is_prepaid`: the call's own deposit covers this retry, even if others have spent it."""
        if self._balance < 1 and not is_prepaid:
            return False
        self._balance -= 1
        return True

    def try_withdraw_surplus(self) -> bool:
        return self._balance >= INITIAL_TOKENS + 1 and self.try_withdraw()

    def refund_retries(self, retry_count: int) -> None:
        """For retries that an outage consumed, so that the calls after it have a budget."""
        self._balance += retry_count

    def try_start_trial(self, now: float, interval: float, succeeded_at: float) -> bool:
        """Limits retries in an outage by time, since no new calls deposit tokens.

        `interval` does not apply if an attempt has succeeded since the latest trial.
        """
        if now < self._last_trial_at + interval and succeeded_at < self._last_trial_at:
            return False
        self._last_trial_at = now
        return True
