"""An MCP server whose faults can be changed while it runs, by a POST to /faults.

Without a port it serves on stdio, where only a call's arguments cause faults.
"""

import argparse
import asyncio
import contextlib
import math
import os
import socket
import sys
import time
from collections import Counter
from pathlib import Path
from random import Random
from typing import Literal
from weakref import WeakKeyDictionary, WeakSet

import msgspec
from aiohttp import web

from benchmarks.chaos.upstream_limits import Quota, QuotaSignal, ThrashingProcessor
from benchmarks.upstream import Upstream, build_definition, build_text_result

# The network delay after which a client learns that its idle connection was closed.
_CLOSE_DELAY_SECONDS = 0.05
_FAULT_PARAMETERS = {
    "status": {"type": "integer", "description": "Responds with this HTTP status."},
    "seconds": {"type": "number", "description": "Overrides the duration of the call."},
    "block": {"type": "number", "description": "Blocks the process for this many seconds."},
    "crash": {"type": "boolean", "description": "Exits the process."},
}


class Faults(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    seconds: float = 0.0  # median duration of a successful call
    jitter: float = 0.0  # maximum random extra duration
    sigma: float = 0.0  # of a log-normal factor on the duration
    stalls: float = 0.0  # fraction of calls that take `stall_seconds` longer
    stall_seconds: float = 1.0
    failures: float = 0.0  # fraction of calls that get `status` immediately
    fails_probes: bool = False  # whether `failures` applies to every request, not only to calls
    status: int = 503
    tool_errors: bool = False  # whether every call immediately returns `isError`
    lost_responses: float = 0.0  # fraction of calls that run and then get 504
    retry_after_once: int = 0  # the first call gets 429 with this `Retry-After`
    quota: int = 0  # calls per sliding 1 s window
    quota_signal: QuotaSignal = "429 with `Retry-After`"
    capacity: int = 0  # concurrent calls; a call keeps running after its client disconnects
    overload: Literal["queue", "thrash", "reject"] = "queue"  # a rejected call gets `status`
    idle_timeout: float = 0.0  # after which an idle connection is closed


class _StatusError(Exception):
    def __init__(self, status, headers=None):
        self.response = web.Response(status=status, headers=headers, text="Injected fault.")


def _build_tools():
    tools = [
        build_definition(name, "Returns `text`.", {"text": {"type": "string"}}, is_idempotent)
        for name, is_idempotent in (("echo", True), ("echo_sibling", True), ("echo_once", False))
    ]
    for tool in tools:
        tool["inputSchema"]["properties"] |= _FAULT_PARAMETERS
    return tools


class ChaosUpstream(Upstream):
    def __init__(self, execution_log, faults):
        super().__init__(tools=_build_tools())
        self._execution_log, self._running_count = execution_log, 0
        self._idle_timers, self._closed_transports = WeakKeyDictionary(), WeakSet()
        self._set_faults(faults)

    def _set_faults(self, faults):
        self._faults, self._random = faults, Random(0)
        self._semaphore = asyncio.Semaphore(faults.capacity) if faults.capacity else None
        self._processor = ThrashingProcessor(faults.capacity)
        self._quota = Quota(faults.quota, faults.quota_signal) if faults.quota else None
        self._counts, self._start_time = Counter(), time.monotonic()

    async def call(self, name, arguments):
        faults = self._faults
        self._counts[name] += 1
        self._check_admission(arguments)
        if faults.tool_errors:
            return build_text_result("Injected tool error.") | {"isError": True}
        if name == "echo_once":
            self._execution_log.write(f"{arguments['text']}\n".encode())
        if arguments.get("crash"):
            os._exit(1)
        if "block" in arguments:
            time.sleep(arguments["block"])
        self._running_count += 1
        try:
            await self._simulate_work(arguments.get("seconds") or self._sample_duration())
        finally:
            self._running_count -= 1
        if faults.lost_responses and self._random.random() < faults.lost_responses:
            raise _StatusError(504)
        return await super().call(name, arguments)

    def _check_admission(self, arguments):
        faults = self._faults
        if "status" in arguments:
            raise _StatusError(arguments["status"])
        if faults.retry_after_once and not self._counts["throttled"]:
            self._counts["throttled"] += 1
            raise _StatusError(429, {"Retry-After": str(faults.retry_after_once)})
        if self._quota and not self._quota.try_acquire():
            self._counts["throttled"] += 1
            raise _StatusError(*self._quota.build_rejection())
        is_full = faults.overload == "reject" and self._running_count >= faults.capacity
        if is_full or (not faults.fails_probes and self._random.random() < faults.failures):
            raise _StatusError(faults.status)

    def _sample_duration(self):
        faults, random = self._faults, self._random
        seconds = faults.seconds * math.exp(random.gauss(0, faults.sigma))
        seconds += faults.jitter * random.random()
        return seconds + faults.stall_seconds * (random.random() < faults.stalls)

    async def _simulate_work(self, seconds):
        if self._faults.overload == "thrash":
            await self._processor.run_job(seconds)
            return
        async with self._semaphore or contextlib.nullcontext():
            await asyncio.sleep(seconds)

    def get_stats(self):
        return {**self._counts, "start_time": self._start_time}

    def build_routes(self):
        return [
            web.route("*", "/mcp", self._handle_mcp),
            web.get("/stats", self._handle_stats),
            web.post("/faults", self._handle_faults),
        ]

    async def _handle_faults(self, request):
        self._set_faults(msgspec.json.decode(await request.read(), type=Faults))
        return web.Response()

    async def _handle_mcp(self, request):
        transport, faults = request.transport, self._faults
        if faults.idle_timeout and (transport is None or transport in self._closed_transports):
            # The request crossed the close on the network, so the server never reads it.
            await asyncio.sleep(_CLOSE_DELAY_SECONDS)
            raise asyncio.CancelledError
        if timer := transport and self._idle_timers.pop(transport, None):
            timer.cancel()
        self._counts["requests"] += 1
        self._counts["calls"] += b'"tools/call"' in await request.read()
        response = await self._build_http_response(request)
        if self._quota:
            response.headers.update(self._quota.build_headers())
        if faults.idle_timeout:
            self._idle_timers[transport] = asyncio.get_running_loop().call_later(
                faults.idle_timeout, self._close_connection, transport
            )
        return response

    async def _build_http_response(self, request):
        try:
            if self._faults.fails_probes and self._random.random() < self._faults.failures:
                raise _StatusError(self._faults.status)
            if request.method != "POST":
                raise _StatusError(405)
            return await self._handle_post(request)
        except _StatusError as error:
            return error.response

    def _close_connection(self, transport):
        self._closed_transports.add(transport)
        asyncio.get_running_loop().call_later(_CLOSE_DELAY_SECONDS, transport.close)

    async def serve_stdio(self):
        """Unlike the base class, runs calls concurrently."""

        async def send_response(line):
            if response := await self._build_response(msgspec.json.decode(line)):
                sys.stdout.buffer.write(response + b"\n")
                sys.stdout.buffer.flush()

        async with asyncio.TaskGroup() as group:
            while line := await asyncio.to_thread(sys.stdin.buffer.readline):
                group.create_task(send_response(line))


def _reserve_port_until(port, listen_time):
    """Binds without listening, so connections are refused and no other process takes `port`."""
    with socket.socket() as reservation:
        reservation.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        reservation.bind(("127.0.0.1", port))
        time.sleep(max(listen_time - time.monotonic(), 0))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--port", type=int)
    parser.add_argument("--runs", type=Path, default=os.devnull, help="Log of `echo_once` calls.")
    parser.add_argument("--faults", default="{}", help="The initial `Faults`, as JSON.")
    parser.add_argument("--listen-time", type=float, default=0, help="On the monotonic clock.")
    options = parser.parse_args()
    faults = msgspec.json.decode(options.faults, type=Faults)
    # Unbuffered, so that the log survives `kill -9`.
    with options.runs.open("ab", buffering=0) as execution_log:
        if options.port:
            _reserve_port_until(options.port, options.listen_time)
            ChaosUpstream(execution_log, faults).serve(options.port)
        else:
            asyncio.run(ChaosUpstream(execution_log, faults).serve_stdio())


if __name__ == "__main__":
    main()
