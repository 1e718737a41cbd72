"""Measures the idle memory of `tu up`, and its growth under every kind of failing call."""

import sys
import time

import uvloop

from benchmarks.environment import PROGRAMS
from benchmarks.load import PROTOCOLS, McpClient, generate_load
from benchmarks.report import Row
from benchmarks.speed.probes import MIB, measure_throughput
from tests.support.processes import find_free_port

_WARM_UP_CALLS, _CALLS, _CALLERS = 50_000, 500_000, 64


def run_benchmark(testbed):
    spec = {"name": "up", "url": testbed.start_upstream().url}
    mesh, proxy = testbed.start_mesh(spec), testbed.start_proxy(spec)
    peer_result = (proxy.label, _measure_rss_after_use(proxy))
    yield Row(
        "Idle after use, in a new data directory",
        "MiB",
        _measure_rss_after_use(mesh),
        *peer_result,
        upper_bound=130,
    )
    mesh.service.stop()
    mesh.processes = [mesh.service.start().process]
    time.sleep(1)
    yield Row("Idle after a restart, before any MCP request", "MiB", [mesh.get_rss_bytes() / MIB])
    yield Row(
        "Idle after a restart and use",
        "MiB",
        _measure_rss_after_use(mesh),
        *peer_result,
        upper_bound=130,
    )
    baseline_command = (
        sys.executable,
        PROGRAMS / "library_baseline.py",
        find_free_port(),
        find_free_port(),
    )
    size = testbed.run_command(*baseline_command, env=testbed.create_home())
    yield Row("Dependencies only, without mesh code", "MiB", [int(size) / MIB])

    mesh = testbed.start_mesh({"name": "up", "url": testbed.start_upstream("--faults").url})
    growth, run = uvloop.run(_measure_growth(mesh))
    assert len(run.latencies) + len(run.failures) == _CALLS, "the load run timed out"
    failure_text = f"{len(run.failures) / _CALLS:.0%} of them failing"
    yield Row(f"Growth over {_CALLS:,} calls, {failure_text}", "MiB", [growth / MIB], upper_bound=1)


def _measure_rss_after_use(server):
    for protocol in PROTOCOLS:
        measure_throughput(server, protocol, 0.5)
    time.sleep(1)
    return [server.get_rss_bytes() / MIB]


async def _measure_growth(mesh):
    async with (
        McpClient(mesh.url, "legacy") as handshake_client,
        McpClient(mesh.url, "modern") as stateless_client,
    ):

        async def send_call(number):
            client = stateless_client if number % 2 else handshake_client
            match number % 101:
                case 0:
                    await _expect_rejection(client.call_for_text("up_echo", {"text": [number]}))
                case 1:
                    await _expect_rejection(client.call_for_text(f"up_missing_{number}", {}))
                case 2:
                    await client.echo("up_echo", number, {"toolmesh/timeout": 0.002})
                case kind:
                    await client.echo("up_echo_once" if kind < 30 else "up_echo", number)

        await generate_load(send_call, _CALLERS, calls=_WARM_UP_CALLS, allow_failures=True)
        initial_rss = mesh.get_rss_bytes()
        run = await generate_load(
            send_call, _CALLERS, seconds=600, calls=_CALLS, allow_failures=True
        )
        return mesh.get_rss_bytes() - initial_rss, run


async def _expect_rejection(call):
    """Propagates `CallFailedError`, and raises `AssertionError` if the call succeeds."""
    raise AssertionError(f"an invalid call succeeded: {await call}")
