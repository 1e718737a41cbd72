"""A scenario's upstream: its replicas, quota, random failures and outage."""

import asyncio
import math
from collections import Counter
from random import Random

from benchmarks.simulation.quotas import QuotaEnforcer
from benchmarks.simulation.server import Server
from invoker_service.backends.http import build_status_failure
from invoker_service.backends.quota_headers import report_quota
from mesh_core.model.outcome import Failure, Fault, Reason
from tests.support.simulation import OK, TOOL_ERROR, UNREACHABLE, get_time, hang_forever

DROPPED = Failure(Reason.UNAVAILABLE, "The connection was closed.", Fault.ENDPOINT_FAILED)
SLOW_REPLICA_FACTOR = 10


class Upstream:
    def __init__(self, scenario):
        self.servers = {
            endpoint: Server(
                scenario.capacity,
                queues=scenario.overload != "thrash",
                thrash_exponent=scenario.thrash_exponent,
                ignores_cancellation=scenario.ignores_cancellation,
            )
            for endpoint in "abc"[: scenario.replica_count]
        }
        # By call index. An execution is a request that passed every admission check.
        self.execution_counts = Counter()
        self._scenario, self._started_at = scenario, get_time()
        self._quota = scenario.quota and QuotaEnforcer(scenario.quota)
        self._rejection_status = {"reject 503": 503, "reject 429": 429}.get(scenario.overload)
        self._fault_modes = {}
        loop = asyncio.get_running_loop()
        if change := scenario.capacity_change:
            for server in self.servers.values():
                loop.call_later(change.at, server.set_capacity, change.capacity)
        if outage := scenario.outage:
            if outage.start:
                loop.call_later(outage.start, self._start_outage)
            else:
                self._start_outage()
            if math.isfinite(outage.duration):
                loop.call_later(outage.start + outage.duration, self._fault_modes.clear)

    async def handle_request(self, endpoint, call):
        mode = self._fault_modes.get(endpoint)
        if mode and mode != "slow":
            return await self._respond_with_fault(mode)
        # Like a middleware, the quota sets its headers on admission, so they age with the latency.
        now = get_time() - self._started_at
        status, headers = self._quota.admit_request(now) if self._quota else (200, {})
        server = self.servers[endpoint]
        if status == 200 and self._rejection_status and server.job_count >= server.capacity:
            status = self._rejection_status
        if status == 200:
            self.execution_counts[call.index] += 1
            status = self._scenario.failure_status if self._should_fail(call) else 200
        if status != 200:
            return await self._respond_with_status(status, headers)
        if not await server.run_job(call.work * (SLOW_REPLICA_FACTOR if mode else 1)):
            return DROPPED
        report_quota(headers)
        return OK

    async def handle_probe(self, endpoint):
        """A probe runs no tool, so it detects neither overload nor a tool's failures."""
        if (mode := self._fault_modes.get(endpoint)) in ("refused", "503", "401", "404", "hang"):
            return await self._respond_with_fault(mode)
        await asyncio.sleep(self._scenario.network_latency)
        return None

    def _start_outage(self):
        outage = self._scenario.outage
        for endpoint in list(self.servers)[: outage.replica_count]:
            self._fault_modes[endpoint] = outage.mode
            if outage.mode in ("refused", "503"):
                self.servers[endpoint].drop_jobs()

    def _should_fail(self, call):
        """The nth execution of a call has the same result under every policy."""
        if not (rate := self._scenario.failure_rate):
            return False
        key = f"{self._scenario.seed} {call.index} {self.execution_counts[call.index]}"
        return Random(key).random() < rate

    async def _respond_with_fault(self, mode):
        if mode.isdigit():
            return await self._respond_with_status(int(mode), {})
        if mode == "hang":
            await hang_forever()
        await asyncio.sleep(self._scenario.network_latency)
        return UNREACHABLE if mode == "refused" else TOOL_ERROR

    async def _respond_with_status(self, status, headers):
        await asyncio.sleep(self._scenario.network_latency)
        report_quota(headers)
        return build_status_failure("u", status, headers)
