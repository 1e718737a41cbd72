"""One invoker's view of the mesh's health."""

from typing import Literal

import msgspec

# Upper bounds, in seconds, of `UpstreamStatus.latency_counts`, which adds an overflow bucket.
LATENCY_BOUNDS = (0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 120)

BreakerState = Literal["closed", "open", "half-open"]
# `idle` until the upstream is first contacted.
Health = Literal["up", "degraded", "down", "idle"]


class LearnedRateLimit(msgspec.Struct, frozen=True):
    """A rate limit or a pause that an endpoint's responses have imposed."""

    # The upstream's name for the tool.
    tool: str
    # In calls per second. 0 if there is only a pause.
    rate: float
    # The remaining time for which no call is sent.
    pause_seconds: float


class EndpointStatus(msgspec.Struct, frozen=True):
    address: str
    breaker: BreakerState
    in_flight: int
    queued: int
    # The load balancer's estimate, in seconds.
    latency: float
    # Tools or categories whose own circuit breaker is open on this endpoint.
    open_tools: list[str]
    # Cleared by a successful call.
    last_error: str
    # The tail of the subprocess's stderr.
    stderr: str
    concurrency_limit: int = 0
    # `fixed`; `adaptive` while it grows with demand; `learned` once overload has been observed.
    concurrency_mode: str = ""
    # Tools whose calls go to other replicas, because they fail more often on this one.
    ejected_tools: list[str] = []
    learned_rate_limits: list[LearnedRateLimit] = []


class UpstreamStatus(msgspec.Struct, frozen=True):
    name: str
    transport: str
    health: Health
    tools: int
    endpoints: list[EndpointStatus]
    # Discovery errors, skipped tools, and configured names that match no tool.
    problems: list[str]
    # The number of retries currently available.
    retry_budget: float
    # Counts since this invoker started.
    calls: int
    failures: int
    latency_counts: list[int]
    # A code for why `health` is not `up`, or for failures that no later call has followed.
    cause: str = ""
    # The evidence for `cause`. For admins only, since it may quote a response.
    cause_detail: str = ""
    # Calls that are waiting for the upstream to recover.
    waiting_calls: int = 0


class FailedCall(msgspec.Struct, frozen=True):
    # Unix time.
    at: float
    tool: str
    upstream: str
    reason: str
    message: str


class Status(msgspec.Struct, frozen=True):
    """Mesh status. A non-admin principal receives only entries for tools that it can use."""

    version: str
    # Identifies the replica, since each counts only its own traffic.
    invoker: str
    revision: int
    total_tools: int
    categories: dict[str, int]
    # Tools hidden because an environment variable in their `required_api_keys` is not set.
    gated_tools_count: int
    upstreams: list[UpstreamStatus]
    # Errors of the tool configs that cannot be exposed.
    problems: list[str]
    recent_failures: list[FailedCall]
