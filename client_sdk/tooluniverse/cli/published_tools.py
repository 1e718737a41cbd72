"""Saves one published tool, of a mesh or of the hosted platform, as a tool config."""

from urllib.parse import urlsplit

import msgspec

from mesh_core.encoding.jsonio import JsonObject, encode
from mesh_core.errors import ConfigError
from mesh_core.interfaces.registry import Kind, Record, Ref, Registry
from mesh_core.model.tool_names import slugify_name
from mesh_core.settings import Setting
from mesh_core.sharing import platform
from mesh_core.sharing.platform import HOSTED_API, HOSTED_SITE, normalize_service_url
from mesh_core.sharing.publication import parse_publication_id
from tooluniverse.cli.registry_access import run_admin_action
from tooluniverse.cli.terminal import print_stderr, print_stdout
lazy from mcp_bridge.tunnel_agent import fetch_published_tool


def is_published_target(target: str) -> bool:
    resource_id = parse_publication_id(target)
    is_url = "/discover/" in target or HOSTED_SITE in target
    return resource_id is not None and (is_url or resource_id == target.strip().lower())


def connect_published_tool(target: str, *, name: str | None, service: str | None) -> None:
    config = fetch_config(target, name, service)
    is_changed = run_admin_action(lambda registry: save_config(config, registry))
    base_url = config["fields"]["base_url"]
    if service:
        platform.trust_origin(base_url)
    print_stdout(f"{'Connected' if is_changed else 'Already connected'}: {config['name']}")
    try:
        platform.get_api_key(base_url)
    except ConfigError as error:
        print_stderr(f"Note: {error}")


def fetch_config(target: str, name: str | None, service: str | None) -> JsonObject:
    """Returns the tool config for `target`, a discover URL or a UUID."""
    if (resource_id := parse_publication_id(target)) is None:
        raise ConfigError("TARGET must be a published tool's discover URL or UUID.")
    service = service or Setting.PLATFORM_URL.read() or _get_base_url(target)
    base_url = normalize_service_url(service)
    tool = fetch_published_tool(base_url, resource_id)
    return {
        "type": "PlatformTool",
        "name": f"remote_{slugify_name(name or tool.name or 'tool')}",
        "description": tool.description or "",
        "parameter": tool.input_schema or {"type": "object"},
        "fields": {"base_url": base_url, "resource_id": resource_id},
    }


async def save_config(config: JsonObject, registry: Registry) -> bool:
    """Replaces any config with the same `resource_id`. Returns whether the registry changed."""
    resource_id, renamed_refs = config["fields"]["resource_id"], []
    for record in await registry.list(Kind.TOOL):
        fields = msgspec.json.decode(record.spec).get("fields")
        is_same_tool = isinstance(fields, dict) and fields.get("resource_id") == resource_id
        if record.name == config["name"] and not is_same_tool:
            raise ConfigError(f"A tool named {record.name} exists. Pass a different --name.")
        if is_same_tool and record.name != config["name"]:
            renamed_refs.append(Ref(Kind.TOOL, record.name))
    result = await registry.apply([Record(Kind.TOOL, config["name"], encode(config))], renamed_refs)
    return bool(result.changed)


def _get_base_url(target: str) -> str:
    site, separator, _ = target.strip().partition("/discover/")
    is_url = separator and "://" in site
    if is_url and urlsplit(normalize_service_url(site)).hostname != HOSTED_SITE:
        return site
    return HOSTED_API
