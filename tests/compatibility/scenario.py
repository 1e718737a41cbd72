"""The calls whose records a release stores, and that later releases must be able to read."""

import asyncio
import sys
from pathlib import Path

import aiohttp

from tests.support.bridge_client import RawClient

INPUTS = Path(__file__).with_name("inputs")

# Tool names, with the keywords for `_meta`.
MCP_CALLS = {
    "shop_search": {},
    "shop_order": {"idempotencyKey": "order-1"},
    "shop_reject": {"idempotencyKey": "reject-1"},
}
EMBEDDED_CALLS = {
    "cached MCP tool": ("shop_search", {}),
    "keyed MCP tool": ("shop_order", {"idempotency_key": "order-1"}),
    "cached Python tool": ("fold", {"use_cache": True}),
    "keyed Python tool": ("fold", {"idempotency_key": "fold-1"}),
}
# Runs in the release's Python, and prints the results as JSON.
EMBEDDED_PROGRAM = f"""
import json, sys
from tooluniverse import ToolUniverse

sys.path.insert(0, {str(INPUTS)!r})
import python_tools

with ToolUniverse() as universe:
    universe.load_tools()
    print(json.dumps({{
        label: universe.run_one_function(
            {{"name": name, "arguments": {{"sequence": "ACGT"}}}}, **options
        )
        for label, (name, options) in {EMBEDDED_CALLS!r}.items()
    }}))
"""


def build_environment(directory):
    """Sets the data directory, and the environment variables that `inputs/mesh.yaml` uses."""
    return {
        "TOOLUNIVERSE_HOME": str(directory / "home"),
        "FIXTURE_PYTHON": sys.executable,
        "FIXTURE_SERVER": str(INPUTS / "server.py"),
        "FIXTURE_MARKER_FILE": str(directory / "hang-started"),
    }


def call_over_mcp(mesh, token, tool, **meta):
    """Returns the result's `isError` and text."""

    async def send_call():
        async with aiohttp.ClientSession() as http:
            client = RawClient(http, mesh.mcp_url, token=token)
            prefixed_meta = {f"toolmesh/{name}": value for name, value in meta.items()}
            return (await client.call(tool, {"item": "pipette"}, _meta=prefixed_meta)).result

    result = asyncio.run(send_call())
    return [result["isError"], result["content"][0]["text"]]
