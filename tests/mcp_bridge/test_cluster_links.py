"""A link is read from the upstream that returned it, regardless of which invoker ran the call."""

import asyncio

import aiohttp
import pytest
import yaml

from mesh_core.model.outcome import Reason
from mesh_core.model.principal import LOCAL
from mesh_core.model.resource_links import RECORD_LINKS_METHOD
from tests.support.bridge_client import RawClient, wait_until_listed
from tests.support.grpc_servers import GrpcMesh
from tests.support.mesh import start_bridge, start_cluster, start_invoker
from tests.support.records import build_key_record
from tests.support.resource_upstream import build_upstream, read_text


async def check_links(urls):
    async with aiohttp.ClientSession() as http:
        clients = dict(zip("ab", (RawClient(http, url) for url in urls), strict=True))

        async def get_link(name, uri):
            link = {"type": "resource_link", "uri": uri, "name": "output"}
            result = (await clients[name].call(f"{name}_respond", {"content": [7, link]})).result
            assert result["content"] == [7, link | {"uri": result["content"][1]["uri"]}]
            return result["content"][1]["uri"]

        # Concurrent calls are load-balanced across the invokers.
        uris = [f"job://{index}" for index in range(40)]
        first_links = await asyncio.gather(*(get_link("a", uri) for uri in uris))
        second_links = await asyncio.gather(*(get_link("b", uri) for uri in uris))

        assert first_links == uris
        for name, links in (("a", first_links), ("b", second_links)):
            texts = [await read_text(clients["a"], link) for link in links]
            assert texts == [f"{name} {uri}" for uri in uris]


@pytest.mark.slow
def test_equal_links_of_two_upstreams_stay_distinct_across_invokers(processes, tmp_path):
    with build_upstream("a") as upstream_a, build_upstream("b") as upstream_b:
        cluster = start_cluster(processes)
        config = {
            "upstreams": [
                {"name": upstream.label, "url": upstream.url}
                for upstream in (upstream_a, upstream_b)
            ]
        }
        (tmp_path / "mesh.yaml").write_text(yaml.safe_dump(config))
        assert cluster.run_tu("apply", tmp_path / "mesh.yaml").returncode == 0
        invokers = [cluster.invoker, start_invoker(processes, cluster.registry)]
        bridges = [start_bridge(processes, invokers, cluster.registry) for _ in range(2)]
        for bridge, tool in zip(bridges, ("a_respond", "b_respond"), strict=True):
            wait_until_listed(bridge.mcp_url, tool)

        asyncio.run(check_links([bridge.mcp_url for bridge in bridges]))


async def test_a_caller_cannot_grant_itself_a_link():
    async with GrpcMesh() as mesh:
        await mesh.start_node()
        await mesh.apply(build_key_record("alice"))
        params = {"name": "tool", "uris": ["file:///private"]}

        outcome = await mesh.create_invoker_client("alice").forward(
            RECORD_LINKS_METHOD, params, LOCAL
        )

        assert outcome.reason is Reason.FORBIDDEN
