import fastmcp

from mesh_core.meta_tools import META_TOOLS
from mesh_core.model.policy import Policy
from tests.support.upstream import STANDARD_TOOLS, MockUpstream, current_request, hang


async def test_five_meta_tools_expose_thousands_of_tools(mesh):
    upstream = MockUpstream()

    async def echo_name(depth: int):
        return {"ran": current_request().name, "depth": depth}

    for number in range(2500):
        upstream.add_tool(echo_name, name=f"tool_{number}", description=f"Tool number {number}.")
    upstream.add_tool(echo_name, name="fold.protein", description="Predicts protein structures.")
    await mesh.start_upstream(upstream)
    frontend = await mesh.start_bridge()

    list_response = await (await frontend.open_client(path="/compact")).request("tools/list")
    assert len(list_response.result["tools"]) == 5
    assert len(list_response.body) < 10_000

    raw_client = await frontend.open_client("legacy", path="/compact")
    [match] = (
        await raw_client.call("find_tools", {"query": "protein structure", "limit": 1})
    ).value
    async with fastmcp.Client(f"{frontend.url}/compact") as client:

        async def call_meta_tool(tool, **arguments):
            return (await client.call_tool(tool, arguments)).structured_content

        info = await call_meta_tool("get_tool_info", tool_names=match["name"])
        assert info["parameter"]["required"] == ["depth"]
        assert (await call_meta_tool("grep_tools", pattern="_249"))["total_matches"] == 11
        assert (await call_meta_tool("list_tools", mode="categories"))["categories"] == {"up": 2501}
        for arguments in ({"depth": 2}, '{"depth": 2}'):
            result = await call_meta_tool(
                "execute_tool", tool_name=match["name"], arguments=arguments
            )
            assert result == {"ran": "fold.protein", "depth": 2}


async def test_meta_tools_enforce_each_tools_limits_and_access_rules(mesh):
    upstream = MockUpstream(*STANDARD_TOOLS, hang)
    await mesh.start_upstream(upstream, tools={"hang": Policy(timeout=0.05)})
    client = await (await mesh.start_bridge()).open_client(
        "modern", mesh.create_key("a", deny=("add",)), "/compact"
    )

    assert "add" not in (await client.call("list_tools")).value["tools"]
    assert (await client.call("grep_tools", {"pattern": "add"})).value["tools"] == []
    assert b"integers" not in (await client.call("find_tools", {"query": "add integers"})).body
    assert (await client.call("get_tool_info", {"tool_names": "add"})).result["isError"]
    denied_response = await client.call(
        "execute_tool", {"tool_name": "add", "arguments": {"a": 1, "b": 2}}
    )
    assert denied_response.result["isError"]
    assert not upstream.calls
    timeout_result = (await client.call("execute_tool", {"tool_name": "hang"})).result
    assert timeout_result["_meta"]["toolmesh/error"]["details"]["reason"] == "deadline_exceeded"


async def test_invalid_meta_tool_arguments_return_error_results_with_hints(mesh):
    await mesh.start_upstream(MockUpstream(*STANDARD_TOOLS))
    client = await (await mesh.start_bridge()).open_client(path="/compact")

    for tool, arguments, expected_hint in [
        ("execute_tool", {"tool_name": "ecko"}, "echo"),
        ("execute_tool", {"tool_name": "echo", "arguments": "[1]"}, "JSON object"),
        ("grep_tools", {"patern": "x"}, "pattern"),
        ("grep_tools", {"pattern": "(", "search_mode": "regex"}, "RE2"),
    ]:
        result = (await client.call(tool, arguments)).result
        assert result["isError"]
        assert expected_hint in result["content"][0]["text"]
    assert "execute_tool" in (await client.call("echo")).error["message"]


async def test_execute_tool_wraps_a_list_in_result(mesh, tmp_path):
    mesh.load_functions(tmp_path, "@remote_tool\ndef get_pair():\n    return [1, 2]")
    client = await (await mesh.start_bridge()).open_client(path="/compact")

    assert (await client.call("execute_tool", {"tool_name": "get_pair"})).value == {
        "result": [1, 2]
    }


async def test_compact_option_applies_to_the_main_endpoint(mesh):
    await mesh.start_upstream(MockUpstream(*STANDARD_TOOLS))
    client = await (await mesh.start_bridge(compact=True)).open_client()

    assert set(await client.list_tools()) == set(META_TOOLS)


async def test_only_execute_tool_is_annotated_with_side_effects(mesh, protocol):
    client = await (await mesh.start_bridge()).open_client(protocol, path="/compact")

    annotations = {name: tool["annotations"] for name, tool in (await client.list_tools()).items()}

    hints = ("readOnlyHint", "idempotentHint", "destructiveHint", "openWorldHint")
    values = {
        name: [tool_annotations[hint] for hint in hints]
        for name, tool_annotations in annotations.items()
    }
    assert values.pop("execute_tool") == [False, False, True, True]
    assert list(values.values()) == [[True, True, False, False]] * 4
