"""MCP Apps: a tool's `ui://` page, and that page's calls by unprefixed name."""

import asyncio
import base64

import pytest

from tests.support.resource_upstream import add_tool, build_upstream, list_uris, read_text

PAGE_URI = "ui://chart/page.html"


def build_app(label, page=PAGE_URI, **contents):
    upstream = add_tool(build_upstream(label, **contents), "show", resourceUri=page)
    add_tool(upstream, f"refresh_{label}", visibility=["app"])
    return add_tool(upstream, "delete")


@pytest.mark.parametrize("fast_path", [True, False])
async def test_app_works_for_an_api_key_with_a_deny_rule_and_grants_no_extra_access(
    mesh, protocol, fast_path
):
    app = build_app("a", uris=["db://private"])
    add_tool(app, "admin", resourceUri="ui://admin")
    add_tool(app, "not_a_page", resourceUri="db://private")
    add_tool(app, "for_model", visibility=["model"])
    await mesh.start_upstream(app, "a", prefix=None)
    await mesh.start_upstream(add_tool(build_upstream("plain"), "refresh_a"), "plain", prefix=None)
    token = mesh.create_key("alice", deny=("a_delete", "a_admin"))
    client = await (await mesh.start_bridge(fast_path=fast_path)).open_client(protocol, token)

    assert (await client.list_tools())["a_show"]["_meta"] == {"ui": {"resourceUri": PAGE_URI}}
    assert await read_text(client, PAGE_URI) == f"a {PAGE_URI}"
    assert (await client.call("refresh_a")).value == ["a", "refresh_a"]

    for uri in ("ui://admin", "db://private"):
        assert "not found" in (await client.request("resources/read", uri=uri)).error["message"]
    error = (await client.call("delete")).result["_meta"]["toolmesh/error"]
    assert error["details"]["reason"] == "forbidden"
    assert "not found" in (await client.call("for_model")).error["message"]
    assert [call.name for call in app.calls] == ["refresh_a"]


@pytest.mark.parametrize("key", ["ui/resourceUri", "openai/outputTemplate"])
async def test_apps_with_the_same_page_uri_resolve_to_separate_pages(mesh, key):
    for label in "ab":
        app = build_app(label, uris=[PAGE_URI])
        app.definitions["delete"]["_meta"] = {key: PAGE_URI}
        await mesh.start_upstream(app, label, prefix=None)
    client = await (await mesh.start_bridge()).open_client()
    tools, listed_uris = await client.list_tools(), await list_uris(client)

    for label in "ab":
        uri = tools[f"{label}_show"]["_meta"]["ui"]["resourceUri"]
        assert uri.startswith("ui://")
        assert uri == tools[f"{label}_delete"]["_meta"][key] == listed_uris[label]
        assert await read_text(client, uri) == f"{label} {PAGE_URI}"
        assert (await client.call(f"refresh_{label}")).value[0] == label
        result = await client.call(f"{label}_respond", {"_meta": {"ui": {"resourceUri": PAGE_URI}}})
        assert result.result["_meta"]["ui"] == {"resourceUri": uri}


async def test_ambiguous_unprefixed_name_is_rejected(mesh):
    apps = [await mesh.start_upstream(build_app(n, f"ui://{n}"), n, prefix=None) for n in "ab"]
    frontend = await mesh.start_bridge()

    for name, rules in [("all", {}), ("partial", {"deny": ("a_delete",)})]:
        error = (
            await (await frontend.open_client(token=mesh.create_key(name, **rules))).call("delete")
        ).error
        assert (error["code"], "'b_delete'" in error["message"]) == (-32602, True)
        assert ("a_delete" in error["message"]) == (name == "all")
    assert not any(app.calls for app in apps)
    restricted_client = await frontend.open_client(token=mesh.create_key("b", allow=("b_*",)))
    assert (await restricted_client.call("delete")).value == ["b", "delete"]


async def test_page_is_rejected_if_its_call_would_resolve_to_another_tool(mesh):
    app = await mesh.start_upstream(build_app("a"), "a", prefix=None)
    await mesh.start_upstream(add_tool(build_upstream("other"), "delete"), "other")
    client = await (await mesh.start_bridge()).open_client()
    assert await read_text(client, PAGE_URI)
    script = "callServerTool({name: 'delete'})"

    for body in ({"text": script}, {"blob": base64.b64encode(script.encode()).decode()}):
        result = {"contents": [{"uri": PAGE_URI, **body}]}
        app.handlers["resources/read"] = lambda _, result=result: asyncio.sleep(0, result)
        error = (await client.request("resources/read", uri=PAGE_URI)).error
        assert "'delete'" in error["message"]
    assert (await client.call("delete")).value == ["other", "delete"]


async def test_compact_mode_hides_app_only_tools_from_the_model(mesh):
    app = add_tool(build_app("a"), "refresh_everything_for_the_model")
    await mesh.start_upstream(app, "a", prefix=None)
    client = await (await mesh.start_bridge()).open_client(path="/compact")

    [match] = (await client.call("find_tools", {"query": "refresh", "limit": 1})).value

    assert match["name"] == "a_refresh_everything_for_the_model"
    assert "a_refresh_a" not in (await client.call("list_tools")).value["tools"]


async def test_a_full_name_or_short_form_does_not_bypass_the_header_check(mesh):
    name = "query_the_regional_database_of_protein_structures_by_name"
    upstream = add_tool(build_upstream("a"), name)
    region = {"type": "string", "x-mcp-header": "Region"}
    upstream.definitions[name]["inputSchema"]["properties"] = {"region": region}
    await mesh.start_upstream(upstream)
    client = await (await mesh.start_bridge()).open_client()

    for alias in (name, "query_the_regi_data_of_prot_stru_by_name"):
        response = await client.call(alias, {"region": "eu"}, headers={"Mcp-Param-Region": "us"})
        assert (response.status, response.error["code"]) == (400, -32020)
    assert not upstream.calls
