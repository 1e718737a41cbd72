"""A shared computer's input request reaches the caller through the tunnel."""

import sys

import fastmcp
import pytest

from tests.support.asking_mesh import ACCEPT, QUESTION
from tests.support.processes import ROOT, find_free_port
from tests.support.records import get_token
from tests.support.waiting import wait_until_async


@pytest.mark.slow
async def test_both_protocol_generations_elicit_through_a_tunnel(mesh, processes):
    port = find_free_port()
    command = sys.executable, "-m", "tests.support.question_server", port
    processes.start(*command, env={"PYTHONPATH": str(ROOT)}).wait_for_port(port)
    for name, path in (("old", "legacy"), ("new", "both")):
        mesh.start_agent(f"http://127.0.0.1:{port}/{path}/mcp", name)
        await wait_until_async(lambda name=name: mesh.sharing_index.get_operations(name))

    async def enter_name(*_):
        return {"name": "Rosalind"}

    for mode in ("auto", "legacy"):
        options = {"mode": mode, "auth": get_token("admin"), "elicitation_handler": enter_name}
        async with fastmcp.Client(f"{mesh.url}/mcp", **options) as client:
            old = await client.call_tool("old_ask_person")
            new = await client.call_tool("new_ask", {"params": QUESTION["params"]})

        assert old.structured_content["person"]["name"] == "Rosalind"
        assert new.structured_content == ACCEPT
