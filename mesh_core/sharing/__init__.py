"""Tunnel agents and published tools: code shared by the relay, the console and the CLI."""
