"""A call with an idempotency key survives the death of the process that sent it."""

import asyncio
import json
import signal

import aiohttp
import pytest

from tests.support.bridge_client import RawClient, wait_until_listed
from tests.support.mesh import start_cluster
from tests.support.processes import TU, Processes
from tests.support.upstream import MockUpstream
from tests.support.waiting import wait_until, wait_until_async

pytestmark = pytest.mark.slow

_released_keys = set()


async def create_order(key: str):
    await wait_until_async(lambda: key in _released_keys, timeout=120)
    return {"order": key}


@pytest.fixture(scope="module")
def mesh(tmp_path_factory):
    directory = tmp_path_factory.mktemp("mesh")
    with Processes(directory) as processes:
        cluster = start_cluster(processes, home=directory / "home")
        cluster.processes = processes
        cluster.upstream = processes.enter_context(MockUpstream(create_order))
        config = {"upstreams": [{"name": "shop", "url": cluster.upstream.url}]}
        (directory / "mesh.yaml").write_text(json.dumps(config))
        assert cluster.run_tu("apply", directory / "mesh.yaml").returncode == 0
        wait_until_listed(cluster.mcp_url, "shop_create_order")
        yield cluster


@pytest.mark.parametrize("stop_signal", [signal.SIGKILL, signal.SIGINT])
def test_killed_sdk_process_leaves_its_call_running_but_an_interrupt_cancels_it(mesh, stop_signal):
    key, call_count = stop_signal.name, len(mesh.upstream.calls)
    arguments = ["run", "shop_create_order", f"key={key}", "--idempotency-key", key]
    process = mesh.processes.start(TU, *arguments, env=mesh.env)
    wait_until(lambda: mesh.upstream.running)
    process.stop(stop_signal)
    if stop_signal is signal.SIGINT:
        wait_until(lambda: not mesh.upstream.running)
    _released_keys.add(key)
    repeat = mesh.run_tu(*arguments)
    assert (repeat.returncode == 0) == (stop_signal is signal.SIGKILL), repeat
    assert len(mesh.upstream.calls) == call_count + 1


async def test_call_survives_a_killed_bridge(mesh):
    call_count, meta = len(mesh.upstream.calls), {"toolmesh/idempotencyKey": "bridge"}
    async with aiohttp.ClientSession() as http:
        client = RawClient(http, mesh.mcp_url)
        call = asyncio.create_task(client.call("shop_create_order", {"key": "bridge"}, _meta=meta))
        await wait_until_async(lambda: mesh.upstream.running)
        mesh.bridge.stop(signal.SIGKILL)
        with pytest.raises(aiohttp.ClientError):
            await call
        await asyncio.to_thread(mesh.bridge.start)
        _released_keys.add("bridge")
        response = await client.call("shop_create_order", {"key": "bridge"}, _meta=meta)
    assert (response.value, len(mesh.upstream.calls)) == ({"order": "bridge"}, call_count + 1)
