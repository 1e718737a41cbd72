"""An input request reaches only the client whose call raised it, and expires if unanswered."""

import asyncio
import contextlib
import itertools
from dataclasses import dataclass
from pathlib import Path

import psutil
import pytest
import yaml

from tests.support.bridge_client import RawClient, wait_until_listed
from tests.support.interactive_client import (
    CLIENT_MODES,
    InteractiveClient,
    build_reply,
    read_events,
)
from tests.support.mesh import Service, start_tu_up
from tests.support.processes import Processes, find_free_port
from tests.support.traffic import generate_call_id
from tests.support.upstream import build_upstream_command
from tests.support.waiting import wait_until_async

pytestmark = pytest.mark.slow

# On these transports, a request does not identify the call that raised it.
AMBIGUOUS_UPSTREAMS = ["legacy_stdio", "legacy_sse"]
UPSTREAMS = [*AMBIGUOUS_UPSTREAMS, "legacy_http", "modern_stdio", "modern_http"]
ELICITATION_META = {"io.modelcontextprotocol/clientCapabilities": {"elicitation": {}}}


@dataclass
class Mesh:
    node: Service
    directory: Path
    keys: list

    def create_client(self, index, generation, **options):
        return InteractiveClient([self.node], generation, self.keys[index], **options)

    def open_gate(self, name):
        (self.directory / name).touch()
        return name

    def read_events(self, name):
        return read_events(self.directory / "events.jsonl", name)

    async def wait_for_event(self, name, event):
        await wait_until_async(lambda: event in self.read_events(name))


@pytest.fixture(scope="module")
def directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("gates")
    (directory / "events.jsonl").touch()
    return directory


@pytest.fixture(scope="module")
def ports():
    return {"legacy": find_free_port(), "modern": find_free_port()}


@pytest.fixture(scope="module")
def config(directory, ports):
    script = directory / "script.py"
    script.write_text(
        "from tests.support.gated_tools import add_gated_tools\n"
        f"add_gated_tools(upstream, {str(directory)!r})"
    )
    sse_url = f"http://127.0.0.1:{ports['legacy']}/sse"
    specs = [{"name": "legacy_sse", "url": sse_url, "transport": "sse"}]
    with Processes(directory) as processes:
        for protocol, port in ports.items():
            command = build_upstream_command("--protocol", protocol, "--script", script)
            processes.start(*command, "--port", port).wait_for_port(port)
            specs.append({"name": f"{protocol}_http", "url": f"http://127.0.0.1:{port}/mcp"})
            specs.append({"name": f"{protocol}_stdio", "command": list(command)})
        options = {"shared": True, "tools": {"elicit_briefly": {"input_timeout": 0.5}}}
        config = {"upstreams": [spec | options for spec in specs]}
        (directory / "mesh.yaml").write_text(yaml.safe_dump(config))
        yield directory / "mesh.yaml"


@contextlib.contextmanager
def start_node(tmp_path_factory, config):
    work_directory = tmp_path_factory.mktemp("node")
    with Processes(work_directory) as processes:
        node = start_tu_up(processes, config, home=work_directory / "home")
        for upstream in UPSTREAMS:
            wait_until_listed(node.mcp_url, f"{upstream}_elicit")
        yield node


@pytest.fixture(scope="module")
def keyless_mesh(tmp_path_factory, config, directory):
    with start_node(tmp_path_factory, config) as node:
        yield Mesh(node, directory, [None, None])


@pytest.fixture(scope="module")
def keyed_mesh(tmp_path_factory, config, directory):
    with start_node(tmp_path_factory, config) as node:
        results = [node.run_tu("key", "create", name) for name in ("first", "second")]
        assert [result.returncode for result in results] == [0, 0]
        keys = [result.stdout.strip() for result in results]
        wait_until_listed(node.mcp_url, "legacy_http_elicit", keys[-1])
        yield Mesh(node, directory, keys)


@pytest.fixture(params=["keyed_mesh", "keyless_mesh"])
def mesh(request):
    return request.getfixturevalue(request.param)


def start_call(client, tool, name):
    return asyncio.create_task(client.call_tool_mcp(tool, {"name": name}))


@pytest.mark.parametrize("upstream", UPSTREAMS)
@pytest.mark.parametrize("generation", CLIENT_MODES)
class TestTwoClients:
    @pytest.fixture
    async def clients(self, mesh, generation):
        async with (
            mesh.create_client(0, generation) as first_client,
            mesh.create_client(1, generation) as second_client,
        ):
            yield first_client, second_client

    async def test_alternating_calls_each_reach_their_client(self, mesh, clients, upstream):
        for client in clients * 2:
            name = mesh.open_gate(generate_call_id())

            assert await client.call_for_text(f"{upstream}_elicit", name) == build_reply(name)
            assert client.messages.pop() == name
        assert [client.messages for client in clients] == [[], []]

    async def test_concurrent_calls_reach_their_client_or_are_refused(
        self, mesh, clients, upstream
    ):
        owners = {mesh.open_gate(generate_call_id()): client for client in clients * 4}
        calls = {
            name: start_call(owner, f"{upstream}_elicit", name) for name, owner in owners.items()
        }

        for name, call in calls.items():
            result = await call
            if result.is_error:
                assert upstream in AMBIGUOUS_UPSTREAMS, result
                assert mesh.read_events(name)[-1] == "aborted"
            else:
                assert result.content[0].text == build_reply(name)
            assert mesh.read_events(name).count("started") == 1
        for client in clients:
            assert all(owners[message] is client for message in client.messages)

    async def test_a_request_never_reaches_the_client_of_another_running_call(
        self, mesh, clients, upstream
    ):
        first_client, second_client = clients
        name, blocked_name = generate_call_id(), generate_call_id()
        call = start_call(first_client, f"{upstream}_elicit", name)
        await mesh.wait_for_event(name, "started")
        blocked_call = start_call(second_client, f"{upstream}_block", blocked_name)
        await mesh.wait_for_event(blocked_name, "started")

        mesh.open_gate(name)
        result = await call
        mesh.open_gate(blocked_name)

        assert result.is_error == (upstream in AMBIGUOUS_UPSTREAMS)
        assert first_client.messages == ([] if result.is_error else [name])
        assert (await blocked_call).content[0].text == blocked_name
        assert second_client.messages == []


@pytest.mark.parametrize("upstream", AMBIGUOUS_UPSTREAMS)
async def test_a_second_request_of_a_waiting_call_reaches_no_other_client(mesh, upstream):
    name, blocked_name, release_event = generate_call_id(), generate_call_id(), asyncio.Event()

    async def respond(message):
        await release_event.wait()
        return build_reply(message)

    async with (
        mesh.create_client(0, "handshake", respond=respond) as first_client,
        mesh.create_client(1, "handshake") as second_client,
    ):
        call = start_call(first_client, f"{upstream}_elicit_twice", name)
        await wait_until_async(lambda: first_client.messages)
        blocked_call = start_call(second_client, f"{upstream}_block", blocked_name)
        await mesh.wait_for_event(blocked_name, "started")

        mesh.open_gate(name)
        await mesh.wait_for_event(name, "second response")
        mesh.open_gate(blocked_name)
        await blocked_call
        release_event.set()
        await call

    assert second_client.messages == []


@pytest.mark.parametrize("generation", CLIENT_MODES)
@pytest.mark.parametrize("upstream", [*AMBIGUOUS_UPSTREAMS, "legacy_http"])
async def test_the_request_of_a_cancelled_call_reaches_no_client(mesh, generation, upstream):
    cancelled_name, blocked_name = generate_call_id(), generate_call_id()
    async with (
        mesh.create_client(0, generation) as first_client,
        mesh.create_client(1, generation) as second_client,
    ):
        cancelled_call = start_call(first_client, f"{upstream}_elicit", cancelled_name)
        await mesh.wait_for_event(cancelled_name, "started")
        cancelled_call.cancel()
        await mesh.wait_for_event(cancelled_name, "cancellation ignored")
        blocked_call = start_call(second_client, f"{upstream}_block", blocked_name)
        await mesh.wait_for_event(blocked_name, "started")

        mesh.open_gate(cancelled_name)
        # The response stream of a cancelled HTTP request is closed, so no refusal follows.
        await mesh.wait_for_event(
            cancelled_name, "aborted" if upstream in AMBIGUOUS_UPSTREAMS else "requested"
        )
        mesh.open_gate(blocked_name)

        assert (await blocked_call).content[0].text == blocked_name
    assert first_client.messages == second_client.messages == []


def build_responses(result):
    response = {"action": "accept", "content": {"value": "yes"}}
    return {
        "requestState": result["requestState"],
        "inputResponses": dict.fromkeys(result["inputRequests"], response),
    }


@pytest.mark.parametrize("upstream", UPSTREAMS)
async def test_only_the_caller_can_respond_and_only_once(keyed_mesh, http, upstream):
    owner, other = (RawClient(http, keyed_mesh.node.mcp_url, token=key) for key in keyed_mesh.keys)
    name = keyed_mesh.open_gate(generate_call_id())

    async def call_tool(client, name, **params):
        return await client.call(
            f"{upstream}_elicit", {"name": name}, _meta=ELICITATION_META, **params
        )

    responses = build_responses((await call_tool(owner, name)).result)
    other_response = await call_tool(other, name, **responses)
    changed_response = await call_tool(owner, "other arguments", **responses)
    owner_response = await call_tool(owner, name, **responses)
    repeated_response = await call_tool(owner, name, **responses)

    assert owner_response.result["content"][0]["text"] == "yes"
    for response in (other_response, changed_response, repeated_response):
        assert response.error["code"] == -32602
    assert keyed_mesh.read_events(name).count("accepted") == 1


@pytest.mark.parametrize("upstream", UPSTREAMS)
async def test_a_handshake_based_client_that_never_responds_gets_a_failure(keyless_mesh, upstream):
    mesh, withdrawn = keyless_mesh, asyncio.Event()
    name = mesh.open_gate(generate_call_id())

    async def wait_forever(_):
        try:
            await asyncio.Event().wait()
        finally:
            withdrawn.set()

    async with mesh.create_client(0, "handshake", respond=wait_forever) as client:
        result = await start_call(client, f"{upstream}_elicit_briefly", name)
        await wait_until_async(withdrawn.is_set)

    assert result.is_error
    assert "input_timeout" in result.content[0].text
    if upstream.startswith("legacy"):
        await mesh.wait_for_event(name, "aborted")


@pytest.mark.parametrize("upstream", [*AMBIGUOUS_UPSTREAMS, "legacy_http"])
async def test_an_expired_request_frees_the_upstream_for_another_caller(keyed_mesh, http, upstream):
    mesh, tool = keyed_mesh, f"{upstream}_elicit_briefly"
    client = RawClient(http, mesh.node.mcp_url, token=mesh.keys[0])
    name, next_name = (mesh.open_gate(generate_call_id()) for _ in range(2))

    result = (await client.call(tool, {"name": name}, _meta=ELICITATION_META)).result
    await mesh.wait_for_event(name, "aborted")
    responses = build_responses(result)
    late_response = await client.call(tool, {"name": name}, _meta=ELICITATION_META, **responses)
    async with mesh.create_client(1, "stateless") as other_client:
        next_text = await other_client.call_for_text(f"{upstream}_elicit", next_name)

    assert b"input_timeout" in late_response.body
    assert mesh.read_events(name) == ["started", "requested", "aborted"]
    assert next_text == build_reply(next_name)


async def test_expired_requests_free_their_connections(keyless_mesh, ports, http):
    mesh, call_count = keyless_mesh, 100
    client = RawClient(http, mesh.node.mcp_url)

    def count_connections():
        connections = psutil.Process(mesh.node.process.pid).net_connections()
        return sum(item.raddr.port == ports["legacy"] for item in connections if item.raddr)

    async def count_running_calls():
        return (await client.call("legacy_http_stats")).value["running"] - 1

    running_count, initial_count = await count_running_calls(), count_connections()
    names = [mesh.open_gate(generate_call_id()) for _ in range(call_count)]
    for batch in itertools.batched(names, 20, strict=True):
        responses = await asyncio.gather(
            *(
                client.call("legacy_http_elicit_briefly", {"name": name}, _meta=ELICITATION_META)
                for name in batch
            )
        )
        assert {response.result["resultType"] for response in responses} == {"input_required"}

    for name in names:
        await mesh.wait_for_event(name, "aborted")
    assert await count_running_calls() == running_count
    await wait_until_async(lambda: count_connections() <= initial_count + 20)
