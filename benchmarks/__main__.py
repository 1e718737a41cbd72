"""Runs the named benchmarks, or all of them. Exits with status 1 if a target is missed."""

import argparse
import os
import signal
import subprocess
import sys
import time

from benchmarks.environment import Testbed, compile_sources
from benchmarks.isolation import isolate_network
from benchmarks.peers import install_peers
from benchmarks.report import format_table, update_page
from benchmarks.speed import commands, gateway, interfaces, memory, payloads, scale, sdk
from tests.support.processes import ROOT

_SPEED_BENCHMARKS = {
    module.__name__.rpartition(".")[2]: module
    for module in (gateway, payloads, sdk, commands, scale, memory, interfaces)
}
_BENCHMARK_NAMES = [*_SPEED_BENCHMARKS, "chaos"]
_PAGE, _CHART = ROOT / "docs/performance.md", ROOT / "docs/images/performance.svg"


def main():
    parser = argparse.ArgumentParser("python -m benchmarks", description=__doc__)
    parser.add_argument("names", nargs="*", metavar="NAME", help=", ".join(_BENCHMARK_NAMES))
    parser.add_argument("--write", action="store_true", help="Write the results to the docs.")
    options = parser.parse_args()
    if unknown_names := [name for name in options.names if name not in _BENCHMARK_NAMES]:
        parser.error(
            f"unknown benchmark {unknown_names[0]!r}. Choose from: {', '.join(_BENCHMARK_NAMES)}"
        )
    install_peers()
    isolate_network()
    compile_sources()
    # Raise KeyboardInterrupt on SIGTERM, so that the servers are stopped.
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    results = [
        _run_chaos(options.write) if name == "chaos" else _run_speed_benchmark(name, options.write)
        for name in options.names or _BENCHMARK_NAMES
    ]
    sys.exit(0 if all(results) else 1)


def _run_speed_benchmark(name, write):
    print(f"\n## {name} (load average {os.getloadavg()[0]:.1f} at the start)\n", flush=True)
    start_time = time.monotonic()
    with Testbed() as testbed:
        rows = list(_SPEED_BENCHMARKS[name].run_benchmark(testbed))
    print(f"{format_table(rows)}\n\nThis took {time.monotonic() - start_time:.0f} s.", flush=True)
    if write:
        update_page(_PAGE, name, format_table(rows, include_targets=False))
        if name == "gateway":
            _CHART.write_text(gateway.render_chart(rows))
    return not any(row.misses_target for row in rows)


def _run_chaos(write):
    command = [sys.executable, "-m", "benchmarks.chaos", *(["--write"] if write else [])]
    return subprocess.run(command, cwd=ROOT).returncode == 0


main()
