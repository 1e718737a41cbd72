"""Calls three replicas of a tool server, directly and through the mesh, while they have faults."""

import asyncio
import contextlib
import itertools
import signal
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from statistics import quantiles

import aiohttp
from rich import box
from rich.console import Console, Group
from rich.live import Live
from rich.padding import Padding
from rich.table import Table
from rich.text import Text

from benchmarks.chaos.replica import Replica
from benchmarks.environment import Testbed
from benchmarks.load import CallFailedError, McpClient

_PHASE_SECONDS = 4
_OUTAGE_SECONDS = 3
_CALL_TIMEOUT = 15
_CALLS_PER_SECOND = 60
_BASELINE_FAULTS = {"seconds": 0.015, "jitter": 0.01}
_SLOW_SECONDS = 0.4
_BAR_WIDTH = 10


@dataclass
class CallStats:
    latencies: list[float] = field(default_factory=list)
    failure_count: int = 0

    def render_cells(self):
        if len(self.latencies) < 2:
            return "", ""
        success_rate = len(self.latencies) / (len(self.latencies) + self.failure_count)
        # Rounded down, so that one failure in a thousand is visible.
        filled_width, percent = int(success_rate * _BAR_WIDTH), int(success_rate * 100)
        success_bar = Text.assemble(
            ("━" * filled_width, "green"),
            ("╌" * (_BAR_WIDTH - filled_width), "red"),
            (f" {percent:3}%", "bold red" if self.failure_count else ""),
        )
        p95 = quantiles(self.latencies, n=20, method="inclusive")[-1]
        p95_text = f"{1000 * p95:.0f} ms" if p95 < 1 else f"{p95:.1f} s"
        return success_bar, Text(p95_text, "bold red" if p95 > _SLOW_SECONDS / 2 else "")


@dataclass
class Phase:
    title: str
    # An async function that starts the phase's fault.
    inject_fault: Callable
    seconds: int = _PHASE_SECONDS
    stats: dict[str, CallStats] = field(
        default_factory=lambda: {"direct": CallStats(), "mesh": CallStats()}
    )


class Demo:
    def __init__(self, testbed):
        self._replicas = [Replica(testbed, **_BASELINE_FAULTS) for _ in range(3)]
        self._mesh = testbed.start_mesh(
            {"name": "lab", "urls": [replica.url for replica in self._replicas]}
        )
        set_faults = partial(self._replicas[-1].set_faults, **_BASELINE_FAULTS)
        self._phases = [
            Phase("All are healthy", set_faults),
            Phase("One fails 60% of calls", partial(set_faults, failures=0.6)),
            Phase("One is 20x slower", partial(set_faults, seconds=_SLOW_SECONDS)),
            Phase("One is killed", self._kill_one_replica),
            Phase(
                f"All restart, for {_OUTAGE_SECONDS} s",
                self._restart_all_replicas,
                _OUTAGE_SECONDS + _PHASE_SECONDS,
            ),
        ]
        self._phase_index = 0

    async def run(self, update_display):
        async with contextlib.AsyncExitStack() as stack:
            mesh, *replica_clients = [
                await stack.enter_async_context(McpClient(server.url))
                for server in (self._mesh, *self._replicas)
            ]
            calls = await stack.enter_async_context(asyncio.TaskGroup())
            numbers, direct_clients = itertools.count(), itertools.cycle(replica_clients)
            for number, phase in enumerate(self._phases):
                self._phase_index = number
                await phase.inject_fault()
                start_time = time.perf_counter()
                for tick in range(phase.seconds * _CALLS_PER_SECOND):
                    await asyncio.sleep(start_time + tick / _CALLS_PER_SECOND - time.perf_counter())
                    calls.create_task(
                        self._record_call("direct", next(direct_clients), "echo", next(numbers))
                    )
                    calls.create_task(self._record_call("mesh", mesh, "lab_echo", next(numbers)))
                    if tick % 12 == 0:
                        update_display(self._render_view())
        self._phase_index = len(self._phases)
        update_display(self._render_view())

    async def _record_call(self, route, client, tool, number):
        """Records the call in the phase in which it ends, since that phase can make it fail."""
        start_time = time.perf_counter()
        try:
            await asyncio.wait_for(client.echo(tool, number), _CALL_TIMEOUT)
        except CallFailedError, aiohttp.ClientError, TimeoutError:
            self._phases[self._phase_index].stats[route].failure_count += 1
        else:
            seconds = time.perf_counter() - start_time
            self._phases[self._phase_index].stats[route].latencies.append(seconds)

    async def _kill_one_replica(self):
        self._replicas[-1].kill()

    async def _restart_all_replicas(self):
        for replica in self._replicas:
            replica.kill(restart_after=_OUTAGE_SECONDS)

    def _render_view(self):
        table = Table(
            box=box.SIMPLE_HEAD, pad_edge=False, collapse_padding=True, header_style="none"
        )
        table.add_column("\n[bold]Replicas", width=24, no_wrap=True)
        for route in ("[bold]Direct[/]", "[bold blue]Through the mesh[/]"):
            table.add_column(f"{route}\n[dim]succeeded", width=16, no_wrap=True)
            table.add_column("\n[dim]p95  ", width=6, justify="right", no_wrap=True)
        for number, phase in enumerate(self._phases):
            marker = "▶" if number == self._phase_index else " "
            style = "dim" if number > self._phase_index else "bold" if marker == "▶" else ""
            title = Text(f"{marker} {phase.title}", style)
            table.add_row(
                title, *phase.stats["direct"].render_cells(), *phase.stats["mesh"].render_cells()
            )
        totals = (self._format_total(route) for route in ("direct", "mesh"))
        summary = "Failed calls: {} direct, {} through the mesh.".format(*totals)
        return Group(table, Padding(summary, (0, 1)))

    def _format_total(self, route):
        phase_stats = [phase.stats[route] for phase in self._phases]
        failure_count = sum(stats.failure_count for stats in phase_stats)
        calls = failure_count + sum(len(stats.latencies) for stats in phase_stats)
        return f"[bold {'red' if failure_count else 'green'}]{failure_count:,}[/] of {calls:,}"


def main():
    # Raise KeyboardInterrupt on SIGTERM, so that the servers are stopped.
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    console = Console(highlight=False)
    console.print(
        "\n [bold]Three replicas of an MCP server, with injected faults[/]\n"
        f" [dim]{_CALLS_PER_SECOND} calls/s go to the replicas round-robin, and as many go through"
        " `tu up`,\n which has their URLs and no policy. Every response is verified."
    )
    with contextlib.suppress(KeyboardInterrupt), Testbed() as testbed:
        with console.status("Starting the replicas and the mesh"):
            demo = Demo(testbed)
        with Live(console=console, auto_refresh=False) as live:
            asyncio.run(demo.run(lambda view: live.update(view, refresh=True)))
    console.print()


if __name__ == "__main__":
    main()
