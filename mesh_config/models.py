"""The sections of config files that no service has a model for."""

from typing import Any, Literal

import msgspec

from mesh_core.encoding.jsonio import JsonObject
from mesh_core.model.policy import Positive, StrictStruct

_ServerType = Literal["stdio", "local", "http", "streamable-http", "streamableHttp", "sse", "ws"]


class OpenApiSource(StrictStruct, frozen=True):
    file: str
    server: str = ""
    prefix: str | None = None
    allow_http: bool = False
    settings: JsonObject = {}


class MeshFile(StrictStruct, frozen=True):
    upstreams: list[JsonObject] | None = None
    tools: list[Any] | None = None
    openapi: list[JsonObject] | None = None


class ToolKeys(msgspec.Struct):
    """The keys of a tool config that the mesh reads, regardless of its `type`."""

    name: str
    type: str
    description: str | None = None
    category: str | None = None
    parameter: JsonObject = {}
    fields: JsonObject | None = None
    remote_info: JsonObject | None = None
    settings: JsonObject | None = None
    aliases: list[str] | None = None
    required_api_keys: list[str] | None = None
    mcp_annotations: JsonObject | None = None
    cacheable: bool | None = None
    cache_ttl: float | None = None


class EnvHeader(msgspec.Struct):
    env: str
    prefix: str = ""


class AutoLoader(msgspec.Struct):
    name: str
    server_url: str = "http://localhost:8000"
    tool_prefix: str = "mcp_"
    selected_tools: tuple[str, ...] | None = None
    headers: dict[str, str] | None = None
    http_headers_from_env: dict[str, str | EnvHeader] | None = None
    auth_env: str | None = None
    timeout: Positive = 30.0
    allow_http: bool = False
    optional_api_keys: tuple[str, ...] = ()
    strict_tool_contracts: bool = False


class ServerEntry(msgspec.Struct, rename={"env_file": "envFile", "sandboxed": "sandboxEnabled"}):
    type: _ServerType | None = None
    command: str = ""
    args: list[str] = []
    env: dict[str, str | None] = {}
    env_file: str = ""
    cwd: str = ""
    url: str = ""
    headers: dict[str, str | None] = {}
    tools: tuple[str, ...] = ("*",)
    disabled: bool = False
    enabled: bool = True
    sandboxed: bool = False
    # Mesh-specific keys that override the defaults.
    prefix: str | None = None
    allow_http: bool = False
