"""The MCP wire protocol: requests, sessions and notifications, over HTTP and stdio."""
