"""The flags of the server commands. Each has an equivalent environment variable."""

from dataclasses import dataclass
from typing import Annotated, Any, Literal

from cyclopts import Parameter, Token, convert
from cyclopts.validators import Number

from mesh_core.settings import parse_boolean


def _bind_env_var(name: str, **options: Any) -> Parameter:
    return Parameter(env_var=f"TOOLUNIVERSE_{name}", **options)


def _convert_boolean(type_: type[bool], tokens: list[Token]) -> bool:
    value = parse_boolean(tokens[0].value.strip())
    return convert(type_, tokens) if value is None else value


_Boolean = Annotated[bool, Parameter(converter=_convert_boolean)]
_PORT = Parameter(validator=Number(gte=1, lte=65535))
_SECONDS = Parameter(validator=Number(gte=0))
_ADDRESS_HELP = "host:port, or a comma-separated list."
_DRAIN_HELP = "Seconds until SIGTERM aborts calls and tasks. By default, it waits for them."
_DATABASE_HELP = "A PostgreSQL or SQLite URL. By default, a file in the data directory."
_REDIS_HELP = "A Redis or Valkey URL, for shared limits, cache and idempotency records."

# No environment variable ends in _PORT: Kubernetes sets such variables to service URLs.
HttpPort = Annotated[int, _PORT, _bind_env_var("PORT_HTTP", help="The port for MCP.")]
GrpcPort = Annotated[int, _PORT, _bind_env_var("PORT_GRPC", help="The port for gRPC.")]
DrainTimeout = Annotated[float | None, _SECONDS, _bind_env_var("DRAIN_TIMEOUT", help=_DRAIN_HELP)]
Database = Annotated[str | None, _bind_env_var("DATABASE", help=_DATABASE_HELP)]
Redis = Annotated[str | None, _bind_env_var("REDIS", help=_REDIS_HELP)]
RegistryAddress = Annotated[str, _bind_env_var("REGISTRY", help=_ADDRESS_HELP)]
InvokerAddress = Annotated[str, _bind_env_var("INVOKER", help=_ADDRESS_HELP)]


@Parameter(name="*", group="Server")
@dataclass(frozen=True, kw_only=True)
class ServerFlags:
    host: Annotated[str, _bind_env_var("HOST")] = "127.0.0.1"
    "The address to listen on."
    ops_port: Annotated[int, _PORT, _bind_env_var("PORT_OPS")] = 9464
    "The port for /healthz, /readyz and /metrics."
    require_key: Annotated[_Boolean, _bind_env_var("REQUIRE_KEY")] = False
    "Reject requests with no API key, on loopback too."
    tls_cert: Annotated[str | None, _bind_env_var("TLS_CERT")] = None
    "This process's certificate, as a PEM file."
    tls_key: Annotated[str | None, _bind_env_var("TLS_KEY")] = None
    "The certificate's private key."
    tls_ca: Annotated[str | None, _bind_env_var("TLS_CA")] = None
    "The certificate authority (CA) that signed the other services' certificates."
    mutual_tls: Annotated[_Boolean, _bind_env_var("MUTUAL_TLS")] = False
    "Require a certificate from gRPC clients."
    allow_plaintext: Annotated[_Boolean, _bind_env_var("ALLOW_PLAINTEXT")] = False
    "Allow a non-loopback --host without TLS."
    log_level: Annotated[str, _bind_env_var("LOG_LEVEL")] = "info"
    "debug, info, warning or error."
    log_format: Annotated[Literal["json", "text"] | None, _bind_env_var("LOG_FORMAT")] = None
    "By default JSON, except for `tu up` on a terminal."
    audit: Annotated[Literal["on", "off", "arguments"], _bind_env_var("AUDIT")] = "on"
    "Log one line for each call and admin change."
    shutdown_delay: Annotated[float, _SECONDS, _bind_env_var("SHUTDOWN_DELAY")] = 0
    "Seconds between failing readiness checks and draining, on SIGTERM."
    drain_timeout: DrainTimeout = None


@Parameter(name="*", group="Bridge")
@dataclass(frozen=True, kw_only=True)
class BridgeFlags:
    port: HttpPort = 8080
    public_url: Annotated[str | None, _bind_env_var("PUBLIC_URL")] = None
    "The bridge's URL behind a proxy. Every request then requires an API key."
    advertise_url: Annotated[str | None, _bind_env_var("ADVERTISE_URL")] = None
    "The URL at which invokers reach this replica, for shared computers."
    portable_schemas: Annotated[_Boolean, _bind_env_var("PORTABLE_SCHEMAS")] = False
    "Rewrite schemas for model APIs that reject $ref or root unions."
    https: Annotated[_Boolean, _bind_env_var("HTTPS", negative="--no-https")] = True
    "With a certificate, use it for HTTP as well as for gRPC."


DEFAULT_SERVER_FLAGS, DEFAULT_BRIDGE_FLAGS = ServerFlags(), BridgeFlags()
