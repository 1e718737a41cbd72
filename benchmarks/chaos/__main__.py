"""Runs fault scenarios on the mesh and its peers. Exits with 1 if the mesh misses a target."""

import argparse
import contextlib
import signal
import sys
import time
import traceback
from concurrent.futures import ThreadPoolExecutor
from fnmatch import fnmatch
from pathlib import Path

from benchmarks.chaos import (
    failure_scenarios,
    healthy_scenarios,
    isolation_scenarios,
    outage_scenarios,
    overload_scenarios,
    replica_scenarios,
    status_scenarios,
    subprocess_scenarios,
)
from benchmarks.chaos.haproxy import find_haproxy
from benchmarks.chaos.harness import Trial
from benchmarks.chaos.scenario import FASTMCP, GATEWAYS, HAPROXY, MESH, Batch, ScenarioResult
from benchmarks.chart import Bar, render_bar_chart
from benchmarks.environment import compile_sources
from benchmarks.isolation import isolate_network
from benchmarks.peers import install_proxy
from benchmarks.report import update_page
from tests.support.processes import ROOT

SCENARIOS = {
    scenario.name: scenario
    for module in (
        outage_scenarios,
        overload_scenarios,
        failure_scenarios,
        replica_scenarios,
        isolation_scenarios,
        subprocess_scenarios,
        status_scenarios,
        healthy_scenarios,
    )
    for scenario in module.SCENARIOS
}
_PEER_OPTIONS = {"fastmcp": FASTMCP, "haproxy": HAPROXY}
_BATCHES_DURING_BACKGROUND = (Batch.RECOVERY, Batch.OVERLOAD)
_BATCHES_AFTER_BACKGROUND = (Batch.ISOLATION, Batch.BURSTS, Batch.RANDOM_FAILURES, Batch.THROUGHPUT)
_NOT_APPLICABLE = ScenarioResult("", "", False, "n/a")


class Runner(contextlib.ExitStack):
    """Runs trials in batches. The exit stops the processes of any that are still running."""

    def __init__(self, scenarios, gateways):
        super().__init__()
        self._scenarios, self._gateways = scenarios, gateways
        self._start_time = time.monotonic()
        # By scenario name and gateway.
        self.results = {}

    def run_all(self):
        background_trials = self._start_trials(self._select_scenarios(Batch.BACKGROUND), GATEWAYS)
        for batch in _BATCHES_DURING_BACKGROUND:
            self._run_batch(batch)
        self._collect_results(background_trials)
        for batch in _BATCHES_AFTER_BACKGROUND:
            self._run_batch(batch)
        for scenario in self._select_scenarios(Batch.EXCLUSIVE):
            for gateway in GATEWAYS:
                self._collect_results(self._start_trials([scenario], [gateway]))

    def _select_scenarios(self, batch):
        return [scenario for scenario in self._scenarios if scenario.batch == batch]

    def _run_batch(self, batch):
        # FastMCP runs separately, since its CPU usage would delay the other gateways.
        for gateways in ((MESH, HAPROXY), (FASTMCP,)):
            self._collect_results(self._start_trials(self._select_scenarios(batch), gateways))

    def _start_trials(self, scenarios, gateways):
        """Returns a future for each trial. They measure only after every process has started."""
        trials = [
            self.enter_context(Trial(scenario, gateway))
            for scenario in scenarios
            for gateway in gateways
            if gateway in self._gateways and gateway not in scenario.unsupported_gateways
        ]
        # Two at a time, so that start-up does not starve the background batch.
        with ThreadPoolExecutor(2) as pool:
            list(pool.map(Trial.prepare, trials))
        pool = ThreadPoolExecutor(len(trials) or 1)
        futures = {trial: pool.submit(self._measure_trial, trial) for trial in trials}
        pool.shutdown(wait=False)
        return futures

    def _measure_trial(self, trial):
        name = trial.scenario.name
        try:
            results = trial.measure_and_stop()
        except Exception:  # noqa: BLE001 - one trial's error must not discard the other results
            traceback.print_exc()
            results = [ScenarioResult(name, "no error", False, "**error**")]
        summary = " | ".join(result.text for result in results)
        elapsed = time.monotonic() - self._start_time
        print(f"{elapsed:4.0f} s  {name}, {trial.gateway}: {summary}", file=sys.stderr, flush=True)
        return results

    def _collect_results(self, futures):
        for trial, future in futures.items():
            self.results[trial.scenario.name, trial.gateway] = future.result()


def build_rows(results, names, gateways):
    """Returns a mapping from gateway to result for each table row."""

    def get_cell(name, gateway, index):
        cells = results.get((name, gateway), [_NOT_APPLICABLE])
        # A trial that failed, or that does not apply, has one cell for all of its rows.
        return cells[min(index, len(cells) - 1)]

    return [
        {gateway: get_cell(name, gateway, index) for gateway in gateways}
        for name in names
        for index in range(len(results[name, MESH]))
    ]


def format_table(rows, include_targets=True):
    lines = [("Scenario", *rows[0], "Target"), ("---",) * (len(rows[0]) + 2)]
    for row in rows:
        mesh_result = row[MESH]
        target = f"{mesh_result.target}: {'met' if mesh_result.meets_target else '**missed**'}"
        lines.append((mesh_result.title, *(result.text for result in row.values()), target))
    if not include_targets:
        lines = [cells[:-1] for cells in lines]
    return "\n".join(f"| {' | '.join(cells)} |" for cells in lines)


def render_chart(rows):
    panels = {
        row[MESH].chart[0]: [
            Bar(gateway, *result.chart[1:], gateway == MESH)
            for gateway, result in row.items()
            if result.chart
        ]
        for row in rows
        if row[MESH].chart
    }
    return render_bar_chart(
        panels, "The mesh and the baselines under faults. Shorter bars are better."
    )


def main():
    parser = argparse.ArgumentParser(prog="python -m benchmarks.chaos", description=__doc__)
    names_help = f"names or globs; by default all: {', '.join(SCENARIOS)}"
    parser.add_argument("names", nargs="*", help=names_help)
    peer_options = parser.add_mutually_exclusive_group()
    peer_options.add_argument("--mesh-only", action="store_true", help="skip the peers")
    peer_options.add_argument("--peer", choices=_PEER_OPTIONS, help="skip the other peer")
    parser.add_argument("--chart", type=Path, help="write an SVG chart to this file")
    parser.add_argument("--write", action="store_true", help="write a full run to the docs")
    options = parser.parse_args()
    if options.write and (options.names or options.mesh_only or options.peer):
        parser.error(
            "--write replaces the whole table, so it excludes names, --mesh-only and --peer"
        )
    for pattern in options.names:
        if not any(fnmatch(name, pattern) for name in SCENARIOS):
            parser.error(f"no scenario matches {pattern}. Choose from: {', '.join(SCENARIOS)}")
    names = [name for name in SCENARIOS if any(fnmatch(name, p) for p in options.names or ["*"])]
    gateways = [MESH] if options.mesh_only else GATEWAYS
    if options.peer:
        gateways = [MESH, _PEER_OPTIONS[options.peer]]
    if HAPROXY in gateways:
        find_haproxy()
    if FASTMCP in gateways:
        install_proxy()
        isolate_network()
    compile_sources()
    # Raise KeyboardInterrupt on SIGTERM, so that the servers are stopped.
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    with Runner([SCENARIOS[name] for name in names], gateways) as runner:
        runner.run_all()
    rows = build_rows(runner.results, names, gateways)
    print(format_table(rows))
    if options.chart:
        options.chart.write_text(render_chart(rows), encoding="utf-8")
    if options.write:
        update_page(ROOT / "docs/faults.md", "chaos", format_table(rows, include_targets=False))
        (ROOT / "docs/images/faults.svg").write_text(render_chart(rows), encoding="utf-8")
    return 0 if all(row[MESH].meets_target for row in rows) else 1


if __name__ == "__main__":
    sys.exit(main())
