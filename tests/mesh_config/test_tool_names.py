"""A configured name that matches no tool is rejected or reported, and fails safe."""

import logging

import pytest

from invoker_service.service import InvokerService
from mesh_config.apply import apply_bundle, build_records
from mesh_config.tool_names import NameCheck, describe_unmatched_patterns
from mesh_core.encoding import jsonio
from mesh_core.errors import ConfigError
from mesh_core.interfaces.registry import Kind, Record
from mesh_core.model.call import Call
from mesh_core.model.outcome import Success
from mesh_core.model.principal import LOCAL
from mesh_core.model.upstream import Manifest
from tests.support.processes import find_free_port
from tests.support.upstream import MockUpstream, Status, build_upstream_command
from tooluniverse import ToolUniverse

UNREACHABLE_URL = f"http://127.0.0.1:{find_free_port()}/mcp"


async def create_order():
    return "ordered"


async def send_payment():
    raise Status(503)


@pytest.fixture
async def shop():
    async with MockUpstream(create_order, send_payment) as upstream:
        yield upstream


@pytest.fixture
def load_shop_config(load_config):
    return lambda url, **keys: load_config({"upstreams": [{"name": "shop", "url": url, **keys}]})


async def store_manifest(registry, bundle, names, **fields):
    tools = [{"name": name, "inputSchema": {}} for name in names]
    manifest = Manifest(bundle.upstreams[0].source, tools, **fields)
    await registry.apply([Record(Kind.MANIFEST, "shop", jsonio.encode(manifest))])


@pytest.mark.parametrize(
    "keys",
    [
        {"tools": {"create_ordr": {"cache": False}}},
        {"tools": {"shop_create_ordr": {"cache": False}}},
        {"only": ["send_payment", "create_ordr"]},
        {"only": ["shop_create_order"]},
    ],
)
async def test_misspelled_name_is_rejected_with_suggestion(shop, load_shop_config, registry, keys):
    with pytest.raises(ConfigError, match=r"Did you mean 'create_order'\?.*--allow-unknown-tools"):
        await apply_bundle(registry, load_shop_config(shop.url, **keys), remote=False)
    assert not await registry.list(Kind.UPSTREAM)


async def test_each_format_is_checked(shop, load_config, registry):
    loader = {"name": "shop", "type": "MCPAutoLoaderTool", "server_url": shop.url}
    for document in (
        [loader | {"selected_tools": ["create_ordr"]}],
        {"mcpServers": {"shop": {"url": shop.url, "tools": ["create_ordr"]}}},
    ):
        with pytest.raises(ConfigError, match="Did you mean 'create_order'"):
            await apply_bundle(registry, load_config(document), remote=True)


async def test_command_is_started_for_discovery_unless_registry_is_remote(load_config, registry):
    document = {
        "upstreams": [{"name": "shop", "command": build_upstream_command(), "only": ["ecko"]}]
    }
    with pytest.raises(ConfigError, match="Did you mean 'echo'"):
        await apply_bundle(registry, load_config(document), remote=False)
    await apply_bundle(registry, bundle := load_config(document), remote=True)
    assert "were not checked" in bundle.notes[0]


async def test_stored_manifest_is_used_while_upstream_is_unavailable(load_shop_config, registry):
    await apply_bundle(registry, bundle := load_shop_config(UNREACHABLE_URL), remote=False)
    await store_manifest(registry, bundle, ["create_order"])
    with pytest.raises(ConfigError, match="Did you mean 'create_order'"):
        await apply_bundle(
            registry, load_shop_config(UNREACHABLE_URL, only=["create_ordr"]), remote=False
        )
    await store_manifest(registry, bundle, ["create_order"], interrupted=["tools"])
    assert await apply_bundle(
        registry, load_shop_config(UNREACHABLE_URL, only=["send_payment"]), remote=False
    )


async def test_tool_newer_than_stored_manifest_is_accepted(shop, load_shop_config, registry):
    await apply_bundle(registry, bundle := load_shop_config(shop.url), remote=False)
    assert not shop.requests
    await store_manifest(registry, bundle, ["create_order"])
    await apply_bundle(
        registry, bundle := load_shop_config(shop.url, only=["send_payment"]), remote=False
    )
    assert bundle.notes == []


async def test_stored_name_of_removed_tool_does_not_block_apply(shop, load_shop_config, registry):
    async def apply_tool_policy(name, name_check):
        bundle = load_shop_config(shop.url, tools={name: {"timeout": 1}})
        await apply_bundle(registry, bundle, remote=False, name_check=name_check)
        return bundle

    await store_manifest(
        registry,
        await apply_tool_policy("legacy_export", NameCheck.NONE),
        ["create_order", "send_payment"],
    )
    assert (
        "'legacy_export'"
        in (await apply_tool_policy("legacy_export", NameCheck.NEW_OR_MISSPELT)).notes[0]
    )
    await apply_tool_policy("create_ordr", NameCheck.NONE)
    assert "'create_ordr'" in (await apply_tool_policy("create_ordr", NameCheck.NEW)).notes[0]
    with pytest.raises(ConfigError, match="Did you mean 'create_order'"):
        await apply_tool_policy("create_ordr", NameCheck.NEW_OR_MISSPELT)


@pytest.mark.parametrize(
    ("tool", "policy", "override", "expected_count"),
    [
        ("create_order", {"cache": True}, {"cache": False}, 3),
        ("create_order", {"cache": {"ttl": 3600}}, {"cache": {"ttl": 0}}, 3),
        ("create_order", {"cache": True}, {"timeout": 5}, 1),
        ("send_payment", {"repeatable": True}, {"repeatable": False}, 3),
        ("send_payment", {"repeatable": True}, {"retries": 0}, 3),
    ],
)
async def test_misspelled_policy_override_fails_safe_and_is_reported(
    shop, load_shop_config, tool, policy, override, expected_count
):
    service = InvokerService()
    bundle = load_shop_config(shop.url, policy=policy, tools={f"{tool}x": override})
    service.update_overlay(upstreams=bundle.upstreams)
    try:
        outcomes = [await service.invoke(Call(f"shop_{tool}", {}, LOCAL)) for _ in range(3)]
        [status] = (await service.get_status(LOCAL)).upstreams
    finally:
        await service.close()
    assert [isinstance(outcome, Success) for outcome in outcomes] == [tool == "create_order"] * 3
    assert len(shop.calls) == expected_count
    assert status.health == ("degraded" if tool == "create_order" else "down")
    assert f"Did you mean {tool!r}?" in status.problems[0]


async def test_policies_under_prefixed_and_unprefixed_names_are_merged(shop, load_shop_config):
    tools = {"create_order": {"timeout": 5}, "shop_create_order": {"cache": False}}
    service = InvokerService()
    service.update_overlay(upstreams=load_shop_config(shop.url, tools=tools).upstreams)
    await service.discover()
    policy = service.snapshot.find_tool("shop_create_order").policy
    await service.close()
    assert (policy.timeout, policy.cache) == (5, False)


async def test_a_pattern_that_matches_no_tool_is_described(load_shop_config, registry):
    await apply_bundle(registry, bundle := load_shop_config(UNREACHABLE_URL), remote=False)
    await store_manifest(registry, bundle, ["create_order"])
    [message] = await describe_unmatched_patterns(registry, ["shop_*", "shop_create_ordr"])
    assert "'shop_create_ordr'" in message and "Did you mean 'shop_create_order'" in message


@pytest.mark.parametrize(
    "fields",
    [
        {"param_mapping": {"dry_rn": "dryRun"}},
        {"header_params": {"dry_rn": "X-Dry-Run"}},
        {"query_params": ["dry_rn"]},
        {"body_param": "dry_rn"},
    ],
)
def test_misspelled_rest_argument_is_rejected(load_config, fields):
    tool = {
        "name": "t",
        "type": "BaseRESTTool",
        "parameter": {"properties": {"dry_run": {}}},
        "fields": {"endpoint": "https://example.org/x", "method": "POST", **fields},
    }
    with pytest.raises(ConfigError, match=r"'dry_rn'.*Did you mean 'dry_run'"):
        build_records(load_config([tool]), remote=False)


def test_sdk_warns_about_unknown_tool_names(caplog):
    caplog.set_level(logging.WARNING)
    with (
        MockUpstream(create_order) as order_upstream,
        MockUpstream(send_payment) as payment_upstream,
        ToolUniverse() as universe,
    ):
        report = universe.load_mcp_tools(
            [order_upstream.url, payment_upstream.url],
            selected_tools=["create_order", "send_payment"],
        )
        assert (report["total_tools"], caplog.messages) == (2, [])
        universe.load_mcp_tools(
            [order_upstream.url, payment_upstream.url],
            selected_tools=["create_ordr", "send_payment"],
        )
        assert (
            "'create_ordr', which the upstream does not list. Did you mean 'create_order'"
            in caplog.text
        )
        universe.load_tools(exclude_tools=["mcp_send_paymnt"])
        assert (
            "exclude_tools names 'mcp_send_paymnt', which matches no tool. Did you mean"
            in caplog.text
        )
