"""A bridge that is stopping still receives the response to an input request."""

import asyncio
import os
import signal
import sys

import aiohttp
import pytest

from tests.support.asking_mesh import CapableClient
from tests.support.bridge_client import wait_until_listed
from tests.support.mesh import start_cluster
from tests.support.processes import ROOT
from tests.support.sdk import write_file
from tests.support.waiting import wait_until_async


@pytest.mark.slow
async def test_the_only_bridge_receives_a_response_after_sigterm(processes, tmp_path):
    cluster = start_cluster(processes)
    script, journal = ROOT / "tests/support/eliciting_upstream.py", tmp_path / "events.jsonl"
    upstream = {"name": "u", "command": [sys.executable, str(script), str(journal), "handshake"]}
    result = cluster.run_tu("apply", write_file(tmp_path / "mesh.json", {"upstreams": [upstream]}))
    assert result.returncode == 0, result.stderr
    await asyncio.to_thread(wait_until_listed, cluster.mcp_url, "u_delete_sample")

    async with aiohttp.ClientSession() as http:
        client = await CapableClient(http, cluster.mcp_url, "legacy", {"elicitation": {}}).open()
        params = {"name": "u_delete_sample", "arguments": {"name": "a"}}
        stream = await client.open_stream("tools/call", **params)
        request = await stream.read_message()
        os.kill(cluster.bridge.process.pid, signal.SIGTERM)
        await wait_until_async(lambda: "Waiting for the responses" in cluster.bridge.output)

        await client.respond(request, result={"action": "accept", "content": {"value": "yes"}})

        assert (await stream.read_message())["result"]["content"][0]["text"] == "Deleted a: yes"
    assert cluster.bridge.process.wait(30) == 0
