"""Instructions, colliding URIs and MCP Apps, through a cluster's gRPC and through `tu serve`."""

import asyncio
import os

import aiohttp
import fastmcp
import pytest
from fastmcp.client.transports import StdioTransport

from tests.support.bridge_client import RawClient, wait_until_listed
from tests.support.mesh import start_cluster
from tests.support.processes import TU, run_tu
from tests.support.resource_upstream import (
    add_tool,
    build_upstream,
    fetch_instructions,
    list_uris,
    read_text,
)

pytestmark = pytest.mark.slow

URI = "file:///notes.md"


def connect_upstreams(processes, run_tu):
    for name in "ab":
        upstream = build_upstream(name, uris=[URI], instructions=f"Be brief, says {name}.")
        add_tool(upstream, f"show_{name}", resourceUri="ui://page")
        result = run_tu("connect", processes.enter_context(upstream).url, "--name", name)
        assert result.returncode == 0, result.stderr


@pytest.fixture
def cluster(processes):
    cluster = start_cluster(processes)
    connect_upstreams(processes, cluster.run_tu)
    wait_until_listed(cluster.mcp_url, "b_show_b")
    return cluster


async def test_a_cluster_serves_instructions_colliding_uris_and_apps(cluster):
    async with aiohttp.ClientSession() as http:
        clients = [await RawClient(http, cluster.mcp_url, e).open() for e in ("legacy", "modern")]
        for client in clients:
            tools, uris = await client.list_tools(), await list_uris(client)
            for name in "ab":
                assert f"Be brief, says {name}." in await fetch_instructions(client)
                assert await read_text(client, uris[name]) == f"{name} {URI}"
                page_uri = tools[f"{name}_show_{name}"]["_meta"]["ui"]["resourceUri"]
                assert await read_text(client, page_uri) == f"{name} ui://page"
                assert (await client.call(f"show_{name}")).value[0] == name

        await asyncio.to_thread(cluster.invoker.stop)

        for client in clients:
            assert "Be brief, says a." in await fetch_instructions(client)


async def test_tu_serve_returns_instructions_in_both_handshakes(processes):
    connect_upstreams(processes, run_tu)

    for mode in ("legacy", "auto"):
        transport = StdioTransport(str(TU), ["serve"], env=dict(os.environ), keep_alive=False)
        async with fastmcp.Client(transport, mode=mode) as client:
            assert (client.protocol_version == "2026-07-28") == (mode == "auto")
            assert "find_tools" in client.instructions
            assert "Be brief, says b." in client.instructions
