"""The parameters of one simulated upstream and its callers. Durations are in seconds."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Quota:
    """At most `limit` requests per `window`, over all replicas."""

    algorithm: str  # a key of `quotas.LIMITERS`
    limit: int
    window: float
    signal: str  # one of `quotas.SIGNALS`

    @property
    def rate(self):
        return self.limit / self.window


@dataclass(frozen=True)
class Outage:
    """The first `replica_count` replicas drop their requests at `start`, and fail new ones."""

    mode: str  # "refused", "503", "500", "401", "404", "isError", "hang" or "slow"
    replica_count: int
    start: float
    duration: float


@dataclass(frozen=True)
class CapacityChange:
    at: float
    capacity: int


@dataclass(frozen=True)
class Tool:
    name: str
    share: float  # of the calls
    latency: float  # the mean, below capacity


@dataclass(frozen=True)
class Callers:
    pattern: str  # "bursts", "steady" (Poisson arrivals) or "closed loop"
    load: float  # the mean call rate, as a multiple of the rate that the upstream can serve
    duration: float  # no call starts later
    timeout: float
    principal_count: int = 1
    rate: float = 0.0  # calls per second, if steady
    burst_size: int = 0
    burst_times: tuple[float, ...] = ()
    worker_count: int = 0  # in a closed loop
    think_time: float = 0.0  # the mean delay between a worker's calls


@dataclass(frozen=True)
class Scenario:
    seed: int
    replica_count: int
    capacity: int  # concurrent requests per replica
    overload: str  # "queue", "thrash", "reject 503" or "reject 429"
    tools: tuple[Tool, ...]
    callers: Callers
    tail: str = "constant"  # a key of `workload.LATENCY_DISTRIBUTIONS`
    network_latency: float = 0.001  # the latency of a rejection or a health probe
    thrash_exponent: float = 0.0
    ignores_cancellation: bool = False
    failure_rate: float = 0.0
    failure_status: int = 503
    quota: Quota | None = None
    outage: Outage | None = None
    capacity_change: CapacityChange | None = None

    @property
    def latency(self):
        return sum(tool.share * tool.latency for tool in self.tools)

    @property
    def capacities(self):
        change = self.capacity_change
        return (self.capacity, change.capacity) if change else (self.capacity,)

    @property
    def has_broken_replica(self):
        return bool(self.outage) and self.outage.replica_count < self.replica_count

    def list_features(self):
        """Returns the labels by which the report groups scenarios."""
        capacity, latency, change = max(self.capacities), self.latency, self.capacity_change
        conditions = {
            "capacity: 2 to 8": capacity <= 8,
            "capacity: 9 to 64": 8 < capacity <= 64,
            "capacity: above 64": capacity > 64,
            "capacity: falls midway": change and change.capacity < self.capacity,
            "capacity: rises midway": change and change.capacity > self.capacity,
            "latency: under 0.1 s": latency < 0.1,
            "latency: 0.1 to 3 s": 0.1 <= latency < 3,
            "latency: above 3 s": latency >= 3,
            "latency: heavy tail": self.tail in ("lognormal", "pareto", "bimodal"),
            f"overload: {self.overload}": True,
            "overload: ignores cancellation": self.ignores_cancellation,
            f"callers: {self.callers.pattern}": True,
            "callers: several principals": self.callers.principal_count > 1,
            "tools: several": len(self.tools) > 1,
            "tools: not repeatable": any(tool.name == "write" for tool in self.tools),
            "fault: random failures": self.failure_rate,
            "fault: outage": self.outage and not self.has_broken_replica,
            "fault: broken replica": self.has_broken_replica,
            f"quota: {self.quota and self.quota.signal}": self.quota,
        }
        return [label for label, applies in conditions.items() if applies]

    def describe(self):
        """Returns the parameters on one line."""
        return "; ".join([*self._describe_upstream(), *self._describe_callers()])

    def _describe_upstream(self):
        replicas = f"{self.replica_count} replicas of " if self.replica_count > 1 else ""
        yield f"{replicas}capacity {self.capacity}"
        if change := self.capacity_change:
            yield f"capacity {change.capacity} from {change.at:.3g} s"
        yield self.overload + (f" {self.thrash_exponent:.2f}" if self.overload == "thrash" else "")
        if self.ignores_cancellation:
            yield "ignores cancellation"
        yield f"{self.tail} " + ", ".join(f"{t.name} {t.latency:.3g} s" for t in self.tools)
        if self.failure_rate:
            yield f"{self.failure_rate:.0%} fail with {self.failure_status}"
        if quota := self.quota:
            yield f"{quota.algorithm} of {quota.limit} per {quota.window:g} s, {quota.signal}"
        if outage := self.outage:
            subject = "one replica" if self.has_broken_replica else "outage"
            yield f"{subject} {outage.mode} from {outage.start:.3g} s for {outage.duration:.3g} s"

    def _describe_callers(self):
        callers = self.callers
        pattern = {
            "bursts": f"{len(callers.burst_times)} bursts of {callers.burst_size}",
            "steady": "steady",
            "closed loop": f"{callers.worker_count} workers",
        }[callers.pattern]
        yield f"{pattern} at {callers.load:.2g}x for {callers.duration:.4g} s"
        yield f"timeout {callers.timeout:.3g} s"
        if callers.principal_count > 1:
            yield f"{callers.principal_count} principals"
