"""An MCP client for a gateway: it preserves a result's raw bytes and a failure's exact `Fault`.

`McpBackend` has a `SessionPool` with one `Session` per caller. A session uses the stateless or the
handshake-based protocol over a `Transport`: Streamable HTTP, stdio or HTTP+SSE.
`AdaptiveMcpBackend` adds other kinds of session, for the tools whose input requests need one.
"""

from invoker_service.backends.mcp.backend import McpBackend
from invoker_service.backends.mcp.session_variants import AdaptiveMcpBackend

__all__ = ["AdaptiveMcpBackend", "McpBackend"]
