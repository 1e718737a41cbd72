"""One scenario in detail: the state of the mesh and the upstream over time."""

import asyncio
from collections import Counter

from benchmarks.simulation.runner import run_scenario
from tests.support.simulation import get_time

_COLUMNS = ("time", "calls", "requests", "waiting", "in flight", "upstream", "limit")


def format_timeline(scenario, policy=None, row_count=40):
    """Calls, requests and outcomes are counts since the previous row. The rest are samples."""
    lines = [_format_row(_COLUMNS, "outcomes")]

    async def record_rows(simulation):
        started_at, previous = get_time(), (0, 0, Counter())
        while True:
            try:
                await asyncio.sleep(scenario.callers.duration / row_count)
            finally:
                totals = (
                    len(simulation.workload.calls),
                    len(simulation.mesh.requests),
                    simulation.outcomes.copy(),
                )
                *counts, outcomes = (new - old for new, old in zip(totals, previous, strict=True))
                previous, samples = totals, _sample_state(simulation)
                if any(counts) or outcomes:
                    cells = (f"{get_time() - started_at:.4g}", *counts, *samples)
                    lines.append(_format_row(cells, format_outcomes(outcomes)))

    run_scenario(scenario, policy, record_rows)
    return "\n".join(lines)


def format_outcomes(outcomes):
    return ", ".join(f"{count} {label}" for label, count in outcomes.most_common())


def _sample_state(simulation):
    mesh = simulation.mesh
    endpoints = mesh.service.snapshot.upstreams["u"].endpoints
    return (
        len(simulation.workload.calls) - simulation.outcomes.total() - mesh.in_flight,
        mesh.in_flight,
        "/".join(str(server.job_count) for server in simulation.upstream.servers.values()),
        "/".join(str(endpoint.semaphore.size) for endpoint in endpoints),
    )


def _format_row(cells, outcomes):
    return " ".join(f"{cell:>9}" for cell in cells) + f"  {outcomes}"
