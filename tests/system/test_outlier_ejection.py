"""`tu up` stops using replicas that answer with errors, and uses them again once they recover."""

import pytest
from aiohttp import web

from tests.support.mesh import start_tu_up
from tests.support.processes import Processes
from tests.support.sdk import build_call, write_file
from tests.support.upstream import MockUpstream, build_error_result
from tests.support.waiting import wait_until
from tooluniverse import ToolUniverse


def create_replica():
    replica = MockUpstream(protocol="legacy")
    replica.fault = None

    @replica.add_tool(idempotent=True)
    async def search():
        return build_error_result("No index.") if replica.fault == "isError" else "found"

    async def deny_request(http):
        return web.Response(status=401) if replica.fault == "401" else None

    replica.intercept = deny_request
    return replica


@pytest.mark.slow
def test_broken_replicas_are_ejected_and_reinstated(tmp_path):
    with Processes(tmp_path) as processes:
        replicas = [processes.enter_context(create_replica()) for _ in range(3)]
        replicas[1].fault, replicas[2].fault = "isError", "401"
        config = {"upstreams": [{"name": "db", "urls": [replica.url for replica in replicas]}]}
        node = start_tu_up(
            processes, write_file(tmp_path / "mesh.yaml", config), home=tmp_path / "home"
        )
        with ToolUniverse(mesh=node.address) as sdk:

            def call_tool():
                return sdk.run_one_function(build_call("db_search"), explain=True)

            for _ in range(100):
                call_tool()
            replicas[1].requests.clear()
            assert all(call_tool().ok for _ in range(100))
            assert len(replicas[1].calls) < 5

            for replica in replicas:
                replica.fault = None
                replica.requests.clear()

            # Trials and latency estimates follow the clock, so a count of calls is no bound.
            def are_all_replicas_used():
                assert all(call_tool().ok for _ in range(50))
                return all(len(replica.calls) > 20 for replica in replicas)

            wait_until(are_all_replicas_used)
