"""SIGTERM lets accepted calls finish. A second signal or `--drain-timeout` aborts them."""

import asyncio
import json
import re
import signal
import subprocess
import sys

import grpc
import pytest
from grpc_health.v1 import health_pb2, health_pb2_grpc

from mesh_core.model.call import Call
from mesh_core.model.outcome import Failure
from mesh_core.model.principal import LOCAL
from mesh_core.rpc.invoker_client import InvokerClient
from mesh_core.rpc.invoker_messages import read_outcome
from tests.support.bridge_client import RawClient
from tests.support.mesh import start_cluster, start_tu_up
from tests.support.processes import TU, find_free_port, is_listening, run_tu
from tests.support.upstream import MockUpstream
from tests.support.waiting import wait_until_async
from toolmesh.v1 import invoker_pb2
from toolmesh.v1.invoker_pb2_grpc import InvokerStub
from tooluniverse import SMCP

TOOLS = """
import pathlib, sys, time, uuid
from tooluniverse import SMCP, remote_tool

@remote_tool
def block_call(directory: str):
    pathlib.Path(directory, uuid.uuid4().hex).touch()
    while not pathlib.Path(directory, "released").exists():
        time.sleep(0.02)
    return "finished"

if __name__ == "__main__":
    mcp = SMCP()
    mcp.tool(block_call)
    mcp.run(sys.argv[1], port=int(sys.argv[2]))
"""
# The event that ends the calls after the first SIGTERM, and the text expected in each result.
EXPECTED_TEXT_BY_TRIGGER = {"release": "finished", "second signal": "may have run"}


class BlockingTool:
    """A tool whose calls block until `release` is called."""

    def __init__(self, directory):
        self.path = directory / "blocking.py"
        self.path.write_text(TOOLS)
        self._directory = directory / "calls"
        self._directory.mkdir()
        self.arguments = {"directory": str(self._directory)}

    def count_calls(self):
        return sum(path.name != "released" for path in self._directory.iterdir())

    def release(self):
        (self._directory / "released").touch()

    async def start_calls(self, *calls):
        tasks = [asyncio.ensure_future(call) for call in calls]
        await wait_until_async(
            lambda: self.count_calls() == len(tasks) or any(t.done() for t in tasks)
        )
        assert not [task.result() for task in tasks if task.done()]
        return tasks


@pytest.fixture
def tool(tmp_path):
    return BlockingTool(tmp_path)


async def call_over_mcp(http, url, protocol, name, arguments, token=None):
    client = await RawClient(http, url, protocol, token).open()
    return (await client.call(name, arguments)).result["content"][0]["text"]


def get_text(outcome):
    return outcome.text if isinstance(outcome, Failure) else outcome.result.json.decode()


async def call_over_grpc(address, method, name, arguments):
    arguments_json = json.dumps(arguments).encode()
    if method == "Exchange":
        client = InvokerClient(address)
        try:
            return get_text(await client.invoke(Call(name, arguments_json, LOCAL)))
        finally:
            await client.close()
    request = invoker_pb2.InvokeRequest(tool=name, arguments=arguments_json)
    async with grpc.aio.insecure_channel(address) as channel:
        if method == "Invoke":
            return get_text(read_outcome(await InvokerStub(channel).Invoke(request)))
        events = [event async for event in InvokerStub(channel).InvokeWithNotices(request)]
        return get_text(read_outcome(events[-1].outcome))


async def terminate_process(process):
    process.terminate()
    await wait_until_async(lambda: "Stopping on SIGTERM" in process.output)


async def check_shutdown(process, trigger, release, tasks):
    assert not any(task.done() for task in tasks)
    if trigger == "release":
        release()
    else:
        process.terminate()
    for text in await asyncio.wait_for(asyncio.gather(*tasks), 30):
        assert EXPECTED_TEXT_BY_TRIGGER[trigger] in text
    assert await asyncio.to_thread(process.wait, 20) == 0
    assert "Traceback" not in process.output


async def start_calls_on_every_route(http, node, tool):
    return await tool.start_calls(
        *(
            call_over_mcp(http, node.mcp_url, protocol, "block_call", tool.arguments)
            for protocol in ("legacy", "modern")
        ),
        *(
            call_over_grpc(node.address, method, "block_call", tool.arguments)
            for method in ("Invoke", "InvokeWithNotices", "Exchange")
        ),
    )


@pytest.mark.parametrize(
    "trigger", [pytest.param("release", marks=pytest.mark.slow), "second signal"]
)
async def test_up_drains_every_route_and_no_listener_delays_its_exit(
    processes, http, tool, trigger
):
    node = start_tu_up(processes, tool.path)
    tasks = await start_calls_on_every_route(http, node, tool)
    notification_stream = await RawClient(http, node.mcp_url).listen()
    async with grpc.aio.insecure_channel(node.address) as channel:
        health_stream = health_pb2_grpc.HealthStub(channel).Watch(health_pb2.HealthCheckRequest())
        version_stream = InvokerStub(channel).WatchVersions(invoker_pb2.WatchVersionsRequest())
        await health_stream.read(), await version_stream.read()

        await terminate_process(node.process)

        assert "result" in await notification_stream.read_message()
        await wait_until_async(
            lambda: not (is_listening(node.port) or is_listening(node.grpc_port))
        )
        await check_shutdown(node.process, trigger, tool.release, tasks)
    assert tool.count_calls() == len(tasks)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("flags", "signal_number"), [(["--drain-timeout=0.3"], signal.SIGTERM), ([], signal.SIGINT)]
)
async def test_a_drain_timeout_or_ctrl_c_aborts_calls(processes, http, tool, flags, signal_number):
    node = start_tu_up(processes, tool.path, *flags)
    tasks = await start_calls_on_every_route(http, node, tool)

    node.process.send_signal(signal_number)

    for text in await asyncio.wait_for(asyncio.gather(*tasks), 30):
        assert "drain timeout" in text and "may have run" in text
    assert await asyncio.to_thread(node.process.wait, 20) == 0


@pytest.mark.slow
@pytest.mark.parametrize(("program", "trigger"), [("tu", "second signal"), ("SMCP", "release")])
async def test_a_tool_server_drains(processes, http, tool, program, trigger):
    port = find_free_port()
    commands = {
        "tu": (TU, "serve", tool.path, "--port"),
        "SMCP": (sys.executable, tool.path, "http"),
    }
    process = processes.start(*commands[program], port).wait_for_port(port)
    url = f"http://127.0.0.1:{port}/mcp"

    async def call_over_rest():
        async with http.post(f"{url}/tools/block_call", json=tool.arguments) as response:
            return await response.text()

    tasks = await tool.start_calls(
        call_over_mcp(http, url, "legacy", "block_call", tool.arguments), call_over_rest()
    )

    process.terminate()

    await wait_until_async(lambda: not is_listening(port))
    await check_shutdown(process, trigger, tool.release, tasks)


@pytest.mark.slow
@pytest.mark.parametrize(("program", "trigger"), [("tu", "release"), ("SMCP", "second signal")])
async def test_a_stdio_server_drains_and_rejects_new_calls(processes, home, tool, program, trigger):
    (home / "tools").mkdir(parents=True)
    (home / "tools/blocking_tool.py").write_text(TOOLS)
    commands = {"tu": (TU, "serve", "--full"), "SMCP": (sys.executable, tool.path, "stdio", 0)}
    process = processes.start(*commands[program], stdin=subprocess.PIPE, stdout=subprocess.PIPE)

    def send_call(arguments):
        params = {"name": "block_call", "arguments": arguments}
        message, _ = RawClient(None, "").build_request("tools/call", params)
        process.stdin.write(json.dumps(message).encode() + b"\n")
        process.stdin.flush()

    async def read_response():
        return (await asyncio.to_thread(process.stdout.readline)).decode()

    async def is_rejecting_calls():
        send_call({})
        return "stopping, so this call was not sent" in await read_response()

    send_call(tool.arguments)
    await wait_until_async(tool.count_calls, timeout=60)

    process.terminate()

    await wait_until_async(is_rejecting_calls)
    await check_shutdown(process, trigger, tool.release, [asyncio.ensure_future(read_response())])


@pytest.mark.slow
@pytest.mark.parametrize(
    ("service", "trigger"),
    [("invoker", "release"), ("invoker", "second signal"), ("bridge", "second signal")],
)
async def test_a_call_through_a_bridge_survives_a_drain(processes, http, service, trigger):
    async with MockUpstream() as upstream:
        release_event = asyncio.Event()

        @upstream.add_tool
        async def block_call():
            await release_event.wait()
            return "finished"

        run_tu("connect", upstream.url, "--name", "up")
        cluster = start_cluster(processes)
        tasks = [
            asyncio.ensure_future(
                call_over_mcp(http, cluster.mcp_url, protocol, "up_block_call", {})
            )
            for protocol in ("legacy", "modern")
        ]
        await wait_until_async(lambda: upstream.running == len(tasks))
        process = getattr(cluster, service).process

        await terminate_process(process)

        await check_shutdown(process, trigger, release_event.set, tasks)
        assert len(upstream.calls) == len(tasks)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("stop_target", "trigger"), [("mesh", "release"), ("agent", "second signal")]
)
async def test_a_call_through_a_tunnel_survives_a_drain(
    processes, home, http, tool, stop_target, trigger
):
    key = run_tu("key", "create", "lab", "--role", "computer").stdout.strip()
    config = home / "mesh.yaml"
    # The rate limit leaves the tunnel idle while the second call still waits.
    policy = "{max_concurrency: 1, rate_limit: {per_second: 0.4, burst: 1}}"
    config.write_text(f"upstreams: [{{name: gpu, owner: lab, policy: {policy}}}]")
    node = start_tu_up(processes, config)
    command = (TU, "serve", tool.path, "--share", "--name", "gpu", "--service", node.url)
    agent = processes.start(*command, env={"TOOLUNIVERSE_SERVICE_KEY": key})
    admin_key = (home / "admin.key").read_text().strip()
    client = RawClient(http, node.mcp_url, token=admin_key)
    await wait_until_async(client.list_tools, timeout=60)

    def call_tool():
        return call_over_mcp(
            http, node.mcp_url, "modern", "gpu_block_call", tool.arguments, admin_key
        )

    async def has_queued_call():
        async with http.get(f"http://127.0.0.1:{node.ops_port}/metrics") as response:
            return re.search(r"^toolmesh_queued\S* 1", await response.text(), re.MULTILINE)

    tasks = await tool.start_calls(call_tool())
    if stop_target == "mesh":
        tasks.append(asyncio.ensure_future(call_tool()))
        await wait_until_async(has_queued_call)
    process = node.process if stop_target == "mesh" else agent

    await terminate_process(process)

    await check_shutdown(process, trigger, tool.release, tasks)


async def test_stopping_smcp_aborts_a_call_with_an_error_and_it_can_start_again(http):
    mcp, port, started_calls = SMCP(), find_free_port(), []
    url = f"http://127.0.0.1:{port}/mcp/tools/sleep"

    @mcp.tool
    async def sleep(seconds: float):
        started_calls.append(seconds)
        await asyncio.sleep(seconds)

    mcp.start(port=port)
    request = asyncio.ensure_future(http.post(url, json={"seconds": 600}))
    await wait_until_async(lambda: started_calls)

    await asyncio.to_thread(mcp.stop)

    assert "may have run" in await (await request).text()
    mcp.start(port=port)
    assert (await http.post(url, json={"seconds": 0})).status == 200
    await asyncio.to_thread(mcp.stop)


@pytest.mark.slow
def test_sighup_stops_a_server_cleanly(processes):
    # The server would inherit an ignored SIGHUP from a test run under `nohup`.
    previous_handler = signal.signal(signal.SIGHUP, signal.SIG_DFL)
    node = start_tu_up(processes)
    signal.signal(signal.SIGHUP, previous_handler)

    assert node.stop(signal.SIGHUP) == 0
