"""The flags that `tu serve`, `tu service install` and `tu doctor` take for sharing."""

from dataclasses import dataclass

from cyclopts import Parameter

from mcp_bridge.tunnel_agent import SharingConfig, read_sharing_config
from mesh_core.secrets.references import resolve_secrets
lazy from mesh_config import normalize_mcp_url


@Parameter(name="*", group="Sharing")
@dataclass(frozen=True, kw_only=True)
class SharingFlags:
    forward: str | None = None
    "The URL of a local MCP server to share."
    service: str | None = None
    "The mesh to share through. By default TU_BASE_URL."
    auth_env: str | None = None
    "The environment variable that contains the forwarded server's bearer token."
    allow_http: bool = False
    "Allow sending the computer key over plain HTTP, on a trusted network."

    def read_config(self, name: str) -> SharingConfig:
        """May prompt for the computer key, so call it before any server starts."""
        return read_sharing_config(name, self.service, allow_http=self.allow_http)

    def get_forward_url(self) -> str:
        return normalize_mcp_url(self.forward or "")

    def read_token(self) -> str:
        return resolve_secrets(f"env:{self.auth_env}") if self.auth_env else ""


DEFAULT_SHARING_FLAGS = SharingFlags()
