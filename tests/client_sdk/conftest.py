import sys

import pytest

from tooluniverse import ToolUniverse, mcp_tool_registry
from tooluniverse.authoring import declarations


@pytest.fixture(autouse=True)
def _isolated_declarations(monkeypatch):
    """Isolates the process-wide decorator registries, and `sys.path`, which loading extends."""
    monkeypatch.setattr(declarations, "types", {})
    monkeypatch.setattr(declarations, "tools", {})
    monkeypatch.setattr(declarations, "server_urls", [])
    monkeypatch.setattr(mcp_tool_registry, "_servers", {})
    monkeypatch.setattr(sys, "path", list(sys.path))


@pytest.fixture
def universe():
    with ToolUniverse() as instance:
        yield instance
