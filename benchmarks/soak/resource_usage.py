"""Measures an idle process's resource usage, and detects growth."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import psutil

from benchmarks.soak.clients import Caller, CallRequest


class ResourceUsage(NamedTuple):
    memory_mib: float
    # Python's allocated blocks, which reveal a small leak much earlier than resident memory.
    blocks: float
    tasks: float
    descriptors: float
    children: float


# Pools keep some idle connections, and the allocator some idle pages.
MAX_GROWTH = ResourceUsage(memory_mib=8, blocks=10_000, tasks=5, descriptors=10, children=0)


async def read_resource_usage(caller: Caller, tool: str, pid: int) -> ResourceUsage:
    result = await caller.call(CallRequest(tool, {}, timeout=30))
    if result.reason != "ok":
        raise RuntimeError(f"{tool} failed: {result}")
    process = psutil.Process(pid)
    return ResourceUsage(
        memory_mib=process.memory_info().rss / 2**20,
        descriptors=process.num_fds(),
        children=len(process.children(recursive=True)),
        **result.value,
    )


def get_window_minimums(samples: Sequence[ResourceUsage]) -> tuple[ResourceUsage, ResourceUsage]:
    """Returns the minimums of the first and last thirds, which ignores transient connections."""
    window_size = max(1, len(samples) // 3)
    first_columns, last_columns = (
        zip(*window, strict=True) for window in (samples[:window_size], samples[-window_size:])
    )
    return ResourceUsage(*map(min, first_columns)), ResourceUsage(*map(min, last_columns))


def find_leaks(name: str, samples: Sequence[ResourceUsage]) -> Iterator[str]:
    columns = zip(ResourceUsage._fields, *get_window_minimums(samples), MAX_GROWTH, strict=True)
    for metric, initial_value, final_value, max_growth in columns:
        if final_value - initial_value > max_growth:
            yield f"{name}: {metric} grew from {initial_value:,.0f} to {final_value:,.0f}"
