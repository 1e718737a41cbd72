"""The HTTP and stdio frontend of the mesh."""

lazy from mcp_bridge.bridge import Bridge, BridgeServer
lazy from mcp_bridge.options import BridgeOptions
lazy from mcp_bridge.protocol.stdio import claim_stdio
