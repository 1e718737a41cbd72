"""Measurements that several benchmarks share."""

import time
from functools import cache

import uvloop

from benchmarks.load import McpClient, generate_load
from benchmarks.upstream import build_blob

CALLERS = 32
MIB = 1 << 20
get_expected_blob = cache(build_blob)


def run_with_client(server, callback, protocol="legacy", path=""):
    """Returns the result of `await callback(client)`."""

    async def run_callback():
        async with McpClient(server.url + path, protocol, server.key) as client:
            return await callback(client)

    return uvloop.run(run_callback())


async def run_warmed_load(call, callers, seconds):
    """Opens connections and completes first-call initialization before timing starts."""
    await generate_load(call, callers, calls=callers)
    return await generate_load(call, callers, seconds)


def measure_latency(server, protocol="legacy", seconds=0.6):
    """Returns the median latency of one caller's `echo` calls, in ms."""
    run = run_with_client(
        server, lambda client: run_warmed_load(server.build_echo_call(client), 1, seconds), protocol
    )
    return run.median * 1e3


def measure_throughput(server, protocol="legacy", seconds=1.2):
    run = run_with_client(
        server,
        lambda client: run_warmed_load(server.build_echo_call(client), CALLERS, seconds),
        protocol,
    )
    return run.per_second


def measure_blob_latency(server, size, calls=5):
    """Returns the median latency of one caller's `blob` calls, in ms."""

    async def run_load(client):
        async def fetch_blob(_number):
            assert await client.call_for_text(f"{server.prefix}blob", {"size": size}) == expected

        return await generate_load(fetch_blob, 1, calls=calls)

    expected = get_expected_blob(size)
    return run_with_client(server, run_load).median * 1e3


def time_call(function, *args, **options):
    """Returns the function's result and its duration in ms."""
    start_time = time.perf_counter()
    result = function(*args, **options)
    return result, (time.perf_counter() - start_time) * 1e3
