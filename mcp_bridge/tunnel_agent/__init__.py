"""The tunnel agent, which shares a computer's tools, and the lookup of published tools."""

lazy from mcp_bridge.tunnel_agent.agent import TunnelAgent
lazy from mcp_bridge.tunnel_agent.config import SharingConfig, read_sharing_config
lazy from mcp_bridge.tunnel_agent.service_api import fetch_published_tool, run_preflight
lazy from mcp_bridge.tunnel_agent.service_managers import ServiceManager, get_service_manager
