"""The `fields` of a `BaseRESTTool` config. Unknown config keys are preserved and ignored."""

import re
from typing import Annotated, Any, Literal

import msgspec
from msgspec import Meta

from mesh_core.errors import ConfigError
from mesh_core.model.policy import Positive
from mesh_core.model.tool import ToolConfig

HEADER_NAME = re.compile(r"[\w!#$%&'*+.^`|~-]+", re.ASCII)

Method = Literal["GET", "HEAD", "POST", "PUT", "PATCH", "DELETE", "OPTIONS"]
Style = Literal["explode", "comma", "space", "pipe", "deep", "json"]
EnvVarName = Annotated[str, Meta(pattern=r"^[A-Za-z_][A-Za-z0-9_]*\Z")]
JsonPath = tuple[str | int, ...]


class AuthParam(msgspec.Struct, frozen=True):
    env_var: EnvVarName
    param: str = "token"


class AuthHeader(msgspec.Struct, frozen=True):
    env_var: EnvVarName
    header: str
    prefix: str = ""
    required: bool = True
    register_url: str = ""


class ProviderLimit(msgspec.Struct, frozen=True):
    """The pipeline converts this to a rate limit. It is declared here only for validation."""

    provider: str = ""
    credential: str = ""
    authenticated_rps: Positive | None = None
    anonymous_rps: Positive | None = None


class Pagination(msgspec.Struct, frozen=True):
    total_path: JsonPath = ()
    rows_path: JsonPath = ()
    page_path: JsonPath = ()
    pages_path: JsonPath = ()
    more_hint: str = ""


class RestFields(msgspec.Struct, frozen=True):
    endpoint: str
    method: Method = "GET"
    params: dict[str, Any] = {}
    headers: dict[str, str] = {}

    auth_env: EnvVarName | None = None
    auth_header: AuthHeader | None = None
    auth_param: AuthParam | None = None
    allow_http: bool = False
    rate_limit: ProviderLimit | None = None

    body: Literal["json", "form", "text", "none"] | None = None
    body_param: str = ""
    query_params: tuple[str, ...] = ()
    header_params: dict[str, str] = {}
    param_mapping: dict[str, str] = {}
    param_styles: dict[str, Style] = {}
    path_aliases: dict[str, str] = {}
    path_param_safe: dict[str, str] = {}
    lowercase_params: tuple[str, ...] = ()
    uppercase_params: tuple[str, ...] = ()
    send_defaults: bool = True
    lowercase_booleans: bool = True

    extract_path: str = ""
    parse_csv: bool = False
    csv_delimiter: Annotated[str, Meta(pattern=r'^[^"\r\n]\Z')] = ","
    client_side_limit: bool = False
    client_side_limit_preserve_header: bool = False
    pagination_disclosure: Pagination | None = None
    echo_request_url: bool = False
    empty_result_note: str = ""
    unreachable_alternatives: str = ""

    @property
    def body_kind(self) -> str:
        has_body = self.body_param or self.method in ("POST", "PUT", "PATCH")
        return self.body or ("json" if has_body else "none")


class RemoteInfo(msgspec.Struct, frozen=True):
    """The `remote_info` of a `RemoteTool` config."""

    url: str
    server_type: str = "MCP"
    transport: str = "http"
    tool_name: str = ""
    auth_env: EnvVarName | None = None
    headers: dict[str, str] = {}
    ca_file: str = ""
    allow_http: bool = False


def is_plain_post(config: ToolConfig) -> bool:
    """True for a `RemoteTool`, whose arguments and result are the two HTTP bodies."""
    return config.get("type") == "RemoteTool"


def read_fields(config: ToolConfig) -> RestFields:
    """Raises `ConfigError`."""
    section = "remote_info" if is_plain_post(config) else "fields"
    values = config.get(section)
    if not isinstance(values, dict):
        raise ConfigError(f"The config requires `{section}`, an object that contains the URL.")
    values = {key: value for key, value in values.items() if value not in (None, "", {})}
    if isinstance(values.get("method"), str):
        values["method"] = values["method"].upper()
    try:
        if section == "fields":
            return msgspec.convert(values, RestFields)
        info = msgspec.convert(values, RemoteInfo)
    except msgspec.ValidationError as error:
        raise ConfigError(f"`{section}` is not valid: {error}.".replace("`$.", "`")) from None
    fields = RestFields(info.url, "POST", headers=info.headers, send_defaults=False)
    return msgspec.structs.replace(fields, auth_env=info.auth_env, allow_http=info.allow_http)
