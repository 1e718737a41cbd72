"""An upstream at run time. Its endpoints, breakers and budget outlive changes to its config."""

from bisect import bisect_left
from collections.abc import Callable, Sequence
from functools import cached_property
from weakref import WeakSet, WeakValueDictionary

from msgspec.structs import replace

from invoker_service.backends.base import Backend
from invoker_service.context import CallContext, Clock
from invoker_service.policies.adaptive.controller import ConcurrencyController
from invoker_service.policies.breaker import Breaker
from invoker_service.policies.ejection.outlier_detector import OutlierDetector
from invoker_service.policies.fair_semaphore import FairSemaphore
from invoker_service.policies.health_probe import HealthProbe
from invoker_service.policies.permit_reserve import PermitReserve
from invoker_service.policies.recovery_queue import RecoveryQueue
from invoker_service.policies.retry_budget import RetryBudget
from invoker_service.policies.route import InFlightCounter, Route
from invoker_service.policies.state_tracker import StateTracker
from mesh_core.encoding.jsonio import JsonObject
from mesh_core.model.outcome import Failure
from mesh_core.model.policy import DEFAULT_MAX_CONCURRENCY, BreakerPolicy, Policy
from mesh_core.model.status import LATENCY_BOUNDS
from mesh_core.model.upstream import Manifest, UpstreamSpec
from mesh_core.secrets.redaction import strip_url_credentials


class Endpoint:
    def __init__(self, address: str, open_backend: Callable[[], Backend], clock: Clock) -> None:
        self.address = address
        self.label = strip_url_credentials(address)
        self.load = InFlightCounter()
        self.breaker = Breaker(BreakerPolicy(), clock)
        self.probe = HealthProbe(self._send_probe, self._on_probe_result, clock)
        # None once `max_concurrency` is set, and for an in-process tool.
        self.concurrency: ConcurrencyController | None = None
        self.semaphore = FairSemaphore(DEFAULT_MAX_CONCURRENCY, PermitReserve())
        self._clock = clock
        # Per-tool state. An entry is retained as long as a `PolicyChain` references it.
        self.tool_breakers: WeakValueDictionary[str, Breaker] = WeakValueDictionary()
        self.tool_semaphores: WeakValueDictionary[str, FairSemaphore] = WeakValueDictionary()
        self.routes: WeakSet[Route] = WeakSet()
        self.opened_backend: Backend | None = None
        # The MCP tool definitions last listed, by name. None before the first discovery.
        self.tool_definitions: dict[str, JsonObject] | None = None
        self._open_backend = open_backend

    @property
    def backend(self) -> Backend:
        """Opened on first use, so that listing tools imports no client library."""
        self.opened_backend = self.opened_backend or self._open_backend()
        return self.opened_backend

    def set_max_concurrency(self, size: int | None) -> None:
        """None selects a learned limit. Calls in flight keep their permits."""
        if size is None:
            self.concurrency = self.concurrency or ConcurrencyController(
                self.semaphore, self._clock
            )
        else:
            if self.concurrency:
                self.concurrency.detach()
            self.concurrency, self.semaphore.size = None, size

    async def _send_probe(self, tenant: str) -> Failure | None:
        return await self.backend.probe(tenant)

    def _on_probe_result(self, outage: Failure | None) -> None:
        if outage is None:
            for breaker in (self.breaker, *self.tool_breakers.values()):
                breaker.close()
        elif self.probe.is_reached and self.breaker.policy.failures is None:
            self.breaker.open(outage.message)


class Upstream:
    def __init__(self, spec: UpstreamSpec, clock: Clock) -> None:
        self.spec = spec
        self.manifest: Manifest | None = None
        # Replaced as a whole on a change, so that an identity check detects changes.
        self.endpoints: tuple[Endpoint, ...] = ()
        self.budget = RetryBudget()
        self.outlier_detector = OutlierDetector(clock)
        self.recovery_queue = RecoveryQueue()
        # When a tunnel agent's last endpoint was removed. None if it has never had one.
        self.offline_since: float | None = None
        self._clock = clock
        self._was_agent_reached = False
        self.caller_state = StateTracker(spec.name, clock)
        # The last discovery error: empty after a success, None before the first attempt.
        self.discovery_error: str | None = None
        self.call_count = self.failure_count = 0

    @cached_property
    def latency_counts(self) -> list[int]:
        return [0] * (len(LATENCY_BOUNDS) + 1)

    @property
    def needs_discovery(self) -> bool:
        return self.manifest is None or self.manifest.source != self.spec.source

    @property
    def should_discover(self) -> bool:
        """False for a stdio subprocess with a complete manifest, to avoid starting it."""
        is_complete = self.manifest is not None and not self.manifest.interrupted
        return self.needs_discovery or not (self.spec.command and is_complete)

    @property
    def has_completions(self) -> bool:
        return self.manifest is not None and "completions" in self.manifest.capabilities

    def was_reached(self) -> bool:
        """Whether an endpoint has responded. A tunnel agent's endpoints change as it reconnects."""
        return self._was_agent_reached or any(each.probe.is_reached for each in self.endpoints)

    def mark_reached(self) -> None:
        """Makes calls wait for a recovery as if an endpoint had responded to this process."""
        for endpoint in self.endpoints:
            endpoint.probe.is_reached = True

    def requires_affinity(self, caller: str) -> bool:
        """Whether `caller` must be routed to one invoker, because its state may be stored there."""
        spec, manifest = self.spec, self.manifest
        if spec.stateful or spec.kind in ("stdio", "sse") or self.caller_state.is_tracked(caller):
            return True
        # An upstream implied by a tool config has no manifest, so it may issue session ids.
        return spec.kind == "http" and (manifest is None or manifest.has_sessions)

    def check_state(self, address: str, context: CallContext, session_id: str) -> Failure | None:
        """See `BackendContext.check_state`. Replicas are interchangeable unless stateful."""
        stateful = self.spec.stateful
        if not stateful and len(self.endpoints) > 1:
            return None
        state_owner = session_id or (address if stateful else "")
        return self.caller_state.check_call(context, state_owner, stateful=stateful)

    def record_call(self, seconds: float, *, failed: bool) -> None:
        self.call_count += 1
        self.failure_count += failed
        self.latency_counts[bisect_left(LATENCY_BOUNDS, seconds)] += 1

    def configure(
        self, spec: UpstreamSpec, addresses: Sequence[str], create: Callable[[str], Endpoint]
    ) -> list[Endpoint]:
        """Applies `spec`, reusing unchanged endpoints. Returns the removed endpoints."""
        old_endpoints = self.endpoints
        is_unchanged = _get_connection_settings(spec) == _get_connection_settings(self.spec)
        reusable = {endpoint.address: endpoint for endpoint in old_endpoints if is_unchanged}
        self._was_agent_reached = bool(spec.owner) and self.was_reached()
        # New credentials replace the endpoints, but their URLs are still known to be valid.
        is_same_server = spec.urls and spec.ca_file == self.spec.ca_file
        reached = {e.address for e in old_endpoints if is_same_server and e.probe.is_reached}
        if old_endpoints and not addresses:
            self.offline_since = self._clock()
        self.spec = spec
        new = tuple(reusable.get(each) or create(each) for each in dict.fromkeys(addresses))
        for endpoint in new:
            endpoint.probe.is_reached |= endpoint.address in reached
            endpoint.breaker.policy = spec.policy.breaker or BreakerPolicy()
            endpoint.set_max_concurrency(spec.policy.max_concurrency)
        if new != old_endpoints:
            self.endpoints = new
        return [endpoint for endpoint in old_endpoints if endpoint not in new]


def _get_connection_settings(spec: UpstreamSpec) -> tuple[object, ...]:
    base = replace(spec, policy=Policy(), tools={}, prefix=None, only=None, stateful=False)
    return tuple(getattr(base, name) for name in base.__struct_fields__ if name != "urls")
