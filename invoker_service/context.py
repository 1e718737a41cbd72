"""The input of the pipeline's stages: an immutable request, its deadline and its statistics."""

import math
from collections.abc import Awaitable, Callable
from typing import NamedTuple

import msgspec

from invoker_service.suspension import CallHooks, Continuation, InputRound
from mesh_core.encoding.jsonio import JsonObject
from mesh_core.model.call import Call, Notice
from mesh_core.model.outcome import Outcome, Report

# A policy ends its wait this long before the deadline, so that the caller gets the cause.
DEADLINE_MARGIN_SECONDS = 0.02


class Deadline:
    """A call's expiry time. This base class never expires."""

    __slots__ = ()

    def get_expiry(self) -> float:
        """Returns the time at which the call is cancelled, on the pipeline's clock."""
        return math.inf

    def is_expired(self) -> bool:
        return False

    def has_timed_out(self) -> bool:
        """Whether the tool's `timeout` expired. A caller's earlier deadline does not count."""
        return False

    def on_progress(self) -> None: ...

    def extend(self, seconds: float) -> None:
        """Extends the tool's `timeout`, but not the caller's deadline."""

    def pause(self, input_round: InputRound) -> None:
        """Extends the deadline by the time until `input_round` ends."""


class KeepAliveNotice(Notice):
    """Progress of the invoker's own wait, which does not restart the default timeout."""

    __slots__ = ()


class CallSource(NamedTuple):
    """The properties of a call that its failure may be specific to."""

    caller: str
    tool: str
    arguments_hash: int
    # From the start of the arguments.
    words: frozenset[bytes]


class CallStats(msgspec.Struct):
    """Per-call statistics, read by reports, metrics and the audit log."""

    attempts: int = 0
    # Attempts that are in flight, or that ended without confirmation that the tool did not run.
    possible_executions: int = 0
    tried_addresses: tuple[str, ...] = ()
    endpoint: str = ""
    wait_seconds: float = 0.0
    # Parts of `wait_seconds`. `throttled_seconds` counts against `max_wait`.
    queued_seconds: float = 0.0
    throttled_seconds: float = 0.0
    recovery_seconds: float = 0.0
    # The time spent waiting for the caller's input, which is not part of `wait_seconds`.
    input_seconds: float = 0.0
    # The upstream requested input or a capability, so the outcome is specific to this caller.
    requested_input: bool = False
    # As in `Report`.
    concurrency_limit: int = 0
    learned_rate: float = 0.0
    ejected: tuple[str, ...] = ()
    # Whether the latest failed attempt exceeded the endpoint's learned concurrency.
    exceeded_capacity: bool = False
    # The breakers that have counted a failure of this call.
    counted_by: tuple[object, ...] = ()
    # Computed once a breaker needs it.
    source: CallSource | None = None
    progress: float = -math.inf
    cache: str = "off"
    # The age in seconds of the cache entry that was found, and its outcome if it has expired.
    age: float = 0.0
    stale_outcome: Outcome | None = None

    def merge(self, other: CallStats) -> None:
        """Adds the statistics of an execution that this call shared with others."""
        self.attempts += other.attempts
        self.possible_executions += other.possible_executions
        self.wait_seconds += other.wait_seconds
        self.queued_seconds += other.queued_seconds
        self.throttled_seconds += other.throttled_seconds
        self.recovery_seconds += other.recovery_seconds
        self.input_seconds += other.input_seconds
        self.requested_input |= other.requested_input
        self.endpoint, self.ejected = other.endpoint, other.ejected
        self.concurrency_limit, self.learned_rate = other.concurrency_limit, other.learned_rate
        if other.cache != "off":
            self.cache, self.age = other.cache, other.age
            self.stale_outcome = other.stale_outcome

    def to_report(self) -> Report:
        age = self.age if self.cache in ("hit", "stale") else 0.0
        waits = self.wait_seconds, self.queued_seconds, self.throttled_seconds
        limits = self.concurrency_limit, self.learned_rate, self.ejected
        return Report(
            self.attempts,
            self.endpoint,
            self.cache,
            age,
            *waits,
            self.recovery_seconds,
            *limits,
            self.possible_executions,
        )


class CallContext(msgspec.Struct, frozen=True):
    """A tool call, or a request for a resource, prompt or completion, in the pipeline."""

    call: Call
    # Validated and coerced.
    arguments: JsonObject
    # Selects the sessions, subprocesses and cache entries. Empty on a shared upstream.
    tenant: str
    # Whether the request is safe to retry.
    repeatable: bool = False
    # The arrival time, on the pipeline's clock.
    started_at: float = 0.0
    deadline: Deadline = Deadline()
    stats: CallStats = msgspec.field(default_factory=CallStats)
    # None for a call that ends with its request.
    hooks: CallHooks | None = None
    # Set on an attempt that continues an earlier one.
    continuation: Continuation | None = None

    @property
    def waits_until_deadline(self) -> bool:
        """As in `Call`. It becomes true when a running call becomes a task."""
        return self.call.waits_until_deadline or (self.hooks is not None and self.hooks.is_task)

    def extend_timeout(self, seconds: float) -> None:
        """Excludes `seconds` in a queue from the timeout of a batch's call or a task."""
        if self.waits_until_deadline and not self.continuation:
            self.deadline.extend(seconds)

    def publish_input_round(self, input_round: InputRound) -> None:
        if self.hooks:
            self.deadline.pause(input_round)
            self.hooks.on_input_round(input_round)

    def notify(self, notification: Notice) -> None:
        """Backends report progress and log messages here, on the event loop's thread."""
        if notification.kind == "progress":
            if not isinstance(notification, KeepAliveNotice):
                self.deadline.on_progress()
            if isinstance(progress := notification.params.get("progress"), int | float):
                # A retry restarts its progress count, but MCP requires progress to increase.
                is_resent = self.stats.attempts > 1 or self.stats.recovery_seconds
                if is_resent and progress <= self.stats.progress:
                    return
                self.stats.progress = progress
        if self.call.listener:
            self.call.listener(notification)


Handler = Callable[[CallContext], Awaitable[Outcome]]
Clock = Callable[[], float]
