"""Measures how `tu up` scales with the number of tools."""

import asyncio
import gc
import json
import time
from functools import partial

from benchmarks.load import generate_load
from benchmarks.report import Row, measure_interleaved
from benchmarks.speed import corpus
from benchmarks.speed.probes import measure_latency, run_with_client
from invoker_service.service import InvokerService
from mesh_core.interfaces.registry import ChangeSet, Kind, Record
from mesh_core.rpc.registry_client import RegistryClient
from tests.support.processes import TU

_SEARCH_LIMITS_MS = {3000: 10, 30_000: 50}
_PATTERN_FLAGS = ("--allow", "*_get_*", "--allow", "*search*", "--allow", "up_*", "--deny", "FDA_*")
_QUERY_COUNT = 40


def run_benchmark(testbed):
    upstream = testbed.start_upstream()
    spec = {"name": "up", "url": upstream.url}
    yield _compare_list_latency(testbed)
    configs = {
        count: corpus.build_rest_configs(count, upstream.origin) for count in _SEARCH_LIMITS_MS
    }
    meshes = {count: testbed.start_mesh(spec, tools=configs[count]) for count in _SEARCH_LIMITS_MS}

    variants = {3: testbed.start_mesh(spec)} | meshes
    results = measure_interleaved(
        {count: partial(measure_latency, mesh, seconds=0.4) for count, mesh in variants.items()}
    )
    for count in meshes:
        yield Row(
            f"A call, {count:,} tools", "ms", results[count], "3 tools", results[3], min_ratio=0.9
        )

    results = measure_interleaved(
        {count: partial(_measure_list_latency, mesh, count) for count, mesh in meshes.items()}
    )
    small_samples, large_samples = (
        [elapsed * 1e3 / count for elapsed in results[count]] for count in meshes
    )
    yield Row(
        "`tools/list` per tool, 30,000 tools",
        "µs",
        large_samples,
        "3,000 tools",
        small_samples,
        min_ratio=0.5,
    )

    for count, mesh in meshes.items():
        yield from _measure_search(testbed, mesh, count)
        yield from _measure_tool_update(testbed, mesh, configs[count])
        yield _count_rebuilt_tools(configs[count])


def _compare_list_latency(testbed):
    spec = {
        "name": "up",
        "url": testbed.start_upstream(
            "--tools", testbed.write_file(corpus.build_definitions(3000))
        ).url,
    }
    mesh, reference = testbed.start_mesh(spec), testbed.start_reference(spec)
    results = measure_interleaved(
        {server.label: partial(_measure_list_latency, server, 3000) for server in (mesh, reference)}
    )
    peer_result = (reference.label, results[reference.label])
    return Row("`tools/list`, 3,000 tools", "ms", results[mesh.label], *peer_result, min_ratio=5)


def _measure_list_latency(server, count):
    async def time_list(client):
        start_time = time.perf_counter()
        tools = await client.list_tools()
        elapsed = time.perf_counter() - start_time
        assert len(tools) >= count, len(tools)
        return elapsed * 1e3

    # Otherwise garbage collection while the client parses the response dominates the time.
    gc.disable()
    try:
        return run_with_client(server, time_list)
    finally:
        gc.enable()


def _measure_search(testbed, mesh, count):
    queries = corpus.build_queries(_QUERY_COUNT)

    async def run_searches(client, calls=_QUERY_COUNT):
        async def search_tools(number):
            text = await client.call_for_text(
                "find_tools", {"query": queries[number % _QUERY_COUNT]}
            )
            assert json.loads(text), queries[number % _QUERY_COUNT]

        return await generate_load(search_tools, 1, calls=calls)

    first_search_ms = (
        run_with_client(mesh, partial(run_searches, calls=1), path="/compact").median * 1e3
    )
    yield Row(f"The first search, which indexes {count:,} tools", "ms", [first_search_ms])
    for name, flags in (("globs", _PATTERN_FLAGS), ("all", ())):
        mesh.key = testbed.run_command(TU, "key", "create", name, *flags, env=mesh.env).strip()
        mesh.wait_for_tools()
        runs = [run_with_client(mesh, run_searches, path="/compact") for _ in range(3)]
        title = f"Search, {count:,} tools" + (", API key with glob patterns" if flags else "")
        limit = _SEARCH_LIMITS_MS[count]
        yield Row(f"{title}: median", "ms", [run.median * 1e3 for run in runs], upper_bound=limit)
        yield Row(
            f"{title}: p95", "ms", [run.percentile(95) * 1e3 for run in runs], upper_bound=limit
        )


def _measure_tool_update(testbed, mesh, configs):
    """Updates one tool while a caller calls another."""

    async def update_tool(client, term):
        config = configs[0] | {"description": term}
        registry = RegistryClient(mesh.service.address, testbed.read_admin_key(mesh))
        load_task = asyncio.create_task(generate_load(mesh.build_echo_call(client), 1, 0.8))
        await registry.apply([_build_record(config)])
        run = await load_task
        await registry.close()
        return max(run.latencies) * 1e3

    async def time_search(client, term):
        start_time = time.perf_counter()
        matches = json.loads(await client.call_for_text("find_tools", {"query": term}))
        assert [tool["name"] for tool in matches] == [configs[0]["name"]], matches
        return (time.perf_counter() - start_time) * 1e3

    max_latencies, search_latencies = [], []
    for term in ("zzyzxa", "zzyzxb", "zzyzxc"):
        max_latencies.append(run_with_client(mesh, partial(update_tool, term=term)))
        search_latencies.append(
            run_with_client(mesh, partial(time_search, term=term), path="/compact")
        )
    title = f"One of {len(configs):,} tools changes"
    yield Row(f"{title}: maximum call latency", "ms", max_latencies)
    yield Row(f"{title}: the next search", "ms", search_latencies)


def _count_rebuilt_tools(configs):
    """Counts tool objects, each of which owns its validator, policies and search index row."""
    invoker = InvokerService()
    invoker.apply(ChangeSet(revision=1, puts=[*map(_build_record, configs)]))
    initial_tools = set(invoker.snapshot.tools.values())
    invoker.apply(ChangeSet(revision=2, puts=[_build_record(configs[0] | {"description": "New."})]))
    rebuilt_count = len(set(invoker.snapshot.tools.values()) - initial_tools)
    assert len(initial_tools) == len(configs) and rebuilt_count, "the change was not applied"
    return Row(
        f"One of {len(configs):,} tools changes: tools rebuilt", "", [rebuilt_count], upper_bound=2
    )


def _build_record(config):
    return Record(Kind.TOOL, config["name"], json.dumps(config).encode())
