"""Builds `Tool` objects from a manifest or a tool config."""

import logging
from contextlib import suppress
from operator import attrgetter
from typing import cast
from urllib.parse import urlsplit

import msgspec

from invoker_service.backends.rest.config import ProviderLimit
from invoker_service.catalog.configured_names import build_inherited_policy, describe_config_error
from invoker_service.catalog.tool import Tool
from invoker_service.catalog.upstream import Upstream
from mesh_core.encoding.jsonio import JsonObject
from mesh_core.errors import ConfigError
from mesh_core.model import meta_keys
from mesh_core.model.policy import Policy, RateLimit
from mesh_core.model.tool import MCP_TOOL_TYPE, ToolConfig, ToolSpec, convert_mcp_to_config
from mesh_core.model.upstream import UpstreamSpec, check_url
from mesh_core.secrets.redaction import strip_url_credentials
from mesh_core.settings import read_variable
from mesh_core.sharing.publication import Publication

log = logging.getLogger(__name__)

_get_inputs = attrgetter(
    "spec", "upstream", "own_policy", "inherited_policy", "stateful", "breaker_group"
)
_NO_POLICY = Policy()
# Resource, prompt and completion requests have no side effects. `cache` applies to tools only.
_READ_POLICY = Policy(repeatable=True, cache=False)
# Config keys that an upstream may set. A stdio subprocess may set any but `_RESERVED_KEYS`.
_DESCRIPTIVE_KEYS = frozenset({"category", "test_examples", "return_schema"})
_RESERVED_KEYS = frozenset(
    {"name", "description", "parameter", "mcp", "mcp_annotations", "aliases", "settings", "fields"}
)
_REMOTE_INFO_KEYS = ("auth_env", "headers", "ca_file", "allow_http")


class _TypedConfigKeys(msgspec.Struct):
    """Config keys that the tool list depends on, validated so that one tool cannot break it."""

    aliases: list[str] | None = None
    required_api_keys: list[str] | None = None
    parameter: JsonObject | None = None
    mcp: JsonObject | None = None


def build_discovered_tools(upstream: Upstream, previous: dict[str, Tool]) -> dict[str, Tool]:
    """Builds the tools of the upstream's manifest, reusing unchanged objects from `previous`."""
    spec, manifest, tools = upstream.spec, upstream.manifest, {}
    if manifest is None:
        return {}
    if error := describe_config_error(spec, manifest):
        log.warning("Upstream %r: %s", spec.name, error)
    inherited_policy = build_inherited_policy(spec, manifest)
    prefix, private_prefix = spec.tool_prefix, spec.private_prefix
    only = None if spec.only is None else frozenset(spec.only)
    for definition in manifest.tools:
        own_name = definition.get("name")
        if not isinstance(own_name, str) or (only is not None and own_name not in only):
            continue
        name = prefix + own_name
        config, breaker_group = _build_config(definition, name, spec)
        tool_spec = ToolSpec(name, config, spec.name, own_name, private_prefix)
        policy = _get_own_policy(spec, own_name, name)
        tool = Tool(tool_spec, upstream, policy, inherited_policy, spec.stateful, breaker_group)
        tools[name] = reuse_if_unchanged(tool, previous.get(name))
    return tools


def build_request_target(upstream: Upstream, method: str) -> Tool:
    """Represents the upstream's `method` as a tool, so that the same policies apply to it."""
    spec, policy = upstream.spec, _READ_POLICY
    tool_spec = ToolSpec(method, {}, spec.name, method, spec.private_prefix, method)
    if method == "completion/complete":
        # A late completion is useless, and an upstream without them may crash on each attempt.
        retries = None if upstream.has_completions else 0
        policy = Policy(recovery_timeout=0, retries=retries).merge_over(policy)
    return Tool(tool_spec, upstream, policy, spec.policy, spec.stateful, is_tool_call=False)


def build_published_spec(publication: Publication, source: ToolSpec) -> ToolSpec | None:
    """Returns None unless `source` is the operation that was tested for `publication`.

    A publication is a separate tool, so that access to it grants no other access.
    """
    name, operation = publication.tool_name, (publication.upstream, publication.operation)
    is_same = (source.upstream, source.upstream_name) == operation
    if not is_same or not publication.matches_config(source.config):
        return None
    config: ToolConfig = {"name": name, "type": MCP_TOOL_TYPE, "category": "published"}
    config["aliases"] = [publication.id]
    return ToolSpec(name, config | cast(ToolConfig, publication.definition), *operation)


def _get_own_policy(spec: UpstreamSpec, own_name: str, prefixed_name: str) -> Policy:
    """Merges the entries of `spec.tools` for the unprefixed and the prefixed name."""
    policy, fallback = spec.tools.get(own_name), spec.tools.get(prefixed_name)
    return policy.merge_over(fallback) if policy and fallback else policy or fallback or _NO_POLICY


def reuse_if_unchanged(new: Tool, old: Tool | None) -> Tool:
    """Keeps `old`, and so its policy chain, if it was built from the same inputs as `new`."""
    return old if old and old.local is new.local and _get_inputs(old) == _get_inputs(new) else new


def _build_config(definition: JsonObject, name: str, spec: UpstreamSpec) -> tuple[ToolConfig, str]:
    """Returns a discovered tool's config and breaker group."""
    meta = definition.get("_meta")
    if not isinstance(meta, dict) or meta.keys().isdisjoint((meta_keys.CONFIG, meta_keys.BREAKER)):
        return convert_mcp_to_config(definition, name, spec.name), ""
    meta = dict(meta)
    extra_config, breaker_group = meta.pop(meta_keys.CONFIG, None), meta.pop(meta_keys.BREAKER, "")
    definition = {key: value for key, value in definition.items() if key != "_meta"}
    config = convert_mcp_to_config(definition | ({"_meta": meta} if meta else {}), name, spec.name)
    if isinstance(extra_config, dict) and not spec.owner:
        allowed_keys = extra_config.keys() - _RESERVED_KEYS if spec.command else _DESCRIPTIVE_KEYS
        accepted_config = {key: value for key, value in extra_config.items() if key in allowed_keys}
        with suppress(msgspec.ValidationError):
            msgspec.convert(accepted_config, _TypedConfigKeys)
            config |= cast(ToolConfig, accepted_config)
    return config, str(breaker_group)


def build_upstream_spec(config: ToolConfig) -> UpstreamSpec:
    """Returns the spec of the upstream that `config` implies. Raises `ConfigError`."""
    kind = config.get("type")
    if kind == "BaseRESTTool":
        origin = _parse_origin(_get_section(config, "fields", "endpoint")["endpoint"])
        return UpstreamSpec(origin, (origin,), transport="rest")
    if kind == "PlatformTool":
        url = _get_section(config, "fields", "base_url")["base_url"]
        return UpstreamSpec(strip_url_credentials(url), (url,), transport="platform")
    if kind != "RemoteTool":
        raise ConfigError(f"No implementation is registered for tool type {kind!r}.")
    info = _get_section(config, "remote_info", "url")
    is_rest = str(info.get("server_type", "MCP")).upper() == "REST"
    url = _parse_origin(info["url"]) if is_rest else info["url"]
    transport = "rest" if is_rest else "sse" if info.get("transport") == "sse" else "http"
    spec: JsonObject = {k: info[k] for k in _REMOTE_INFO_KEYS if k in info}
    spec |= {"name": strip_url_credentials(url), "urls": [url], "transport": transport}
    return msgspec.convert(spec, UpstreamSpec)


def _get_section(config: ToolConfig, section: str, key: str) -> JsonObject:
    values = config.get(section)
    if not isinstance(values, dict) or not isinstance(values.get(key), str):
        raise ConfigError(f"`{section}.{key}` is required and must be a string.")
    return values


def _parse_origin(url: str) -> str:
    check_url(url.partition("?")[0].replace(" ", "%20"))
    parts = urlsplit(url)
    return f"{parts.scheme}://{parts.netloc}"


def build_tool_spec(config: ToolConfig, upstream: str) -> ToolSpec:
    """Raises `ValueError`."""
    msgspec.convert(config, _TypedConfigKeys)
    name, info = config["name"], config.get("remote_info")
    own_name = info.get("tool_name") if isinstance(info, dict) else None
    return ToolSpec(name, config, upstream, own_name or name)


def parse_tool_policy(config: ToolConfig) -> Policy:
    """Returns `settings` merged over the policy that ToolUniverse 1.5.7's config keys imply."""
    settings = config.get("settings")
    policy = Policy.from_settings(settings) if isinstance(settings, dict) else _NO_POLICY
    match config:
        case {"type": "BaseRESTTool", "fields": {"rate_limit": dict(rate_limit_config)}}:
            quota = msgspec.convert(rate_limit_config, ProviderLimit)
            api_key = read_variable(quota.credential)
            if rate := quota.authenticated_rps if api_key else quota.anonymous_rps:
                return policy.merge_over(Policy(rate_limit=RateLimit(rate, group=quota.provider)))
    return policy
