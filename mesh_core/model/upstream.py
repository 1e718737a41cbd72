"""An upstream is a server that exposes tools. Its manifest is its last discovered tool list."""

import hashlib
from typing import Literal, get_args
from urllib.parse import urlsplit

import msgspec

from mesh_core.encoding.jsonio import JsonObject, encode_sorted
from mesh_core.errors import ConfigError
from mesh_core.model.policy import Policy, Positive, StrictStruct
from mesh_core.model.principal import Principal
from mesh_core.model.tool_names import slugify_name

Transport = Literal["http", "sse", "stdio", "rest", "platform", "python"]
InputCapability = Literal["elicitation", "sampling", "roots"]
_INPUT_CAPABILITY_NAMES: tuple[InputCapability, ...] = get_args(InputCapability)


class UpstreamSpec(StrictStruct, frozen=True):
    """Values in `urls`, `command`, `headers` and `env` may contain secret references."""

    name: str
    urls: tuple[str, ...] = ()
    command: tuple[str, ...] = ()
    # Needed only for `sse`: otherwise it is inferred from `urls` or `command`.
    transport: Transport | None = None
    # For a server that has both kinds of MCP version, but can request input in only one.
    protocol: Literal["auto", "handshake", "stateless"] = "auto"
    env: dict[str, str] = {}
    # Environment variables that the subprocess inherits from the invoker, if they are set.
    pass_env: tuple[str, ...] = ()
    cwd: str = ""
    auth_env: str = ""
    headers: dict[str, str] = {}
    ca_file: str = ""
    # Allows sending credentials over plain HTTP to non-loopback hosts.
    allow_http: bool = False
    prefix: str | None = None
    # An allowlist of tools to expose, by their upstream names.
    only: tuple[str, ...] | None = None
    policy: Policy = Policy()
    tools: dict[str, Policy] = {}
    # Callers share sessions, subprocesses and cache entries.
    shared: bool = False
    # Each caller is pinned to one invoker and endpoint.
    stateful: bool = False
    handshake_timeout: Positive = 30.0
    # Stops a session or subprocess after this long without a call, and so loses its state.
    idle_timeout: Positive | None = None
    # Replaces a frozen subprocess or HTTP+SSE stream, and isolates calls that crash a subprocess.
    supervision: bool = True
    # The kinds of input request that are declared to the server, and relayed to callers.
    input_requests: tuple[InputCapability, ...] | bool = True
    # The `computer` API key that shares this upstream. Its tunnel agent's leases are the endpoints.
    owner: str = ""

    def __post_init__(self) -> None:
        if not self.name.strip() or not self.name.isprintable():
            raise ConfigError("An upstream's `name` must be non-blank and printable.")
        if self.urls and self.command:
            raise ConfigError(f"Upstream {self.name!r} must not set both a URL and `command`.")
        if not (self.urls or self.command or self.owner or self.transport == "python"):
            raise ConfigError(f"Upstream {self.name!r} needs `url`, `urls` or `command`.")
        for url in self.urls:
            check_url(url)

    @property
    def kind(self) -> Transport:
        return self.transport or ("stdio" if self.command else "http")

    @property
    def is_mcp(self) -> bool:
        return self.kind in ("http", "sse", "stdio")

    @property
    def tool_prefix(self) -> str:
        return f"{slugify_name(self.name)}_" if self.prefix is None else self.prefix

    @property
    def input_capability_names(self) -> tuple[InputCapability, ...]:
        return _INPUT_CAPABILITY_NAMES if self.input_requests is True else self.input_requests or ()

    @property
    def rank(self) -> tuple[bool, str]:
        """Sort key for name collisions. A tunnel agent sorts last, so it cannot shadow a tool."""
        return bool(self.owner), self.name

    @property
    def private_prefix(self) -> str:
        """The `allow` pattern prefix required for a tunnel agent's tools, or else empty."""
        return self.tool_prefix if self.owner else ""

    @property
    def source(self) -> str:
        """A digest of the fields that determine the source of the tools."""
        fields: list[object] = [self.urls, self.command, self.cwd, self.env, self.owner]
        # A server may list other tools for other capabilities. Stored digests omit the default.
        if self.input_requests is not True:
            fields.append(self.input_requests)
        return hashlib.sha256(encode_sorted(fields)).hexdigest()[:16]

    def get_tenant(self, principal: Principal) -> str:
        """Returns the tenant that scopes `principal`'s sessions, subprocesses and cache entries."""
        return "" if self.shared else principal.id


class Manifest(msgspec.Struct, frozen=True, omit_defaults=True):
    """An upstream's MCP list results, unmodified."""

    # `UpstreamSpec.source` at discovery time. A change requires a new discovery.
    source: str = ""
    tools: list[JsonObject] = []
    resources: list[JsonObject] = []
    resource_templates: list[JsonObject] = []
    prompts: list[JsonObject] = []
    capabilities: JsonObject = {}
    # The server's instructions for a model, from its handshake.
    instructions: str = ""
    # Whether the server has per-client sessions, and so may be stateful.
    has_sessions: bool = False
    # The list fields above that a transient failure left incomplete, to be fetched again.
    interrupted: list[str] = []
    # Skipped tools, each with its error.
    problems: list[str] = []


class Lease(msgspec.Struct, frozen=True):
    """An endpoint that a bridge exposes while a tunnel agent is connected to it."""

    upstream: str
    url: str
    # Unix time.
    expires: float
    # The bridge's public base URL, used for discover URLs.
    site: str = ""


def check_url(url: str) -> None:
    """Raises `ConfigError` unless `url` is an http(s) URL without credentials."""
    try:
        parts = urlsplit(url)
        is_valid = parts.scheme in ("http", "https") and bool(parts.hostname) and parts.port != 0
    except ValueError:
        is_valid = False
    if "@" in url.split("//", 1)[-1].split("/", 1)[0]:
        raise ConfigError("A URL must not contain a user or password. Use `auth_env` or `headers`.")
    if not is_valid or " " in url or not url.isprintable():
        # The query may contain an API key.
        base_url = url.partition("?")[0]
        raise ConfigError(f"{base_url!r} is not an http(s) URL, such as http://localhost:8000/mcp.")
