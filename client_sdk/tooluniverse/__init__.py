"""ToolUniverse Mesh: a gateway for an AI agent's tool calls."""

from mesh_core import __version__
lazy from mesh_core.rpc.tls import TlsConfig
lazy from tooluniverse import exceptions as exceptions
lazy from tooluniverse.base_tool import BaseTool
lazy from tooluniverse.elicitation import ElicitationRequest
lazy from tooluniverse.mcp_tool_registry import (
    register_mcp_tool,
    register_remote_tool,
    remote_tool,
    start_mcp_server,
)
lazy from tooluniverse.results import Explained, ResultWarning, Stale, StaleResultWarning
lazy from tooluniverse.smcp import SMCP
lazy from tooluniverse.task import Task
lazy from tooluniverse.tool_registry import register_tool
lazy from tooluniverse.universe import ToolUniverse

__all__ = [
    "SMCP",
    "BaseTool",
    "ElicitationRequest",
    "Explained",
    "ResultWarning",
    "Stale",
    "StaleResultWarning",
    "Task",
    "TlsConfig",
    "ToolUniverse",
    "__version__",
    "register_mcp_tool",
    "register_remote_tool",
    "register_tool",
    "remote_tool",
    "start_mcp_server",
]
