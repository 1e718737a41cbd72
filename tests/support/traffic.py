"""MCP calls through bridges: single calls, or a steady load behind a load balancer."""

import asyncio
import itertools
import secrets
import threading
import time
from collections import Counter
from typing import NamedTuple

import aiohttp

from tests.support.bridge_client import RawClient
from tests.support.waiting import wait_until

# Bounds the load, even if a test never stops it.
_MAX_LOAD_SECONDS = 180
_MAX_RATE_PER_CALLER = 20


def generate_call_id():
    return secrets.token_hex(8)


class CallResult(NamedTuple):
    # `ok`, the mesh's failure reason, or an HTTP or transport error.
    outcome: str
    text: str


async def _send_call(http, url, key, tool, arguments, meta):
    response = await RawClient(http, url, token=key).call(tool, arguments, _meta=meta)
    if response.status != 200 or "result" not in response.messages[-1]:
        return CallResult(f"HTTP {response.status}", response.body.decode())
    result = response.result
    text = result["content"][0]["text"]
    if not result.get("isError"):
        return CallResult("ok", text)
    return CallResult(result["_meta"]["toolmesh/error"]["details"]["reason"], text)


def call_tool(url, key, tool, arguments, *, ssl=True, **meta):
    """Calls `tool`. Sends `meta` in `_meta`, prefixed with `toolmesh/` except `traceparent`."""
    meta = {name if name == "traceparent" else f"toolmesh/{name}": v for name, v in meta.items()}

    async def call_once():
        async with aiohttp.ClientSession(connector=aiohttp.TCPConnector(ssl=ssl)) as http:
            return await _send_call(http, url, key, tool, arguments, meta)

    return asyncio.run(call_once())


class CallRecord(NamedTuple):
    tool: str
    call_id: str
    result: CallResult


class LoadGenerator:
    """Callers that cycle through `tools` on persistent connections, and never retry a call.

    Like Kubernetes, it routes new calls only to bridges whose readiness probe passes.
    """

    def __init__(self, cluster, tools=("read", "write"), callers=8):
        self._cluster, self._tools, self._caller_count = cluster, itertools.cycle(tools), callers
        self._ready_bridges = list(cluster.bridges)
        self._call_numbers = itertools.count()
        self._thread = threading.Thread(target=lambda: asyncio.run(self._run_callers()))
        self.records = []

    def __enter__(self):
        self._deadline = time.monotonic() + _MAX_LOAD_SECONDS
        self._thread.start()
        self.wait_for_calls()
        return self

    def __exit__(self, *_):
        self._deadline = 0
        self._thread.join()

    def wait_for_calls(self, call_count=60):
        target = len(self.records) + call_count
        wait_until(lambda: len(self.records) >= target, timeout=60)

    @property
    def failures(self):
        return [record for record in self.records if record.result != ("ok", record.call_id)]

    @property
    def repeated_writes(self):
        run_counts = Counter(self._cluster.upstream.run_counts)
        return [
            record
            for record in self.records
            if record.tool == "write" and run_counts[record.call_id] > 1
        ]

    async def _run_callers(self):
        async with aiohttp.ClientSession(timeout=aiohttp.ClientTimeout(60)) as http:
            callers = (self._run_caller(http) for _ in range(self._caller_count))
            await asyncio.gather(self._poll_readiness(http), *callers)

    async def _poll_readiness(self, http):
        while time.monotonic() < self._deadline:
            self._ready_bridges = [b for b in self._cluster.bridges if await _is_ready(http, b)]
            await asyncio.sleep(0.1)

    async def _run_caller(self, http):
        while time.monotonic() < self._deadline:
            min_interval = asyncio.create_task(asyncio.sleep(1 / _MAX_RATE_PER_CALLER))
            tool, call_id = next(self._tools), generate_call_id()
            try:
                # Halved, so that each tool is called through each bridge.
                url = self._ready_bridges[
                    next(self._call_numbers) // 2 % len(self._ready_bridges)
                ].mcp_url
                result = await _send_call(
                    http, url, self._cluster.caller_key, tool, {"call_id": call_id}, {}
                )
            except Exception as error:  # noqa: BLE001 - any error counts as a failed call
                result = CallResult(type(error).__name__, str(error))
            self.records.append(CallRecord(tool, call_id, result))
            await min_interval


async def _is_ready(http, bridge):
    try:
        async with http.get(f"http://127.0.0.1:{bridge.ops_port}/readyz") as response:
            return response.status == 200
    except aiohttp.ClientError:
        return False
