"""The calls of a scenario. The nth call is the same under every policy, which reduces variance."""

import asyncio
import math
from random import Random
from typing import NamedTuple

from mesh_core.model.outcome import Success
from mesh_core.model.principal import Principal, Role


def _draw_lognormal(random, sigma):
    return random.lognormvariate(-(sigma**2) / 2, sigma)


# Each has a mean of 1.
LATENCY_DISTRIBUTIONS = {
    "constant": lambda random: random.uniform(0.98, 1.02),
    "narrow": lambda random: _draw_lognormal(random, 0.25),
    "exponential": lambda random: random.expovariate(),
    "lognormal": lambda random: _draw_lognormal(random, 1.1),
    "pareto": lambda random: random.paretovariate(1.8) * 0.8 / 1.8,
    # Like a cache with 70% hits.
    "bimodal": lambda random: (
        (0.1 if random.random() < 0.7 else 3.1) * _draw_lognormal(random, 0.2)
    ),
}


class PlannedCall(NamedTuple):
    index: int
    tool: str
    principal: Principal
    work: float  # seconds of processor time


class Workload:
    """Passes each `PlannedCall` to `send_call`, an async function that returns its outcome."""

    def __init__(self, scenario, send_call):
        self.calls = []
        self._scenario, self._callers, self._send_call = scenario, scenario.callers, send_call
        self._random = Random(f"calls {scenario.seed}")
        names = [f"caller-{index}" for index in range(self._callers.principal_count)]
        self._principals = [Principal(name, Role.CALLER, id=name) for name in names]
        self._principal_weights = [1 / rank for rank in range(1, len(names) + 1)]
        self._tool_weights = [tool.share for tool in scenario.tools]

    async def run(self):
        """Returns after every call has ended."""
        loop = asyncio.get_running_loop()
        started_at = loop.time()
        async with asyncio.TaskGroup() as tasks:
            for index in range(self._callers.worker_count):
                tasks.create_task(self._run_worker(index, started_at + self._callers.duration))
            for arrival_time in self._list_arrival_times():
                if (delay := started_at + arrival_time - loop.time()) > 0:
                    await asyncio.sleep(delay)
                tasks.create_task(self._send_call(self._plan_call()))

    def _list_arrival_times(self):
        callers, random = self._callers, Random(f"arrivals {self._scenario.seed}")
        count = math.ceil(callers.rate * callers.duration)
        steady_times = sorted(random.uniform(0, callers.duration) for _ in range(count))
        return steady_times + [at for at in callers.burst_times for _ in range(callers.burst_size)]

    async def _run_worker(self, index, end_time):
        loop, random = asyncio.get_running_loop(), Random(f"worker {self._scenario.seed} {index}")
        principal = self._principals[index % len(self._principals)]
        while loop.time() < end_time:
            outcome = await self._send_call(self._plan_call(principal))
            # Without a back-off, a worker whose calls fail immediately would loop without bound.
            back_off = 0 if isinstance(outcome, Success) else self._scenario.latency
            await asyncio.sleep(random.uniform(0.5, 1.5) * (self._callers.think_time + back_off))

    def _plan_call(self, principal=None):
        random, scenario = self._random, self._scenario
        [tool] = random.choices(scenario.tools, self._tool_weights)
        principal = principal or random.choices(self._principals, self._principal_weights)[0]
        work = tool.latency * LATENCY_DISTRIBUTIONS[scenario.tail](random)
        self.calls.append(call := PlannedCall(len(self.calls), tool.name, principal, work))
        return call
