import asyncio
import re

import pytest

from mesh_core.errors import UnavailableError
from mesh_core.model.policy import CachePolicy, Policy
from tests.support.bridge_client import BridgedMesh
from tests.support.upstream import STANDARD_TOOLS, MockUpstream, current_request
from tests.support.waiting import wait_until_async

FULL_DEFINITION = {
    "name": "tree",
    "title": "Tree",
    "description": "Walks a tree.",
    "inputSchema": {
        "type": "object",
        "$defs": {"node": {"type": "object", "properties": {"next": {"$ref": "#/$defs/node"}}}},
        "definitions": {"label": {"type": ["string", "null"], "maxLength": 5, "default": None}},
        "properties": {"root": {"$ref": "#/$defs/node"}, "label": {"$ref": "#/definitions/label"}},
        "oneOf": [{"required": ["root"]}, {"required": ["label"]}],
        "additionalProperties": False,
    },
    "outputSchema": {"type": "object", "properties": {"n": {"maximum": 2**70, "minimum": 1.0}}},
    "annotations": {"readOnlyHint": True, "x-custom": 1},
    "icons": [{"src": "data:image/png;base64,AA=="}],
    "_meta": {"vendor/key": [None]},
    "future": {"unknown": True},
}


def build_named_upstream(*names):
    async def echo_name(**_):
        return current_request().name

    upstream = MockUpstream()
    for name in names:
        upstream.add_tool(echo_name, name=name)
    return upstream


class InvokerProxy:
    """An invoker proxy that counts `list` calls, and can simulate a disconnect."""

    def __init__(self, invoker):
        self._invoker = invoker
        self.list_count = 0
        self.disconnect_event = asyncio.Event()
        self.invoke, self.forward = invoker.invoke, invoker.forward

    async def list(self, principal):
        if self.disconnect_event.is_set():
            raise UnavailableError("The invoker cannot be reached.")
        self.list_count += 1
        return await self._invoker.list(principal)

    async def watch_versions(self):
        if not self.disconnect_event.is_set():
            yield await anext(aiter(self._invoker.watch_versions()))
            await self.disconnect_event.wait()
        raise UnavailableError("The invoker cannot be reached.")


@pytest.mark.parametrize("fast_path", [True, False])
async def test_listed_definition_equals_the_upstream_definition(mesh, protocol, fast_path):
    upstream = build_named_upstream("tree")
    upstream.definitions["tree"] = FULL_DEFINITION
    await mesh.start_upstream(upstream)
    client = await (await mesh.start_bridge(fast_path=fast_path)).open_client(protocol)

    assert await client.list_tools() == {"tree": FULL_DEFINITION}


async def test_portable_schemas_change_the_tool_list_but_not_validation(mesh):
    upstream = build_named_upstream("tree")
    upstream.definitions["tree"] = FULL_DEFINITION
    await mesh.start_upstream(upstream)
    client = await (await mesh.start_bridge(portable_schemas=True)).open_client()

    schema = (await client.list_tools())["tree"]["inputSchema"]

    assert not re.search(r"\$ref|\$defs|definitions|oneOf", repr(schema))
    assert set(schema["properties"]) == {"root", "label"}
    assert (await client.call("tree", {"root": {}, "label": "both"})).result["isError"]
    assert not (await client.call("tree", {"label": "one"})).result.get("isError")


async def test_names_are_valid_for_every_client_and_independent_of_start_order():
    long_names = ["x" * 99 + "a", "x" * 99 + "b"]
    tool_names = {"one": ["search", "a.b", "a b", "a_b", *long_names], "two": ["search"]}
    routes = []
    for order in (["one", "two"], ["two", "one"]):
        async with BridgedMesh() as mesh:
            for name in order:
                await mesh.start_upstream(
                    build_named_upstream(*tool_names[name]), name, prefix=None
                )
            client = await (await mesh.start_bridge()).open_client()
            routes.append(
                {
                    n: (await client.call(n)).result["content"][0]["text"]
                    for n in await client.list_tools()
                }
            )

    assert routes[0] == routes[1]
    assert sorted(routes[0].values()) == sorted(tool_names["one"] + tool_names["two"])
    for name in routes[0]:
        assert re.fullmatch(r"[A-Za-z0-9_-]{1,64}", f"mcp__tooluniverse__{name}")


async def test_listening_client_is_notified_of_a_list_change(mesh, protocol):
    await mesh.start_upstream(build_named_upstream("first"))
    client = await (await mesh.start_bridge()).open_client(protocol)
    assert list(await client.list_tools()) == ["first"]
    stream = await client.listen()

    await mesh.start_upstream(build_named_upstream("second"), "other")

    while "second" not in await client.list_tools():
        await stream.read_until("notifications/tools/list_changed")
    await stream.read_until("notifications/prompts/list_changed")


async def test_session_is_notified_of_a_change_before_its_stream_opened(mesh):
    client = await (await mesh.start_bridge()).open_client("legacy")
    await mesh.start_upstream(build_named_upstream("late"))
    await wait_until_async(client.list_tools)

    assert await (await client.listen()).read_until("notifications/tools/list_changed")


async def test_subscriber_is_notified_when_a_resource_changes(mesh, protocol):
    upstream, text = build_named_upstream("tool"), ["before"]
    upstream.resources.append({"uri": "test://a", "name": "a"})

    async def read_resource(params):
        return {"contents": [{"uri": params["uri"], "text": text[0]}]}

    upstream.handlers["resources/read"] = read_resource
    await mesh.start_upstream(upstream)
    client = await (await mesh.start_bridge(resource_poll_interval=0.02)).open_client(protocol)
    stream = await client.listen("test://a")
    await wait_until_async(lambda: len(upstream.get_requests("resources/read")) > 2)

    text[0] = "after"

    notification = await stream.read_until("notifications/resources/updated")
    assert notification["params"]["uri"] == "test://a"


async def test_tool_lists_and_cached_results_are_isolated_per_api_key(mesh, protocol):
    upstream = await mesh.start_upstream(
        MockUpstream(*STANDARD_TOOLS), policy=Policy(cache=CachePolicy())
    )
    frontend = await mesh.start_bridge()
    alice = await frontend.open_client(protocol, mesh.create_key("alice", allow=("count", "echo")))
    bob = await frontend.open_client(protocol, mesh.create_key("bob", allow=("count",)))

    for _ in range(2):
        tool_lists = await asyncio.gather(alice.list_tools(), bob.list_tools())
        assert list(map(set, tool_lists)) == [{"count", "echo"}, {"count"}]
        assert [(await client.call("count")).value for client in (alice, bob)] == [1, 2]
    assert (await alice.call("echo", {"secret": 1})).value == {"secret": 1}
    assert b"secret" not in (await bob.call("echo", {"secret": 1})).body
    assert len(upstream.calls) == 3

    mesh.create_key("bob", allow=("add",))
    assert set(await bob.list_tools()) == {"add"}


async def test_calls_and_lists_share_one_fetch_that_stays_cached_during_an_invoker_outage(
    mesh, protocol
):
    await mesh.start_upstream(build_named_upstream("only"))
    proxy = InvokerProxy(mesh.service)
    frontend = await mesh.start_bridge(proxy)
    client = await frontend.open_client(protocol)

    await asyncio.gather(
        *(request for _ in range(5) for request in (client.list_tools(), client.call("only")))
    )
    assert proxy.list_count == 1

    proxy.disconnect_event.set()
    assert list(await client.list_tools()) == ["only"]
    new_client = await frontend.open_client(protocol, mesh.create_key("new"))
    assert "cannot be reached" in (await new_client.request("tools/list")).error["message"]
