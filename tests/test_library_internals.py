"""Tests the private attributes of other libraries that the mesh sets or calls.

Setting an attribute that a new release has renamed would fail silently, so each is checked here.
The catalog worker is excluded, since it accepts only ToolUniverse 1.5.7.
"""

import aiohttp
from fastmcp import FastMCP
from mcp.server import Server


async def test_aiohttp_session_has_retry_connection_attribute():
    async with aiohttp.ClientSession() as session:
        assert session._retry_connection is True


def test_fastmcp_has_mcp_server_attribute():
    assert isinstance(FastMCP("any")._mcp_server, Server)


def test_fastmcp_warm_request_imports_references_state_store():
    assert "_state_store" in FastMCP._warm_request_imports.__code__.co_names
