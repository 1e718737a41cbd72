"""Runs the soak test. Exits with 1 on an incorrect result, a duplicate execution or a leak."""

import argparse
import asyncio
import contextlib
import shutil
import signal
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from random import Random

from rich import box
from rich.console import Console
from rich.table import Table

from benchmarks.soak.clients import Caller, GrpcCaller, McpCaller
from benchmarks.soak.deployment import BACKENDS, Deployment
from benchmarks.soak.faults import count_executions
from benchmarks.soak.resource_usage import (
    ResourceUsage,
    find_leaks,
    get_window_minimums,
    read_resource_usage,
)
from benchmarks.soak.traffic import TrafficGenerator
from tests.support.processes import Processes

# The first round is a warm-up: it loads modules, and fills pools and caches.
_MIN_ROUNDS, _MAX_ROUNDS = 7, 16
_HEADINGS = ("RSS, MiB", "Python blocks", "asyncio tasks", "File descriptors", "Subprocesses")

console = Console(highlight=False, width=100)


class SoakTest:
    def __init__(self, deployment: Deployment, seed: int) -> None:
        self.deployment, self._seed = deployment, seed
        mesh, (first_key, second_key) = deployment.mesh, deployment.api_keys
        self._callers: list[Caller] = [
            McpCaller(mesh.mcp_url, first_key, "modern"),
            McpCaller(mesh.mcp_url, second_key, "legacy"),
            GrpcCaller(mesh.address, first_key),
        ]
        self.traffic = TrafficGenerator(self._callers, Random(seed))
        self._monitored_processes = {
            "tu up": ("get_runtime_stats", mesh.process),
            "tu serve --share": (
                "shared_get_runtime_stats",
                deployment.processes_by_name["shared"],
            ),
        }
        self.samples: dict[str, list[ResourceUsage]] = {
            name: [] for name in self._monitored_processes
        }

    async def run(self, seconds: float, rate: float) -> None:
        rounds = max(_MIN_ROUNDS, min(_MAX_ROUNDS, int(seconds / 15)))
        try:
            await self.traffic.wait_for_recovery()
            for index in range(rounds):
                fault_injection = self._inject_faults(
                    seconds / rounds, Random(f"{self._seed} {index}")
                )
                await asyncio.gather(self.traffic.run(seconds / rounds, rate), fault_injection)
                await self.traffic.wait_for_recovery()
                await self._sample_usage(f"{index + 1}/{rounds}", should_record=index > 0)
        finally:
            for caller in self._callers:
                await caller.close()

    async def _inject_faults(self, seconds: float, random: Random) -> None:
        deadline = time.monotonic() + seconds - 3
        while time.monotonic() < deadline:
            await self.deployment.inject_fault(random)
            await asyncio.sleep(random.uniform(1, 4))

    async def _sample_usage(self, label: str, should_record: bool) -> None:
        # Wait for abandoned attempts and timed-out threads to finish.
        await asyncio.sleep(3)
        for name, (tool, process) in self._monitored_processes.items():
            sample = await read_resource_usage(self._callers[0], tool, process.pid)
            if should_record:
                self.samples[name].append(sample)
            summary = "  ".join(f"{key} {value:,.0f}" for key, value in sample._asdict().items())
            console.print(f"{label:>5} {name:16}  {summary}", style="dim")

    def find_errors(self) -> Iterator[str]:
        yield from self.traffic.errors
        execution_counts = count_executions(self.deployment.execution_log_directory)
        for call_id in self.traffic.write_ids:
            if execution_counts[call_id] > 1 or (
                call_id in self.traffic.successful_write_ids and not execution_counts[call_id]
            ):
                yield f"The non-idempotent call {call_id} ran {execution_counts[call_id]} times"
        for backend in BACKENDS:
            outcome_counts = self.traffic.outcome_counts[backend]
            if outcome_counts["ok"] <= outcome_counts.total() / 3:
                yield f"{backend} succeeded in at most a third of its calls: {dict(outcome_counts)}"
        for name, (_, process) in self._monitored_processes.items():
            yield from find_leaks(name, self.samples[name])
            if "Traceback" in process.output:
                yield f"{name} logged a traceback in {process.log}"


def _print_report(soak: SoakTest) -> None:
    call_table = Table("Backend", "Calls", "Succeeded", "Cancelled", "Failed, with a reason")
    call_table.box = box.SIMPLE_HEAD
    for backend in BACKENDS:
        outcome_counts = soak.traffic.outcome_counts[backend].copy()
        counts = (
            outcome_counts.total(),
            outcome_counts.pop("ok", 0),
            outcome_counts.pop("cancelled", 0),
        )
        reasons = ", ".join(f"{count} {reason}" for reason, count in outcome_counts.most_common())
        call_table.add_row(backend, *(f"{count:,}" for count in counts), reasons)
    usage_table = Table("First third → last", *_HEADINGS, box=box.SIMPLE_HEAD)
    for name, samples in soak.samples.items():
        pairs = zip(*get_window_minimums(samples), strict=True)
        usage_table.add_row(name, *(f"{start:,.0f} → {end:,.0f}" for start, end in pairs))
    console.print(call_table, usage_table)
    fault_summary = ", ".join(
        f"{count} {fault}" for fault, count in sorted(soak.deployment.fault_counts.items())
    )
    console.print(
        f"Non-idempotent calls: {len(soak.traffic.write_ids):,}. Process faults: {fault_summary}."
    )


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.soak", description=__doc__)
    parser.add_argument("--minutes", type=float, default=15, help="duration (default: 15)")
    parser.add_argument("--rate", type=float, default=60, help="calls per second (default: 60)")
    parser.add_argument("--seed", type=int, default=1, help="random seed (default: 1)")
    options = parser.parse_args()
    # Raise KeyboardInterrupt on SIGTERM, so that the servers are stopped.
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    directory = Path(tempfile.mkdtemp(prefix="soak-"))
    console.print(f"Logs are in {directory}, which is removed if the soak passes.")

    async def run_soak(deployment: Deployment) -> SoakTest:
        soak = SoakTest(deployment, options.seed)
        await soak.run(options.minutes * 60, options.rate)
        return soak

    with Processes(directory) as processes:
        soak = asyncio.run(run_soak(Deployment(processes, directory, options.seed)))
        errors = list(soak.find_errors())
    _print_report(soak)
    for error in errors[:20]:
        console.print(error, style="red", markup=False)
    if errors:
        console.print(f"Failed. Errors: {len(errors)}.", style="bold red")
        return 1
    shutil.rmtree(directory)
    console.print("Passed: no incorrect result, duplicate execution or resource leak.")
    return 0


if __name__ == "__main__":
    with contextlib.suppress(KeyboardInterrupt):
        sys.exit(main())
    sys.exit(130)
