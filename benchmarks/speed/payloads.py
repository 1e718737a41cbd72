"""Measures the latency and peak memory of large results."""

import itertools
import re
from functools import partial
from pathlib import Path

from benchmarks.environment import Testbed
from benchmarks.large_results import RESULT_BUILDERS
from benchmarks.load import generate_load
from benchmarks.report import Row, measure_interleaved
from benchmarks.speed.probes import measure_latency, run_with_client

_RUN_SECONDS = 0.6


def run_benchmark(_testbed):
    for kind, megabytes in itertools.product(RESULT_BUILDERS, (1, 10)):
        # Start new processes, so that an earlier result's allocations are not measured.
        with Testbed() as testbed:
            yield from _compare_gateways(testbed, kind, megabytes)


def _compare_gateways(testbed, kind, megabytes):
    size, title = megabytes * 1_000_000, f"{kind.capitalize()}, {megabytes} MB"
    spec = {"name": "up", "url": testbed.start_upstream(module="benchmarks.large_results").url}
    meshes = {"`tu up`": testbed.start_mesh(spec), "three processes": testbed.start_cluster(spec)}
    proxy = testbed.start_proxy(spec)
    servers = meshes | {proxy.label: proxy}
    peaks = {name: PeakMemoryTracker(server) for name, server in servers.items()}
    fetch = partial(
        _measure_fetch_latency, kind=kind, size=size, expected=RESULT_BUILDERS[kind](size)
    )
    latencies = measure_interleaved(
        {name: partial(fetch, server) for name, server in servers.items()}
    )
    for name in meshes:
        yield Row(
            f"{title}: {name}",
            "ms",
            latencies[name],
            proxy.label,
            latencies[proxy.label],
            min_ratio=1,
        )
    max_growth = max(peaks[name].get_growth() for name in meshes) / size
    peer_result = (proxy.label, [peaks[proxy.label].get_growth() / size])
    yield Row(
        f"{title}: peak memory", "times result size", [max_growth], *peer_result, upper_bound=5
    )


def _measure_fetch_latency(server, kind, size, expected):
    """Returns the median latency of one caller, in ms."""

    async def run_load(client):
        async def fetch_result(_number):
            result = await client.call(server.prefix + kind, {"size": size})
            assert all(result[key] == value for key, value in expected.items())

        return await generate_load(fetch_result, 1, _RUN_SECONDS)

    return run_with_client(server, run_load).median * 1e3


class PeakMemoryTracker:
    """Tracks the largest peak RSS increase of a server's processes, relative to small calls."""

    def __init__(self, server):
        measure_latency(server, seconds=0.2)
        self._proc_directories = [Path(f"/proc/{process.pid}") for process in server.processes]
        for directory in self._proc_directories:
            (directory / "clear_refs").write_text("5")  # resets the kernel's high-water mark
        self._baseline_rss = self._read_status_field("VmRSS")

    def get_growth(self):
        return max(
            peak - rss
            for peak, rss in zip(self._read_status_field("VmHWM"), self._baseline_rss, strict=True)
        )

    def _read_status_field(self, key):
        texts = [(directory / "status").read_text() for directory in self._proc_directories]
        return [int(re.search(rf"{key}:\s+(\d+) kB", text)[1]) * 1024 for text in texts]
