"""Repeatedly adding and removing upstreams, subprocesses and sessions leaks no resources."""

import asyncio
import time

import psutil
import pytest

from tests.support.bridge_client import RawClient
from tests.support.mesh import start_tu_up
from tests.support.sdk import write_file
from tests.support.subprocesses import has_exited, wrap_with_helper
from tests.support.upstream import MockUpstream, build_upstream_command, echo
from tests.support.waiting import wait_until_async

pytestmark = pytest.mark.slow


async def test_ten_slow_upstreams_and_an_unresponsive_one_start_concurrently(
    processes, tmp_path, http
):
    delays = {f"slow{n}": 3 for n in range(10)} | {"silent": 600}
    mocks = {n: MockUpstream(echo, protocol="legacy", handshake_delay=d) for n, d in delays.items()}
    upstreams = [{"name": n, "url": processes.enter_context(m).url} for n, m in mocks.items()]
    upstreams[-1]["handshake_timeout"] = 4
    node = start_tu_up(processes, write_file(tmp_path / "mesh.yaml", {"upstreams": upstreams}))
    start_time = time.monotonic()

    client = await RawClient(http, node.mcp_url, "legacy").open()
    responses = await asyncio.gather(*(client.call(f"slow{n}_echo", {"n": n}) for n in range(10)))

    assert [response.value for response in responses] == [{"n": n} for n in range(10)]
    # Sequential handshakes would take 30 s.
    assert time.monotonic() - start_time < 12
    assert "within 4 s" in (await client.call("silent_echo")).result["content"][0]["text"]


async def test_subprocesses_exit_on_disconnect_and_on_sigterm(processes, tmp_path, http):
    node, pid_file = start_tu_up(processes), tmp_path / "pids"
    client = RawClient(http, node.mcp_url)

    async def connect_upstream(name):
        assert (
            node.run_tu(
                "connect",
                "--name",
                name,
                "--",
                *wrap_with_helper(pid_file, build_upstream_command()),
            ).returncode
            == 0
        )
        await wait_until_async(lambda: is_listed(name))
        assert (await client.call(f"{name}_add", {"a": 1, "b": 2})).value == 3

    async def is_listed(name):
        return f"{name}_add" in await client.list_tools()

    def read_pids():
        return list(map(int, pid_file.read_text().split()))

    for number in range(20):
        await connect_upstream(f"child{number}x")
        assert node.run_tu("disconnect", f"child{number}x").returncode == 0
    await wait_until_async(lambda: all(map(has_exited, read_pids())))
    await connect_upstream("last")
    assert node.stop() == 0

    assert len(read_pids()) == 3 * 21
    await wait_until_async(lambda: all(map(has_exited, read_pids())), timeout=5)


async def test_thousands_of_sessions_do_not_leak_memory(processes, http):
    node = start_tu_up(processes)
    process, sizes = psutil.Process(node.process.pid), []

    for _ in range(3):
        for number in range(1000):
            client = await RawClient(http, node.mcp_url, "legacy").open()
            assert await client.list_tools() == {}
            if number % 2:
                assert (await client.send(None, client.headers, "DELETE")).status < 300
        sizes.append(process.memory_info().rss)

    assert sizes[2] - sizes[0] < 8 << 20
