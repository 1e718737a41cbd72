"""A small `tools/call` through each gateway. Client and upstream use one protocol version."""

from functools import partial
from statistics import median

from benchmarks.chart import Bar, render_bar_chart
from benchmarks.load import PROTOCOLS
from benchmarks.report import Row, format_number, measure_interleaved
from benchmarks.speed.probes import CALLERS, measure_latency, measure_throughput
from benchmarks.upstream import HANDSHAKE_VERSION, STATELESS_VERSION

_VERSIONS = {"legacy": HANDSHAKE_VERSION, "modern": STATELESS_VERSION}
_SINGLE_PROCESS, _THREE_PROCESSES = "`tu up`", "Three processes"


def run_benchmark(testbed):
    for protocol in PROTOCOLS:
        upstream = testbed.start_upstream("--era", protocol)
        spec = {"name": "up", "url": upstream.url}
        mesh, cluster, proxy = (
            testbed.start_mesh(spec),
            testbed.start_cluster(spec),
            testbed.start_proxy(spec, protocol=protocol),
        )
        # ToolUniverse 1.5.7 does not support the stateless protocol.
        baselines = [testbed.start_reference(spec), upstream] if protocol == "legacy" else []
        servers = [mesh, cluster, proxy, *baselines]
        for server in servers:
            measure_throughput(server, protocol, 0.3)
        for load, probe, unit, targets in (
            (f"{CALLERS} callers", measure_throughput, "calls/s", (5, 3)),
            ("1 caller", measure_latency, "ms", (2, 1)),
        ):
            results = measure_interleaved(
                {server.label: partial(probe, server, protocol) for server in servers}
            )
            case, peer_result = (
                f"{load}, {_VERSIONS[protocol]}",
                (proxy.label, results[proxy.label]),
            )
            yield Row(
                f"{_SINGLE_PROCESS}, {case}",
                unit,
                results[mesh.label],
                *peer_result,
                min_ratio=targets[0],
            )
            yield Row(
                f"{_THREE_PROCESSES}, {case}",
                unit,
                results[cluster.label],
                *peer_result,
                min_ratio=targets[1],
            )
            for baseline in baselines:
                mesh_samples = results[mesh.label]
                yield Row(
                    f"{_SINGLE_PROCESS}, {case}",
                    unit,
                    mesh_samples,
                    baseline.label,
                    results[baseline.label],
                )


def render_chart(rows):
    panels = {}
    for row in rows:
        topology, case = row.name.split(", ", 1)
        title = "Calls per second" if row.unit == "calls/s" else "Median latency"
        bars = panels.setdefault(f"{title}: {case}", {})
        mesh = f"Mesh, {topology.strip('`').lower()}"
        for label, samples in ((mesh, row.mesh_samples), (row.peer, row.peer_samples)):
            text = format_number(median(samples)) + (" ms" if row.unit == "ms" else "")
            bars[label] = Bar(label, median(samples), text, highlighted=label == mesh)
    sorted_panels = {
        title: sorted(bars.values(), key=lambda bar: bar.value, reverse=title.startswith("Calls"))
        for title, bars in panels.items()
    }
    return render_bar_chart(
        sorted_panels, "Throughput and latency of a tool call through each gateway"
    )
