"""An upstream's policies cover its resources, through a bridge, gRPC and a real FastMCP server."""

import asyncio
import json
import sys
import time

import aiohttp
import pytest

from tests.support.bridge_client import RawClient, wait_until_listed
from tests.support.mesh import start_cluster
from tests.support.processes import ROOT, find_free_port
from tests.support.telemetry import Scrape

pytestmark = pytest.mark.slow


def start_mesh(processes, tmp_path, path, policy):
    port = find_free_port()
    command = (sys.executable, "-m", "tests.support.fastmcp_upstream", port)
    upstream = processes.start(*command, env={"PYTHONPATH": str(ROOT)}).wait_for_port(port)
    spec = {"name": "up", "url": f"http://127.0.0.1:{port}{path}", "policy": policy}
    spec |= {"transport": "sse"} if path.endswith("sse") else {}
    (tmp_path / "mesh.json").write_text(json.dumps({"upstreams": [spec]}))
    cluster = start_cluster(processes)
    apply_result = cluster.run_tu("apply", tmp_path / "mesh.json")
    assert apply_result.returncode == 0, apply_result.stderr
    wait_until_listed(cluster.mcp_url, "up_version")
    return cluster, upstream


async def send_requests(cluster, count, method, **params):
    async with aiohttp.ClientSession() as http:
        client = await RawClient(http, cluster.mcp_url).open()
        return await asyncio.gather(*(client.request(method, **params) for _ in range(count)))


def read_resources(cluster, count):
    return asyncio.run(send_requests(cluster, count, "resources/read", uri="gene://TP53"))


def test_reads_are_rate_limited_counted_audited_and_rejected_by_an_open_breaker(
    processes, tmp_path
):
    breaker = {"failures": 2, "cooldown": 600}
    policy = {"rate_limit": {"per_second": 2}, "breaker": breaker, "recovery_timeout": 0}
    cluster, upstream = start_mesh(processes, tmp_path, "/both/mcp", policy)

    start_time = time.monotonic()
    responses = read_resources(cluster, 30)
    assert time.monotonic() - start_time >= 29 / 2
    assert {response.result["contents"][0]["text"] for response in responses} == {"About TP53"}

    upstream.stop()
    for _ in range(breaker["failures"]):
        asyncio.run(send_requests(cluster, 1, "tools/call", name="up_version"))
    errors = [response.error for response in read_resources(cluster, 30)]
    assert {error["data"]["reason"] for error in errors} == {"circuit_open"}

    scrape = Scrape.from_port(cluster.invoker.ops_port)
    for outcome in ("ok", "circuit_open"):
        assert scrape.get_total("calls_total", tool="resources/read", outcome=outcome) == 30
    cluster.invoker.process.wait_for(lambda: cluster.invoker.output.count("resources/read") == 60)


@pytest.mark.parametrize("path", ["/both/mcp", "/legacy/mcp", "/old/sse"])
def test_error_responses_to_other_requests_open_no_breaker(processes, tmp_path, path):
    cluster, _ = start_mesh(
        processes, tmp_path, path, {"breaker": {"failures": 2, "cooldown": 600}}
    )
    reference, argument = (
        {"type": "ref/prompt", "name": "up_summarise"},
        {"name": "topic", "value": ""},
    )

    for _ in range(3):
        [completion] = asyncio.run(
            send_requests(cluster, 1, "completion/complete", ref=reference, argument=argument)
        )
        [prompt] = asyncio.run(send_requests(cluster, 1, "prompts/get", name="up_summarise"))
        [resource] = asyncio.run(send_requests(cluster, 1, "resources/read", uri="gene://a/b"))
        assert completion.result["completion"]["values"] == []
        assert "topic" in prompt.error["message"]
        assert "gene://a/b" in resource.error["message"]

    assert read_resources(cluster, 1)[0].result["contents"][0]["text"] == "About TP53"
    [call] = asyncio.run(send_requests(cluster, 1, "tools/call", name="up_version"))
    assert not call.result.get("isError")
