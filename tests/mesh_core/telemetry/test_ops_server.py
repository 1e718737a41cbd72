import asyncio
import subprocess
import sys

import aiohttp
import pytest

from mesh_core.errors import ConfigError
from mesh_core.telemetry import metrics
from mesh_core.telemetry.ops_server import OpsServer
from tests.support.processes import find_free_port, find_program
from tests.support.telemetry import Scrape


class OpsClient:
    def __init__(self):
        self.port, self.ready = find_free_port(), False
        self.server = OpsServer("127.0.0.1", self.port, lambda: self.ready)

    async def get_status(self, path, method="GET", **headers):
        url = f"http://127.0.0.1:{self.port}{path}"
        async with aiohttp.request(method, url, headers=headers) as response:
            return response.status

    async def scrape(self):
        return await asyncio.to_thread(Scrape.from_port, self.port)


@pytest.fixture
async def ops():
    ops = OpsClient()
    await ops.server.start()
    yield ops
    await ops.server.stop()


async def test_liveness_is_independent_of_readiness(ops):
    assert (await ops.get_status("/healthz"), await ops.get_status("/readyz")) == (200, 503)
    ops.ready = True
    assert await ops.get_status("/readyz") == 200


async def test_dns_rebinding_and_non_get_methods_are_rejected(ops):
    for route in ops.server.routes:
        assert await ops.get_status(route.path, Host="rebound.example") == 400
        assert await ops.get_status(route.path, "POST") == 405
    assert await ops.get_status("/healthz", Host=f"[::1]:{ops.port}") == 200
    assert await ops.get_status("/") == 404


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux has all of 127.0.0.0/8")
async def test_every_loopback_address_rejects_dns_rebinding():
    server = OpsServer("127.0.0.2", port := find_free_port(), bool)
    await server.start()
    try:
        for headers, status in (({}, 200), ({"Host": "rebound.example"}, 400)):
            url = f"http://127.0.0.2:{port}/healthz"
            async with aiohttp.request("GET", url, headers=headers) as response:
                assert response.status == status
    finally:
        await server.stop()


async def test_port_in_use_error_includes_the_port(ops):
    with pytest.raises(ConfigError, match=str(ops.port)):
        await OpsServer("127.0.0.1", ops.port, bool).start()


async def test_gauges_are_read_at_each_scrape(ops):
    metrics.register_dependency("tested", "store", lambda: ops.ready)
    for ops.ready in (False, True):
        (sample,) = (await ops.scrape()).select("dependency_up", component="tested")
        assert sample.value == ops.ready


async def test_label_with_quotes_and_newlines_is_escaped(ops):
    label = 'a"} 1\nforged{b="\\ é'
    metrics.RPCS.add(label, "OK")
    scrape = await ops.scrape()
    assert scrape.get_total("rpcs_total", method=label) == 1
    lint_command = [find_program("promtool"), "check", "metrics"]
    result = subprocess.run(lint_command, input=scrape.text, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
