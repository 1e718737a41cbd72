"""Exponential back-off."""

# Keeps the product within the range of a float, regardless of the number of failures.
_MAX_EXPONENT = 64


def compute_backoff(retry_index: int, initial: float, maximum: float) -> float:
    """Returns the delay in seconds before retry `retry_index`, from 0. Callers add any jitter."""
    return min(maximum, initial * 2.0 ** min(retry_index, _MAX_EXPONENT))
