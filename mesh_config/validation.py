"""Validates a config before it is stored, so that errors are reported before the first call."""

import re
from typing import cast

import msgspec

import invoker_service as invoker
from invoker_service import RemoteInfo, RequestBuilder, RestFields, read_fields
from mesh_config.conversion import convert_to_model, prefix_errors, reject_key_typos
from mesh_config.models import ToolKeys
from mesh_config.tool_json import AUTOLOADER_TYPE, URL_KEYS
from mesh_core.encoding import jsonio
from mesh_core.encoding.jsonio import JsonObject
from mesh_core.errors import ConfigError, find_close_matches, format_suggestion
from mesh_core.json_schema import get_properties
from mesh_core.model.policy import Policy
from mesh_core.model.tool import ToolConfig
from mesh_core.model.upstream import UpstreamSpec, check_url
from mesh_core.secrets.detection import check_auth_config
from mesh_core.sharing.platform import PlatformFields, normalize_service_url

# The keys of `fields` that list arguments by name.
_ARGUMENT_KEYS = [
    "query_params",
    "header_params",
    "param_mapping",
    "param_styles",
    "path_param_safe",
    "lowercase_params",
    "uppercase_params",
]
_VARIABLE = re.compile(r"[A-Za-z_]\w*", re.ASCII)


def check_upstream(spec: UpstreamSpec) -> None:
    if spec.owner and (spec.urls or spec.command):
        raise ConfigError("`owner` is for a shared computer and excludes `urls` and `command`.")
    valid_transports = ("stdio",) if spec.command else ("http", "sse")
    if spec.kind not in valid_transports:
        choices = " or ".join(valid_transports)
        raise ConfigError(f"`transport` must be {choices}. Define a REST API under `tools`.")
    if spec.command and (spec.auth_env or spec.headers):
        raise ConfigError("`command` excludes `auth_env` and `headers`. Set the API key in `env`.")
    if spec.env and not spec.command:
        raise ConfigError("`env` requires `command`. For a URL, use `auth_env` or `headers`.")
    if len(set(spec.urls)) < len(spec.urls):
        raise ConfigError("`urls` contains a duplicate URL. Remove the duplicate.")
    if any("\0" in text for text in (*spec.command, *spec.env, *spec.env.values(), spec.cwd)):
        raise ConfigError("`command`, `env` and `cwd` must not contain a NUL character.")
    if any(not name or "=" in name for name in spec.env):
        raise ConfigError("A name in `env` is empty or contains `=`. Use the format NAME: value.")
    for url in spec.urls:
        _check_credentials(url, spec)


def _check_credentials(url: str, auth_config: UpstreamSpec | RemoteInfo) -> None:
    if auth_config.auth_env and not _VARIABLE.fullmatch(auth_config.auth_env):
        raise ConfigError("`auth_env` must be a variable's name, such as MY_TOKEN, not its value.")
    if not all(map(invoker.HEADER_NAME.fullmatch, auth_config.headers)):
        raise ConfigError("`headers` has an invalid header name. Use the format Name: value.")
    check_auth_config(url, auth_config)


def check_tool(config: JsonObject, valid_schemas: set[bytes]) -> None:
    """`valid_schemas` caches the encoded schemas that have passed validation."""
    reject_key_typos(config, ToolKeys.__struct_fields__)
    _check_type(config.get("type"))
    tool_keys = convert_to_model(config, ToolKeys)
    if tool_keys.parameter.get("type", "object") != "object":
        raise ConfigError("`parameter` must be a schema of `type: object`.")
    if (encoded_schema := jsonio.encode(tool_keys.parameter)) not in valid_schemas:
        invoker.SchemaValidator(tool_keys.parameter)
        valid_schemas.add(encoded_schema)
    if tool_keys.settings:
        _check_policy(tool_keys.settings)
    tool_config = cast(ToolConfig, config)
    if tool_keys.type == "PlatformTool":
        with prefix_errors("`fields`"):
            normalize_service_url(convert_to_model(tool_keys.fields or {}, PlatformFields).base_url)
    elif tool_keys.type == "RemoteTool":
        _check_remote(tool_config)
    else:
        _check_rest(tool_config)
    try:
        invoker.build_upstream_spec(tool_config)
    except msgspec.ValidationError as error:
        raise ConfigError(f"The tool's URL or credentials are not valid: {error}.") from None


def _check_type(tool_type: object) -> None:
    if isinstance(tool_type, str) and tool_type in URL_KEYS:
        return
    types = ", ".join(URL_KEYS)
    if not tool_type:
        raise ConfigError(f"`type` is required, and must be one of {types}.")
    raise ConfigError(
        f"The type {tool_type!r} needs Python code, so it cannot be stored; {types} can."
        + format_suggestion(str(tool_type), [*URL_KEYS, AUTOLOADER_TYPE])
        + " Pass the config to @register_tool in its file, then `tu serve` that file and"
        " `tu connect` it; or run `tu catalog install` for ToolUniverse's own tools."
    )


def _check_policy(settings: JsonObject) -> None:
    keys = Policy.__struct_fields__
    reject_key_typos(settings, keys, "settings.")
    try:
        Policy.from_settings(settings)
    except msgspec.ValidationError:
        with prefix_errors("`settings`"):
            convert_to_model({key: settings[key] for key in keys if key in settings}, Policy)
        raise


def _check_remote(config: ToolConfig) -> None:
    section = config.get("remote_info") or {}
    remote_info = {key: value for key, value in section.items() if value not in (None, "")}
    reject_key_typos(remote_info, RemoteInfo.__struct_fields__, "remote_info.")
    with prefix_errors("`remote_info`"):
        remote = convert_to_model(remote_info, RemoteInfo)
    check_url(remote.url)
    _check_credentials(remote.url, remote)
    if remote.server_type.upper() == "REST":
        RequestBuilder(read_fields(config), {})
    elif remote.server_type.upper() not in ("MCP", "SMCP"):
        raise ConfigError("`remote_info.server_type` must be MCP or REST.")


def _check_rest(config: ToolConfig) -> None:
    reject_key_typos(config.get("fields") or {}, RestFields.__struct_fields__, "fields.")
    fields, schema = read_fields(config), config.get("parameter") or {}
    for key, section in (config["fields"] or {}).items():
        if isinstance(model := getattr(fields, key, None), msgspec.Struct):
            reject_key_typos(section, model.__struct_fields__, f"fields.{key}.")
    builder = RequestBuilder(fields, schema)
    # If the schema declares its arguments, an undeclared placeholder cannot be substituted.
    declared_names = {*get_properties(schema), *fields.path_aliases.values()}
    if declared_names and (undeclared_names := builder.template.arguments - declared_names):
        name = min(undeclared_names)
        hint = format_suggestion(name, declared_names) or " Add it to `parameter.properties`."
        raise ConfigError(f"No argument matches {{{name}}} in `fields.endpoint`.{hint}")
    _check_argument_names(fields, set(get_properties(schema)))


def _check_argument_names(fields: RestFields, declared_names: set[str]) -> None:
    """Rejects only misspellings of `declared_names`, since undeclared arguments are allowed."""
    names_by_key = {key: getattr(fields, key) for key in _ARGUMENT_KEYS}
    names_by_key["body_param"] = [fields.body_param]
    names_by_key["path_aliases"] = fields.path_aliases.values()
    for key, names in names_by_key.items():
        for name in sorted(set(names) - declared_names - fields.path_aliases.keys()):
            if matches := find_close_matches(name, declared_names.difference(names), cutoff=0.75):
                cause = f"names the argument {name!r}, which `parameter` does not declare"
                raise ConfigError(f"`fields.{key}` {cause}. Did you mean {matches[0]!r}?")
