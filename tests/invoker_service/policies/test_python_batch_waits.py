"""Calls with `waits_until_deadline` to a Python tool whose own dependency is down."""

import asyncio
import math
from random import Random

import pytest

from invoker_service.backends.base import LocalTool
from invoker_service.backends.python import PythonBackend, ToolImplementation
from invoker_service.service import InvokerService
from mesh_core.model.call import Call
from mesh_core.model.policy import DEFAULT_TIMEOUT
from mesh_core.model.principal import LOCAL
from tests.support.simulation import count_outcomes, get_time, use_fake_clock


class OutageTool(ToolImplementation):
    """Raises for `outage_seconds`, from its call number `outage_index`."""

    is_async = True

    def __init__(self, outage_index, outage_seconds):
        self.outage_index, self.outage_seconds = outage_index, outage_seconds
        self.call_count, self.outage_end = 0, -math.inf

    async def run(self, arguments, call, stream):
        if self.call_count == self.outage_index:
            self.outage_end = get_time() + self.outage_seconds
        self.call_count += 1
        is_down = get_time() < self.outage_end
        await asyncio.sleep(0.05)
        if is_down:
            raise ConnectionError("refused")


async def run_batch(tool, worker_count, *, waits=True, **settings):
    service = InvokerService(clock=get_time, wall_clock=get_time, random=Random(0))
    config = {"name": "t", "type": "OutageTool", "settings": settings}
    service.update_overlay(local=[LocalTool(config, PythonBackend(tool), blocking=False)])
    indexes, outcomes = iter(range(100)), []

    async def run_worker():
        for index in indexes:
            call = Call("t", {"index": index}, LOCAL, waits_until_deadline=waits)
            outcomes.append(await service.invoke(call))

    await asyncio.gather(*(run_worker() for _ in range(worker_count)))
    return count_outcomes(outcomes)


@pytest.mark.parametrize("outage_seconds", [3, 60])
@use_fake_clock
async def test_repeatable_calls_outlast_an_outage(outage_seconds):
    tool = OutageTool(20, outage_seconds)
    assert await run_batch(tool, 16, repeatable=True) == {"ok": 100}


@use_fake_clock
async def test_unrepeatable_calls_fail_only_if_they_were_sent():
    counts = await run_batch(tool := OutageTool(20, 3), 4)
    assert set(counts) == {"ok", "tool_error"} and counts["tool_error"] < 20
    assert tool.call_count == 100


@use_fake_clock
async def test_an_endless_outage_ends_at_the_default_timeout():
    start_time = get_time()
    assert (await run_batch(OutageTool(20, math.inf), 16, repeatable=True))["ok"] == 20
    assert get_time() - start_time == pytest.approx(DEFAULT_TIMEOUT, abs=10)


@pytest.mark.parametrize(("outage_index", "waits"), [(0, True), (20, False)])
@use_fake_clock
async def test_no_wait_outside_a_batch_or_before_the_first_success(outage_index, waits):
    start_time = get_time()
    await run_batch(OutageTool(outage_index, math.inf), 16, waits=waits, repeatable=True)
    assert get_time() - start_time < 5
