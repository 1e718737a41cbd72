"""The policy config keys of an upstream, its per-tool overrides and a tool's `settings`.

Durations are in seconds. `None` means unset: the next layer or the default applies.
"""

from typing import Annotated, Any, Self

import msgspec
from msgspec import Meta

DEFAULT_TIMEOUT = 300.0
DEFAULT_MAX_WAIT = 30.0
DEFAULT_RECOVERY_TIMEOUT = 30.0
DEFAULT_INPUT_TIMEOUT = 600.0
DEFAULT_RETRIES = 6
DEFAULT_RETRY_BUDGET = 1.3
DEFAULT_BREAKER_FAILURES = 10
DEFAULT_MAX_CONCURRENCY = 64
# The part of a learned concurrency limit that no single caller or tool can use up.
RESERVED_PERMITS = 4

# The upper bound prevents infinite timer values.
Seconds = Annotated[float, Meta(ge=0, le=1e9)]
Positive = Annotated[float, Meta(gt=0, le=1e9)]
Count = Annotated[int, Meta(ge=1, le=1_000_000)]


class StrictStruct(msgspec.Struct, frozen=True, omit_defaults=True, forbid_unknown_fields=True):
    """A config section that rejects unknown keys."""


class BreakerPolicy(StrictStruct, frozen=True):
    # Unset, the threshold rises above `DEFAULT_BREAKER_FAILURES` with the usual failure rate.
    failures: Count | None = None
    cooldown: Positive = 1.0
    max_cooldown: Positive = 10.0


class RateLimit(StrictStruct, frozen=True):
    per_second: Positive
    burst: Count = 1
    group: str = ""


class CachePolicy(StrictStruct, frozen=True):
    ttl: Seconds = 300.0
    stale_if_error: Seconds = 0.0


class Policy(StrictStruct, frozen=True):
    timeout: Positive | None = None
    max_wait: Seconds | None = None
    recovery_timeout: Seconds | None = None
    attempt_timeout: Positive | None = None
    input_timeout: Positive | None = None
    retries: Annotated[int, Meta(ge=0, le=100)] | None = None
    retry_budget: Seconds | None = None
    repeatable: bool | None = None
    trust_read_only: bool | None = None
    breaker: BreakerPolicy | None = None
    rate_limit: RateLimit | None = None
    max_concurrency: Count | None = None
    cache: CachePolicy | bool | None = None
    hedge: Positive | bool | None = None
    # Each of these is enabled unless it is False.
    health_probes: bool | None = None
    caller_isolation: bool | None = None
    outlier_ejection: bool | None = None
    learn_rate_limits: bool | None = None
    await_tasks: bool | None = None

    @classmethod
    def from_settings(cls, settings: dict[str, Any]) -> Self:
        """Extracts the policy keys from a tool's `settings`, ignoring tool-specific keys."""
        values = {key: settings[key] for key in cls.__struct_fields__ if key in settings}
        return msgspec.convert(values, cls, strict=False)

    def merge_over(self, base: Policy) -> Policy:
        """Returns this policy with its unset fields taken from `base`."""
        overrides = {k: v for k, v in msgspec.structs.asdict(self).items() if v is not None}
        return msgspec.structs.replace(base, **overrides)


def apply_default[T](value: T | None, default: T) -> T:
    """Like `value or default`, for settings where 0 is a valid value."""
    return default if value is None else value
