"""Configuration options for `Bridge`."""

from dataclasses import dataclass, field

from mesh_core.runtime.network import is_loopback


@dataclass(frozen=True, slots=True, kw_only=True)
class BridgeOptions:
    # The server name that is reported to MCP clients.
    name: str = "tooluniverse"
    # The listen address. If it is not loopback, every request requires an API key.
    host: str = "127.0.0.1"
    # The external URL behind a proxy. If set, every request requires an API key.
    public_url: str = ""
    # Additional host names to accept in the Host header.
    allowed_hosts: tuple[str, ...] = ()
    # Clients with a private IP address need no API key, regardless of `host`.
    private_callers: bool = False
    # A static bearer token to accept instead of API keys.
    token: str = field(default="", repr=False)
    # Serves the five meta-tools at `/mcp` too.
    compact: bool = False
    # Rewrites input schemas for model APIs that reject `$ref`, root unions or type lists.
    portable_schemas: bool = False
    # Also serves `GET /mcp/tools` and `POST /mcp/tools/NAME`.
    rest_routes: bool = False
    # Offers the MCP tasks extension. The invoker must have a task store.
    tasks: bool = False
    # Seconds until an idle session's log level and subscriptions are evicted.
    session_idle_timeout: float = 1800.0
    # Seconds between two reads of a resource that a client has subscribed to.
    resource_poll_interval: float = 10.0
    # If false, fastmcp's transport serves every request, with the same responses but more slowly.
    fast_path: bool = True

    @property
    def requires_key(self) -> bool:
        is_exposed = not (is_loopback(self.host) or self.private_callers)
        return bool(self.token or self.public_url or is_exposed)
