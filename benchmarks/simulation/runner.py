"""Runs one scenario under one policy, on the real invoker and a fake clock."""

import asyncio
from collections import Counter
from dataclasses import dataclass, field

from benchmarks.simulation.upstream import Upstream
from benchmarks.simulation.workload import Workload
from tests.support.simulation import SimulatedMesh, get_outcome_label, get_time, use_fake_clock


@dataclass
class Result:
    outcomes: Counter = field(default_factory=Counter)  # by `Reason`, "ok" or "late"
    request_count: int = 0
    # Calls of the tool that is not repeatable, which the upstream executed more than once.
    duplicate_count: int = 0

    @property
    def score(self):
        """The number of calls that succeeded within their deadline."""
        return self.outcomes["ok"]

    @property
    def call_count(self):
        return self.outcomes.total()


class Simulation:
    def __init__(self, scenario, policy):
        self.scenario, self.outcomes = scenario, Counter()
        self.upstream, self.workload = Upstream(scenario), Workload(scenario, self._send_call)
        self.mesh = SimulatedMesh(
            self._handle_request,
            endpoints=list(self.upstream.servers),
            seed=scenario.seed,
            probe=self.upstream.handle_probe,
            policy=policy,
        )

    def get_result(self):
        counts = self.upstream.execution_counts
        duplicates = [c for c in self.workload.calls if c.tool == "write" and counts[c.index] > 1]
        return Result(self.outcomes.copy(), len(self.mesh.requests), len(duplicates))

    def _handle_request(self, request):
        call = self.workload.calls[request.arguments["index"]]
        return self.upstream.handle_request(request.endpoint, call)

    async def _send_call(self, call):
        timeout, started_at = self.scenario.callers.timeout, get_time()
        outcome = await self.mesh.call(
            call.tool, timeout=timeout, principal=call.principal, arguments={"index": call.index}
        )
        label = get_outcome_label(outcome)
        self.outcomes["late" if label == "ok" and get_time() > started_at + timeout else label] += 1
        return outcome


@use_fake_clock
async def run_scenario(scenario, policy=None, monitor=None):
    """Returns the `Result` under `policy`, an upstream's `policy` section, or else the defaults.

    `monitor` is an async function of the `Simulation`, which is cancelled after the last call.
    """
    simulation = Simulation(scenario, policy or {})
    monitor_task = monitor and asyncio.create_task(monitor(simulation))
    await simulation.workload.run()
    if monitor_task:
        monitor_task.cancel()
        await asyncio.wait([monitor_task])
        if not monitor_task.cancelled():
            monitor_task.result()
    return simulation.get_result()
