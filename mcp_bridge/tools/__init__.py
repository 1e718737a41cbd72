"""Converts the invoker's tools, calls and outcomes to MCP types, independently of transport."""
