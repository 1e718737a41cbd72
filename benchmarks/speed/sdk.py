"""Compares the Python API with ToolUniverse 1.5.7. Each sample runs in a new process."""

import sys
from functools import partial

from benchmarks.environment import PROGRAMS
from benchmarks.peers import REFERENCE_BIN
from benchmarks.report import Row, measure_interleaved
from tests.support.processes import TU

_PEER = "ToolUniverse"


def run_benchmark(testbed):
    spec = {"name": "up", "url": testbed.start_upstream("--era", "legacy").url}
    connected_env = testbed.create_home()
    testbed.run_command(TU, "connect", spec["url"], "--name", "up", env=connected_env)
    mesh_runner, peer_runner = (
        partial(_build_runner, testbed, sys.executable),
        partial(_build_runner, testbed, REFERENCE_BIN / "python"),
    )
    empty_env, peer_empty_env, peer_connected_env = (
        testbed.create_home(),
        testbed.create_home(),
        testbed.create_reference_home(spec),
    )
    remote_variants = {
        "embedded": mesh_runner(connected_env),
        "over gRPC": mesh_runner(testbed.start_mesh(spec).env),
    }
    startup_variants = {
        "no registry": mesh_runner(empty_env),
        "with a registry": mesh_runner(connected_env),
    }

    def compare_with_peer(title, unit, scale, variants, peer, arguments, min_ratio, rounds=5):
        variants = {
            name: partial(runner, *arguments) for name, runner in (variants | {_PEER: peer}).items()
        }
        results = {
            k: [sample * scale for sample in v]
            for k, v in measure_interleaved(variants, rounds).items()
        }
        peer_result = (_PEER, results.pop(_PEER))
        return [
            Row(f"{title}, {k}", unit, v, *peer_result, min_ratio=min_ratio)
            for k, v in results.items()
        ]

    peer = peer_runner(peer_connected_env)
    yield from compare_with_peer(
        "A connected tool", "ms", 1e3, remote_variants, peer, ("connected", 0.6), 20, 3
    )
    peer = peer_runner(peer_empty_env)
    local_variants = {"validated": mesh_runner(empty_env)}
    yield from compare_with_peer(
        "A local tool", "µs", 1e6, local_variants, peer, ("local", 0.3), 10, 3
    )
    yield from compare_with_peer(
        "Import to first result", "ms", 1e3, startup_variants, peer, ("first",), 4
    )
    peer = peer_runner(peer_connected_env)
    variants = {name: partial(runner, "batch", 5000) for name, runner in remote_variants.items()}
    results = measure_interleaved(variants | {_PEER: partial(peer, "batch", 64)}, 3)
    for name in remote_variants:
        yield Row(f"A batch on 32 workers, {name}", "calls/s", results[name], _PEER, results[_PEER])


def _build_runner(testbed, python, env):
    def run_script(*arguments):
        return float(
            testbed.run_command(python, PROGRAMS / "sdk_calls.py", *arguments, env=env).split()[-1]
        )

    return run_script
