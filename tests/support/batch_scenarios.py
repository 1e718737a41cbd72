"""A batch against a simulated API with a rate limit, random errors and one outage."""

import asyncio
from collections import Counter
from dataclasses import dataclass
from random import Random

from msgspec.structs import replace

from mesh_core.model.outcome import Failure, Fault, Reason
from tests.support.simulation import (
    HTTP_500,
    HTTP_503,
    OK,
    UNREACHABLE,
    SimulatedMesh,
    build_http_429,
    get_time,
)

RESET = Failure(Reason.UNAVAILABLE, "Connection reset.", Fault.ENDPOINT_FAILED)
HTTP_503_PAUSE = replace(HTTP_503, fault=Fault.THROTTLED, retry_after=2, may_have_run=True)
# What calls and probes get in each kind of outage.
OUTAGES = {
    "refused": (UNREACHABLE, UNREACHABLE),
    "503": (HTTP_503, HTTP_503),
    "503_behind_a_healthy_proxy": (HTTP_503, None),
    "503_with_retry_after": (HTTP_503_PAUSE, None),
    "resets": (RESET, RESET),
    "hangs": (RESET, RESET),
}
RATE_LIMITS = ("configured", "retry_after", "bare_429")


@dataclass
class BatchScenario:
    outage: str
    rate_limit: str = "retry_after"
    tool: str = "read"
    row_count: int = 1000
    worker_count: int = 32
    rate: float = 50
    error_rate: float = 0.1
    latency: float = 0.05
    outage_seconds: float = 60
    endpoints: str = "a"
    seed: int = 0

    async def run(self):
        """Returns each row's outcome."""
        self._random = Random(self.seed)
        self._rows_before_outage = self._random.randrange(5, self.row_count // 2)
        self._outage_start, self._window_counts = float("inf"), Counter()
        self.execution_counts, self.outage_request_times = Counter(), []
        is_configured = self.rate_limit == "configured"
        policy = {"rate_limit": {"per_second": self.rate}} if is_configured else {}
        self.mesh = SimulatedMesh(
            self._handle_request,
            probe=self._handle_probe,
            endpoints=self.endpoints,
            seed=self.seed,
            policy=policy,
        )
        indexes, outcomes = iter(range(self.row_count)), {}

        async def run_worker():
            for index in indexes:
                outcomes[index] = await self.mesh.call(
                    self.tool, arguments={"index": index}, waits_until_deadline=True
                )
                if len(outcomes) == self._rows_before_outage:
                    self._outage_start = get_time()

        await asyncio.gather(*(run_worker() for _ in range(self.worker_count)))
        return [outcomes[index] for index in range(self.row_count)]

    def get_excess_outage_requests(self):
        """Returns the most requests beyond one a second, at any time in the outage."""
        times = enumerate(self.outage_request_times, 1)
        return max((count - (at - self._outage_start) for count, at in times), default=0)

    async def _apply_outage(self, failure):
        remaining_seconds = self._outage_start + self.outage_seconds - get_time()
        if not 0 < remaining_seconds <= self.outage_seconds:
            return None
        if failure is not UNREACHABLE:
            self.outage_request_times.append(get_time())
        await asyncio.sleep(min(remaining_seconds, 20) if self.outage == "hangs" else 0.002)
        return failure

    async def _handle_probe(self, endpoint):
        return await self._apply_outage(OUTAGES[self.outage][1])

    async def _handle_request(self, request):
        if failure := await self._apply_outage(OUTAGES[self.outage][0]):
            return failure
        self._window_counts[window := int(get_time())] += 1
        if self._window_counts[window] > self.rate:
            await asyncio.sleep(0.002)
            return build_http_429(1 if self.rate_limit == "retry_after" else None)
        self.execution_counts[request.arguments["index"]] += 1
        await asyncio.sleep(self.latency * self._random.uniform(0.5, 1.5))
        if self._random.random() < self.error_rate:
            return self._random.choice((HTTP_500, HTTP_503, RESET))
        return OK
