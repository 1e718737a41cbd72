"""Real FastMCP servers request input from real FastMCP clients, in each pair of versions."""

import asyncio
import signal
import sys
from dataclasses import dataclass
from pathlib import Path

import aiohttp
import pytest
import yaml
from fastmcp.client.elicitation import ElicitResult

from tests.support.asking_mesh import CapableClient
from tests.support.cluster import ReplicatedCluster
from tests.support.interactive_client import (
    CLIENT_MODES,
    InteractiveClient,
    build_reply,
    read_events,
)
from tests.support.mesh import start_tu_up
from tests.support.processes import ROOT, Processes, find_free_port
from tests.support.telemetry import Scrape
from tests.support.traffic import generate_call_id
from tests.support.waiting import wait_until_async

pytestmark = [pytest.mark.slow, pytest.mark.timeout(300)]

UPSTREAMS = ["handshake_http", "handshake_stdio", "stateless_http", "stateless_stdio"]
SURVEY_FIELDS = ["species", "tissue", "assay"]


@dataclass
class Deployment:
    bridges: list
    invokers: list
    journal: Path
    key: str | None = None

    def create_client(self, generation, **options):
        return InteractiveClient(self.bridges, generation, self.key, **options)

    async def wait_until_listed(self):
        expected_names = {f"{upstream}_delete_sample" for upstream in [*UPSTREAMS, "pinned_http"]}
        for bridge in self.bridges:
            async with InteractiveClient([bridge], "stateless", self.key) as client:

                async def are_tools_listed():
                    return expected_names <= {tool.name for tool in await client.list_tools()}

                await wait_until_async(are_tools_listed, timeout=90)


@pytest.fixture(scope="module")
def journal(tmp_path_factory):
    return tmp_path_factory.mktemp("journal") / "events.jsonl"


@pytest.fixture(scope="module")
def upstream_specs(journal):
    command = [sys.executable, str(ROOT / "tests/support/eliciting_upstream.py"), str(journal)]
    port = find_free_port()
    with Processes(journal.parent) as processes:
        processes.start(*command, port).wait_for_port(port)
        yield [
            {"name": "handshake_http", "url": f"http://127.0.0.1:{port}/handshake/mcp"},
            {
                "name": "pinned_http",
                "url": f"http://127.0.0.1:{port}/dual/mcp",
                "protocol": "handshake",
            },
            {"name": "stateless_http", "url": f"http://127.0.0.1:{port}/stateless/mcp"},
            {"name": "handshake_stdio", "command": [*command, "handshake"]},
            # On stdio, the default is the handshake if the server accepts it.
            {
                "name": "stateless_stdio",
                "command": [*command, "stateless"],
                "protocol": "stateless",
            },
        ]


@pytest.fixture(scope="module")
def single_node(tmp_path_factory, upstream_specs, journal):
    directory = tmp_path_factory.mktemp("node")
    (directory / "mesh.yaml").write_text(yaml.safe_dump({"upstreams": upstream_specs}))
    with Processes(directory) as processes:
        node = start_tu_up(processes, directory / "mesh.yaml", home=directory / "home")
        deployment = Deployment([node], [node], journal)
        asyncio.run(deployment.wait_until_listed())
        yield deployment


@pytest.fixture(scope="module")
def cluster(tmp_path_factory, upstream_specs, journal):
    with ReplicatedCluster(tmp_path_factory.mktemp("cluster")) as cluster:
        result = cluster.apply(upstreams=upstream_specs)
        assert result.returncode == 0, result.stderr
        deployment = Deployment(cluster.bridges, cluster.invokers, journal, cluster.caller_key)
        asyncio.run(deployment.wait_until_listed())
        cluster.wait_for_config()
        yield deployment


@pytest.fixture(params=["single_node", "cluster"])
def deployment(request):
    return request.getfixturevalue(request.param)


def kill_and_restart(services):
    for service in services:
        service.stop(signal.SIGKILL)
        service.start(wait=False)
    for service in services:
        service.wait_ready()


def build_survey_result(name):
    return " | ".join(build_reply(f"{field} of {name}?") for field in SURVEY_FIELDS)


@pytest.mark.parametrize("upstream", UPSTREAMS)
@pytest.mark.parametrize("generation", CLIENT_MODES)
class TestEachPair:
    async def test_the_tool_has_its_side_effect_once_and_only_if_the_user_accepts(
        self, deployment, generation, upstream
    ):
        async def respond(_):
            return ElicitResult(action=action, content="Zürich 🧬" if action == "accept" else None)

        async with deployment.create_client(generation, respond=respond) as client:
            for action in ("accept", "decline", "cancel"):
                name, is_accepted = generate_call_id(), action == "accept"

                text = await client.call_for_text(f"{upstream}_delete_sample", name)

                assert text == (f"Deleted {name}: Zürich 🧬" if is_accepted else action)
                assert client.messages.pop() == f"Delete {name}?"
                expected_events = ["started", "deleted"] if is_accepted else ["started"]
                assert read_events(deployment.journal, name) == expected_events
            assert client.messages == []
            assert (client.protocol_version == "2026-07-28") == (generation == "stateless")

    async def test_a_call_takes_several_rounds(self, deployment, generation, upstream):
        name = generate_call_id()

        async with deployment.create_client(generation) as client:
            text = await client.call_for_text(f"{upstream}_run_survey", name)

        assert text == build_survey_result(name)
        assert client.messages == [f"{field} of {name}?" for field in SURVEY_FIELDS]
        assert read_events(deployment.journal, name) == ["started", "saved"]
        response_ports = {
            port
            for port, message in client.request_log
            if "result" in message or "inputResponses" in message.get("params", {})
        }
        assert response_ports == {bridge.port for bridge in deployment.bridges}

    async def test_sampling_and_roots_reach_the_client(self, deployment, generation, upstream):
        async def sample_model(messages, *_):
            return messages[0].content.text.upper()

        options = {"sampling_handler": sample_model, "roots": ["file:///data", "file:///notes"]}
        async with deployment.create_client(generation, **options) as client:
            sample = await client.call_for_text(f"{upstream}_sample_model", "brca1")
            roots = await client.call_for_text(f"{upstream}_list_roots", "")

        assert sample == "BRCA1"
        assert roots == "file:///data file:///notes"


@pytest.mark.parametrize("generation", CLIENT_MODES)
async def test_a_server_with_both_generations_can_be_pinned_to_the_handshake(
    single_node, generation
):
    name = generate_call_id()

    async with single_node.create_client(generation) as client:
        assert await client.call_for_text("pinned_http_run_survey", name) == build_survey_result(
            name
        )


@pytest.mark.parametrize("generation", CLIENT_MODES)
async def test_concurrent_calls_continue_on_the_invoker_that_holds_them(cluster, generation):
    def count_calls():
        scrapes = [Scrape.from_port(invoker.ops_port) for invoker in cluster.invokers]
        return [scrape.get_total("calls_total", upstream="stateless_http") for scrape in scrapes]

    names, counts_before = [generate_call_id() for _ in range(20)], count_calls()

    async with cluster.create_client(generation) as client:
        texts = await asyncio.gather(
            *(client.call_for_text("stateless_http_run_survey", name) for name in names)
        )

    assert texts == [build_survey_result(name) for name in names]
    assert [read_events(cluster.journal, name) for name in names] == [["started", "saved"]] * 20
    assert all(after > before for before, after in zip(counts_before, count_calls(), strict=True))


# Before the restarts, after which the bridges reconnect to an invoker at different times.
async def test_a_repeat_of_a_keyed_call_is_asked_again_through_any_bridge(cluster):
    async with aiohttp.ClientSession() as http, asyncio.timeout(60):
        clients = [
            CapableClient(http, bridge.mcp_url, "modern", {"elicitation": {}}, cluster.key)
            for bridge in cluster.bridges
        ]
        for name in (generate_call_id() for _ in range(8)):
            params = {"name": "stateless_http_delete_sample", "arguments": {"name": name}}
            params["_meta"] = {"toolmesh/idempotencyKey": name}
            for client in clients * 2:
                response = await client.request("tools/call", **params)
                assert response.result["resultType"] == "input_required"


async def test_a_stateless_client_continues_after_both_bridges_restart(cluster):
    names = {upstream: generate_call_id() for upstream in UPSTREAMS}
    restart_completed = asyncio.Event()

    async def respond(message):
        if message.startswith("tissue"):
            await restart_completed.wait()
        return build_reply(message)

    async with cluster.create_client("stateless", respond=respond) as client:
        calls = asyncio.gather(
            *(client.call_for_text(f"{key}_run_survey", name) for key, name in names.items())
        )
        await wait_until_async(lambda: len(client.messages) == 2 * len(names) or calls.done())
        await asyncio.to_thread(kill_and_restart, cluster.bridges)
        restart_completed.set()

        assert await calls == [build_survey_result(name) for name in names.values()]
    for name in names.values():
        assert read_events(cluster.journal, name) == ["started", "saved"]


async def test_a_call_that_is_lost_with_its_invoker_fails_and_does_not_run_again(cluster):
    names = {generation: generate_call_id() for generation in CLIENT_MODES}
    restart_completed = asyncio.Event()

    async def respond(message):
        await restart_completed.wait()
        return build_reply(message)

    async def call_tool(client, generation):
        return await client.call_for_text("handshake_http_delete_sample", names[generation])

    async with (
        cluster.create_client("handshake", respond=respond) as handshake_client,
        cluster.create_client("stateless", respond=respond) as stateless_client,
    ):
        calls = asyncio.gather(
            call_tool(handshake_client, "handshake"),
            call_tool(stateless_client, "stateless"),
            return_exceptions=True,
        )
        await wait_until_async(lambda: handshake_client.messages and stateless_client.messages)
        await asyncio.to_thread(kill_and_restart, cluster.invokers)
        restart_completed.set()
        errors = await calls

    assert all("may have run" in str(error) for error in errors), errors
    for name in names.values():
        assert [event for event in read_events(cluster.journal, name) if event != "aborted"] == [
            "started"
        ]
