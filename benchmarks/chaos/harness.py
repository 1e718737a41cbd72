"""Runs one scenario on one gateway, with new processes."""

import asyncio
import contextlib
import itertools
import json
import math
import time
from collections import Counter
from dataclasses import dataclass, replace
from pathlib import Path

import aiohttp
import psutil
import uvloop

from benchmarks import peers
from benchmarks.chaos.haproxy import start_haproxy
from benchmarks.chaos.replica import Replica, build_upstream_command
from benchmarks.chaos.scenario import FASTMCP, HAPROXY, MESH
from benchmarks.environment import Server, Testbed
from benchmarks.load import CallFailedError, McpClient
from benchmarks.upstream import TOOLS
from tests.support.processes import ROOT, TU, find_free_port

# The `upstream` argument that selects the upstream with `Scenario.baseline_limit`.
BASELINE = 1
UNREACHABLE_REST_TOOL = "rest_echo"


@dataclass
class CallRecord:
    """Times are on the monotonic clock, which the upstream processes share."""

    start_time: float
    end_time: float
    succeeded: bool

    @property
    def seconds(self):
        return self.end_time - self.start_time


def count_successes(records):
    return sum(record.succeeded for record in records)


def count_failures(records):
    return len(records) - count_successes(records)


class Trial(Testbed):
    def __init__(self, scenario, gateway):
        super().__init__()
        self.scenario, self.gateway = scenario, gateway
        self._call_numbers, self._keys = itertools.count(), [""] * scenario.callers

    def prepare(self):
        """Starts the upstreams and the gateway. No tool is called, so the gateway starts cold."""
        scenario = self.scenario
        replica_count = 0 if scenario.uses_stdio else scenario.replicas
        self.replicas = [Replica(self, **scenario.faults) for _ in range(replica_count)]
        self.replica = self.replicas[0] if self.replicas else None
        if scenario.is_unreachable:
            self.replica.kill(restart_after=3600)
        # FastMCP does not support replicas, so each is a separate upstream, called round-robin.
        is_split = scenario.distinct_upstreams or self.gateway == FASTMCP
        upstreams = [[replica] for replica in self.replicas] if is_split else [self.replicas]
        if self.gateway == HAPROXY:
            self._servers = start_haproxy(self, upstreams, scenario.haproxy_directives)
        else:
            start_gateway = self._start_mesh if self.gateway == MESH else self._start_fastmcp
            server, count = start_gateway(upstreams)
            self._servers = [replace(server, prefix=f"up{index}_") for index in range(count)]
        self.server = self._servers[0]
        self._round_robin_count = max(len(upstreams), 1)
        self.callback(self._kill_gateway)

    def _start_mesh(self, upstreams):
        scenario, tools = self.scenario, []
        configs = [{"urls": [replica.url for replica in replicas]} for replicas in upstreams]
        if scenario.uses_stdio:
            configs = [{"command": build_upstream_command(scenario.faults), "cwd": str(ROOT)}]
        configs = [config | {"policy": scenario.policy} for config in configs]
        if limit := scenario.baseline_limit:
            url = Replica(self, **scenario.faults).url
            configs.append({"url": url, "policy": {"max_concurrency": limit}})
        if scenario.is_unreachable:
            tools.append(_build_rest_tool(self.replica.url))
        configs = [config | {"name": f"up{index}"} for index, config in enumerate(configs)]
        server = self.start_mesh(*configs, tools=tools, wait=not scenario.is_unreachable)
        if scenario.callers > 1:
            self._keys = [
                self.run_command(TU, "key", "create", f"caller{index}", env=server.env).strip()
                for index in range(scenario.callers)
            ]
            replace(server, key=self._keys[-1]).wait_for_tools(server.prefix)
        return server, len(configs)

    def _start_fastmcp(self, upstreams):
        port, env = find_free_port(), self.create_home()
        targets = [replica.url for [replica] in upstreams]
        if self.scenario.uses_stdio:
            targets = [build_upstream_command(self.scenario.faults)]
        program = Path(__file__).with_name("middleware_proxy.py")
        config = json.dumps(self.scenario.middleware_options | {"targets": targets})
        process = self.start(peers.PROXY_BIN / "python", program, port, config, env=env, cwd=ROOT)
        url = f"http://127.0.0.1:{port}/mcp"
        return Server(FASTMCP, url, [process.wait_for_port(port)]), len(targets)

    def list_subprocesses(self):
        return psutil.Process(self.server.processes[0].pid).children(recursive=True)

    def _kill_gateway(self):
        """A graceful shutdown would wait for hung calls, and could leave a frozen subprocess."""
        subprocesses = self.list_subprocesses() if self.server.processes[0].poll() is None else []
        self.server.processes[0].kill()
        for process in subprocesses:
            with contextlib.suppress(psutil.NoSuchProcess):
                process.kill()

    def measure_and_stop(self):
        async def collect_results():
            async with contextlib.AsyncExitStack() as stack:
                self._clients = {
                    (url, key): await stack.enter_async_context(McpClient(url, "modern", key))
                    for url in {server.url for server in self._servers}
                    for key in set(self._keys)
                }
                self.client = self._clients[self.server.url, self._keys[0]]
                # A gateway's first request imports modules, which must not count as latency.
                with contextlib.suppress(CallFailedError):
                    await self.client.list_tools()
                results = self.scenario.measure(self, **self.scenario.parameters)
                return [result async for result in results]

        # Stop the gateway afterwards, so that its backlog cannot use the next trial's CPU.
        with self:
            return uvloop.run(collect_results())

    async def echo(
        self, number, tool="echo", *, upstream=None, caller=0, timeout=60, deadline=None, **faults
    ):
        """Returns the verified result. Raises `CallFailedError` on an error or timeout.

        The client disconnects after `timeout` or `deadline` seconds, and tells the gateway only
        `deadline`. `faults` are added to the call's arguments.
        """
        request_text = f"<call {number}>"
        server = self._servers[number % self._round_robin_count if upstream is None else upstream]
        client = self._clients[server.url, self._keys[caller]]
        arguments, meta = (
            {"text": request_text} | faults,
            deadline and {"toolmesh/timeout": deadline},
        )
        try:
            async with asyncio.timeout(deadline or timeout):
                result = await client.call(server.prefix + tool, arguments, meta)
        except (TimeoutError, aiohttp.ClientError) as error:
            raise CallFailedError(error) from None
        text = result["content"][0]["text"]
        if result.get("isError"):
            raise CallFailedError(text)
        assert text == request_text, f"{self.gateway} returned {text[:300]} for {request_text}"
        return result

    async def try_echo(self, number, **options):
        with contextlib.suppress(CallFailedError):
            return await self.echo(number, **options)

    async def record_call(self, **options):
        start_time = time.monotonic()
        result = await self.try_echo(next(self._call_numbers), **options)
        return CallRecord(start_time, time.monotonic(), result is not None)

    async def send_calls(self, count, rate=math.inf, **options):
        """Starts `count` calls at `rate` per second, by default as a burst. Returns their records.

        The load is open-loop: calls start on schedule, whether or not earlier ones have ended.
        """
        start_time, tasks = time.monotonic(), []
        async with asyncio.TaskGroup() as group:
            for index in range(count):
                await asyncio.sleep(start_time + index / rate - time.monotonic())
                tasks.append(group.create_task(self.record_call(**options)))
        return [task.result() for task in tasks]

    @contextlib.asynccontextmanager
    async def send_calls_in_background(self, rate, **options):
        """Yields a list that gets each call's record as it ends. The exit waits for every call."""
        records, start_time = [], time.monotonic()

        async def send_call():
            records.append(await self.record_call(**options))

        async def schedule_calls():
            for index in itertools.count():
                await asyncio.sleep(start_time + index / rate - time.monotonic())
                group.create_task(send_call())

        async with asyncio.TaskGroup() as group:
            scheduler = group.create_task(schedule_calls())
            yield records
            scheduler.cancel()

    async def run_with_baseline(self, run_load):
        """Returns the results of `run_load(upstream=...)` for the upstream under test and for the
        baseline, which run concurrently. A peer has no baseline, so its second result is None."""
        if self.gateway != MESH:
            return await run_load(upstream=0), None
        return await asyncio.gather(run_load(upstream=0), run_load(upstream=BASELINE))

    def count_duplicate_executions(self):
        """Returns the number of `echo_once` calls that ran more than once."""
        counts = Counter(text for replica in self.replicas for text in replica.read_executions())
        return sum(count > 1 for count in counts.values())


async def measure_time_until(condition, start_time, timeout, interval=0.05):
    """Returns the seconds from `start_time` until `await condition()` is true, or else None."""
    while time.monotonic() - start_time < timeout:
        if await condition():
            return time.monotonic() - start_time
        await asyncio.sleep(interval)
    return None


async def measure_time_to_success(records, start_time, timeout):
    """Returns the seconds from `start_time` to the next success in the growing list `records`."""

    async def find_end_times():
        return [r.end_time for r in records if r.succeeded and r.end_time > start_time]

    if await measure_time_until(find_end_times, start_time, timeout) is None:
        return None
    return min(await find_end_times()) - start_time


def _build_rest_tool(url):
    return {
        "name": UNREACHABLE_REST_TOOL,
        "type": "BaseRESTTool",
        "description": TOOLS[0]["description"],
        "parameter": TOOLS[0]["inputSchema"],
        "fields": {"endpoint": url},
    }
