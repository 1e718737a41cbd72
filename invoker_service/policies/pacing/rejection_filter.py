"""Distinguishes a rate limit from rejections that occur at random, whatever the rate.

Pacing starts only when rejections are too frequent for the known random fraction (a CUSUM test).
If they then continue at a lower rate, a trial sends a few calls much faster, right after a
rejection. An exhausted quota rejects nearly all of them, and a random fault accepts most.
"""

import math

# Calls in a trial are sent at this multiple of the learned rate.
TRIAL_RATE_FACTOR = 6
_DEFAULT_FRACTION = 0.03
# The random fraction assumed after each consecutive trial that found no rate limit.
_RANDOM_FRACTIONS = (0.4, 0.6, 0.75)
# The log-likelihood ratio at which rejections count as a rate limit: three in a row, by default.
_THRESHOLD = 7.0
_RETENTION_SECONDS = 300.0
# A trial is a sequential test: a rejection scores -1, and the trial ends at either bound.
_TRIAL_ACCEPTANCE_SCORE = 1.5
_MIN_TRIAL_SCORE = -3.5
_MAX_TRIAL_SCORE = 4.5
# A quota's reset also turns rejections into acceptances, but only once.
_MIN_TRIAL_RECOVERIES = 3
_MAX_TRIAL_RUN = 50
# Where no trial is allowed, rejections count as random once irregular pauses lead by this many.
_MIN_IRREGULAR_LEAD = 3
_MAX_REJECTION_LEAD = 10


class RejectionFilter:
    def __init__(self) -> None:
        self._fraction, self._expires_at = _DEFAULT_FRACTION, -math.inf
        self._score, self._required_lead = 0.0, _MIN_IRREGULAR_LEAD
        self._break_even_count = 0
        self.reset_trials()

    def reset_trials(self) -> None:
        self._trial_score: float | None = None
        self._recovery_count = self._run_length = self._irregular_lead = 0
        self._contradiction_count, self._required_contradictions = 0, 1

    @property
    def is_in_trial(self) -> bool:
        return self._trial_score is not None

    def has_random_rejections(self, now: float) -> bool:
        return now < self._expires_at

    def record_rejection(self, now: float) -> bool:
        """Returns whether rejections are too frequent to be random."""
        fraction = self._fraction if self.has_random_rejections(now) else _DEFAULT_FRACTION
        # The alternative hypothesis halves the accepted fraction.
        self._score = min(_THRESHOLD, self._score + math.log((1 + fraction) / 2 / fraction))
        return self._score >= _THRESHOLD

    def record_acceptance(self) -> None:
        if self._score:
            self._score = max(0, self._score - math.log(2))

    def record_contradiction(self) -> None:
        self._contradiction_count += 1

    def record_pause(self, *, is_irregular: bool) -> None:
        """`is_irregular` means that a quota would not have asked for the pause."""
        self._irregular_lead = max(0, self._irregular_lead + (1 if is_irregular else -1))

    def update_pause_verdict(self, now: float, accepted_count: int) -> bool:
        """Replaces trials where a pause forbids them. True if rejections now count as random.

        `accepted_count` is the route's total. The verdict is revoked if most requests are rejected.
        """
        if self.has_random_rejections(now):
            self._break_even_count += 1
            if accepted_count < self._break_even_count:
                self._expires_at = -math.inf
                self._required_lead *= 2
            return False
        if is_random := self._irregular_lead >= self._required_lead:
            self._fraction = _RANDOM_FRACTIONS[0]
            self._break_even_count = accepted_count - _MAX_REJECTION_LEAD
            self._score, self._expires_at = 0, now + _RETENTION_SECONDS
        return is_random

    def try_start_trial(self, *, has_pause: bool) -> bool:
        """A trial during a requested pause needs more evidence."""
        if self._contradiction_count >= self._required_contradictions + has_pause:
            self._trial_score = self._recovery_count = self._run_length = 0
        return self.is_in_trial

    def record_trial_result(self, now: float, *, is_accepted: bool) -> bool:
        """Returns True if the trial has shown that rejections are random."""
        if self._trial_score is None:
            return False
        step = _TRIAL_ACCEPTANCE_SCORE if is_accepted else -1
        self._trial_score = min(_MAX_TRIAL_SCORE, self._trial_score + step)
        self._run_length = self._run_length + 1 if is_accepted else 0
        self._recovery_count += self._run_length == 1
        is_mixed = (
            self._recovery_count >= _MIN_TRIAL_RECOVERIES or self._run_length >= _MAX_TRIAL_RUN
        )
        if self._trial_score <= _MIN_TRIAL_SCORE:
            self._trial_score, self._contradiction_count = None, 0
            self._required_contradictions *= 2
        elif is_mixed and self._trial_score >= _MAX_TRIAL_SCORE:
            previous = self._fraction if self.has_random_rejections(now) else 0
            self._fraction = next((f for f in _RANDOM_FRACTIONS if f > previous), previous)
            self._score, self._expires_at = 0, now + _RETENTION_SECONDS
            return True
        return False
