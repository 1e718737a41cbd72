"""The server side of sharing: accepts tunnels from agents, and serves published tools."""

from mcp_bridge.relay.relay import Relay as Relay
