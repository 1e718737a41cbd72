"""The keys that the mesh adds to MCP's `_meta`. The catalog worker duplicates the literals."""

# Also the prefix of the request keys that `mcp_bridge.tools.calls` reads.
PREFIX = "toolmesh/"

# On a result: its `Report`, and a failure's `error_details`.
REPORT = PREFIX + "report"
ERROR = PREFIX + "error"
# On the text block that marks a result as stale.
STALE = PREFIX + "stale"
# On each text block that contains one of an outcome's `warnings`.
WARNING = PREFIX + "warning"

# On a tool definition: extra config keys, and the name of a shared circuit breaker.
CONFIG = PREFIX + "config"
BREAKER = PREFIX + "breaker"
