"""Controls one `benchmarks.chaos.upstream` process for a scenario or the demo."""

import asyncio
import sys
import time
from collections import Counter

import aiohttp
import msgspec

from benchmarks.chaos.upstream import Faults
from tests.support.processes import ROOT, find_free_port, is_listening
from tests.support.waiting import wait_until_async


def build_upstream_command(faults):
    """Returns the command of a stdio upstream, which must run in `ROOT`."""
    encoded_faults = msgspec.json.encode(Faults(**faults)).decode()
    return [sys.executable, "-m", "benchmarks.chaos.upstream", "--faults", encoded_faults]


class Replica:
    def __init__(self, testbed, **faults):
        self._testbed, self.port, self._initial_faults = testbed, find_free_port(), faults
        self._execution_log = testbed.directory / f"runs-{self.port}"
        self._origin = f"http://127.0.0.1:{self.port}"
        self.url = f"{self._origin}/mcp"
        self._start()
        self._process.wait_for_port(self.port)

    def _start(self, listen_time=0):
        self._listen_time = listen_time
        flags = ("--port", self.port, "--runs", self._execution_log, "--listen-time", listen_time)
        command = build_upstream_command(self._initial_faults)
        self._process = self._testbed.start(*command, *flags, cwd=ROOT)

    def kill(self, restart_after=None):
        """Sends SIGKILL. A new process, with the initial faults, listens `restart_after` s later.

        That process starts immediately, so that its start-up does not extend the outage.
        """
        self._process.kill()
        self._process.wait()
        if restart_after is not None:
            self._start(time.monotonic() + restart_after)

    async def wait_for_restart(self):
        """Returns the monotonic time at which the new process began to serve."""
        await asyncio.sleep(self._listen_time - time.monotonic())
        await wait_until_async(lambda: is_listening(self.port))
        return (await self.get_stats())["start_time"]

    async def set_faults(self, **faults):
        """Replaces the fault settings and resets the counters."""
        body = msgspec.json.encode(Faults(**faults))
        url = f"{self._origin}/faults"
        async with aiohttp.request("POST", url, data=body, raise_for_status=True):
            pass

    async def get_stats(self):
        """Returns the counts of `requests` (probes included), `calls`, `throttled` calls and each
        tool's calls since `start_time`."""
        async with aiohttp.request("GET", f"{self._origin}/stats") as response:
            return Counter(await response.json())

    async def get_count(self, counter_name):
        return (await self.get_stats())[counter_name]

    def read_executions(self):
        """Returns the `text` argument of each `echo_once` call that the replica started."""
        return self._execution_log.read_text().splitlines()
