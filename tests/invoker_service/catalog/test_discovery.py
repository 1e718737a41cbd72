import asyncio

import pytest

from mesh_core.interfaces.registry import Kind
from mesh_core.model.outcome import Success
from registry_service.service import RegistryService
from tests.support import records
from tests.support.invoker_client import InvokerHarness
from tests.support.processes import find_free_port
from tests.support.upstream import MockUpstream, add, build_upstream_command, echo
from tests.support.waiting import wait_until_async


async def test_invalid_tool_is_reported_and_other_tools_remain(invoker):
    async with MockUpstream(add) as upstream:
        upstream.add_tool(echo, name="array_schema", inputSchema={"type": "array"})
        upstream.add_tool(echo, name="broken", inputSchema={"properties": {"a": {"type": "text"}}})
        upstream.add_tool(echo, name="invalid_description", description=5)
        await invoker.add_upstream(upstream.url)
    assert invoker.tools == {"add"}
    assert [error.split("'")[1] for error in invoker.get_status().problems] == [
        "array_schema",
        "broken",
        "invalid_description",
    ]


async def test_call_waits_for_first_discovery(invoker):
    async with MockUpstream(add, handshake_delay=0.2) as upstream:
        invoker.service.start()
        invoker.declare_upstream(upstream.url, prefix="up_")
        assert await invoker.call_for_value("up_add", {"a": 1, "b": 2}) == 3
        assert upstream.handshakes == 1


async def test_call_during_first_discovery_finds_its_tool(invoker):
    async with MockUpstream(echo) as upstream:
        invoker.service.start()
        invoker.declare_upstream(upstream.url, prefix="up_")
        calls = []
        while not invoker.tools:
            if upstream.get_requests("tools/list") and len(calls) < 500:
                calls.append(asyncio.create_task(invoker.call("up_echo")))
            await asyncio.sleep(0)

        assert {type(outcome) for outcome in await asyncio.gather(*calls)} == {Success}


async def test_deadline_during_discovery_returns_unavailable(invoker):
    async with MockUpstream(add, handshake_delay=60) as upstream:
        invoker.declare_upstream(upstream.url, prefix="up_")
        assert (await invoker.call("up_add", timeout=0.1)).reason == "unavailable"


async def test_tool_of_unreachable_upstream_is_unavailable_not_unknown(invoker):
    invoker.declare_upstream(f"http://127.0.0.1:{find_free_port()}/mcp", prefix="up_")
    outcome = await invoker.call("up_add")
    assert outcome.reason == "unavailable"
    assert "refused the connection" in outcome.text


async def test_stored_manifest_is_listed_by_another_invoker_while_upstream_is_down(invoker):
    registry = invoker.service.registry = RegistryService()
    async with MockUpstream(add) as upstream:
        await registry.apply([records.build_upstream_record("up", urls=[upstream.url])])
        invoker.service.apply(registry.get_changes_since())
        invoker.service.start()
        await wait_until_async(lambda: registry.get(Kind.MANIFEST, "up"))
    other_invoker = InvokerHarness()
    other_invoker.service.apply(registry.get_changes_since())
    assert (await other_invoker.service.discover())["up"]
    assert other_invoker.tools == {"up_add"}
    await other_invoker.service.close()
    await registry.close()


@pytest.mark.parametrize("value", [5, [5], {"a": {}}])
async def test_mistyped_config_from_subprocess_does_not_affect_other_tools(
    invoker, tmp_path, value
):
    keys = ("required_api_keys", "optional_api_keys", "category", "cache_ttl", "type")
    meta = {"toolmesh/config": dict.fromkeys(keys, value)}
    script = tmp_path / "script.py"
    script.write_text(f"upstream.add_tool(echo, name='odd', _meta={meta})")
    await invoker.add_upstream(build_upstream_command("--script", script))
    assert await invoker.call_for_value("add", {"a": 1, "b": 2}) == 3
    assert await invoker.call_for_value("odd") == {}
