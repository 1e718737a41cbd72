"""Upstreams that use the same URI or prompt name are all reachable, and none replaces another."""

import itertools
import re

import fastmcp
import pytest
from hypothesis import given
from hypothesis import strategies as st

from invoker_service.catalog.prefix_index import PrefixIndex
from invoker_service.catalog.uris import Template, parse_qualified_uri, qualify_uri
from tests.support.resource_upstream import build_upstream, list_uris, read_text
from tests.support.waiting import wait_until_async

URI = "file:///notes.md"


async def add_upstreams(mesh, **upstreams):
    for name, contents in upstreams.items():
        upstreams[name] = await mesh.start_upstream(
            build_upstream(name, **contents), name, prefix=None
        )
    return upstreams


async def get_link(client, tool, uri):
    link = {"type": "resource_link", "uri": uri, "name": "output", "size": 2**70}
    [block] = (await client.call(tool, {"content": [link]})).result["content"]
    assert block == link | {"uri": block["uri"]}
    return block["uri"]


async def test_both_upstreams_of_one_uri_can_be_read(mesh, protocol):
    await add_upstreams(mesh, a={"uris": [URI]}, b={"uris": [URI, "only://b"]})
    frontend = await mesh.start_bridge()

    async with fastmcp.Client(
        frontend.url, mode="legacy" if protocol == "legacy" else "auto"
    ) as client:
        uris = [str(resource.uri) for resource in await client.list_resources()]
        texts = [(await client.read_resource(uri))[0].text for uri in uris]

    assert texts == [f"a {URI}", f"b {URI}", "b only://b"]
    assert uris[2] == "only://b"
    error = (await (await frontend.open_client(protocol)).request("resources/read", uri=URI)).error
    assert all(uri in error["message"] for uri in uris[:2])


async def test_new_upstream_does_not_shadow_a_uri_or_a_subscription(mesh):
    upstreams = await add_upstreams(mesh, b={"uris": [URI], "templates": ["db://{table}"]})
    client = await (await mesh.start_bridge(resource_poll_interval=0.02)).open_client()
    assert await read_text(client, "db://users") == "b db://users"
    stream = await client.listen(URI)
    await wait_until_async(lambda: len(upstreams["b"].get_requests("resources/read")) > 2)

    await add_upstreams(mesh, a={"uris": [URI]}, c={"uris": ["db://users"]})
    upstreams["b"].label = "changed"

    assert (await stream.read_until("notifications/resources/updated"))["params"]["uri"] == URI
    assert await read_text(client, URI) == f"changed {URI}"
    assert await read_text(client, "db://users") == "changed db://users"
    assert await read_text(client, (await list_uris(client))["c"]) == "c db://users"


async def test_qualified_uri_subscription_stays_valid_after_the_collision_is_removed(
    mesh, protocol
):
    upstreams = await add_upstreams(mesh, a={"uris": [URI]}, b={"uris": [URI]})
    client = await (await mesh.start_bridge(resource_poll_interval=0.02)).open_client(protocol)
    uri = (await list_uris(client))["b"]
    stream = await client.listen(uri)
    await wait_until_async(lambda: len(upstreams["b"].get_requests("resources/read")) > 2)

    mesh.service.update_overlay(remove_upstreams=["a"])
    upstreams["b"].label = "changed"

    assert (await stream.read_until("notifications/resources/updated"))["params"]["uri"] == uri
    assert await list_uris(client) == {"b": URI}


async def test_forbidden_upstream_causes_no_collision_for_an_api_key(mesh):
    await add_upstreams(mesh, a={"uris": [URI]}, b={"uris": [URI]})
    client = await (await mesh.start_bridge()).open_client(
        token=mesh.create_key("narrow", allow=("b_*",))
    )

    assert await list_uris(client) == {"b": URI}
    assert await read_text(client, URI) == f"b {URI}"
    for uri in (qualify_uri("a", URI), qualify_uri("b", "file:///unlisted")):
        assert "not found" in (await client.request("resources/read", uri=uri)).error["message"]


async def test_an_upstream_cannot_list_another_upstreams_qualified_uri(mesh):
    forged_uri = qualify_uri("a", URI)
    await add_upstreams(mesh, a={"uris": [URI]}, b={"uris": [forged_uri]})
    client = await (await mesh.start_bridge()).open_client()

    assert await read_text(client, forged_uri) == f"a {URI}"
    assert await read_text(client, (await list_uris(client))["b"]) == f"b {forged_uri}"


@pytest.mark.parametrize(
    ("other_contents", "unqualified_names"),
    [
        ({"templates": ["db://{table}"]}, []),
        ({"templates": ["db://{name}"]}, []),
        ({"templates": ["db://us{rest}"]}, ["b"]),
        ({"templates": ["db://{table}/schema"]}, ["a", "b"]),
        ({"uris": ["db://users"]}, []),
    ],
)
async def test_each_template_expands_to_uris_of_its_own_upstream(
    mesh, other_contents, unqualified_names
):
    upstreams = await add_upstreams(mesh, a={"templates": ["db://{table}"]}, b=other_contents)
    client = await (await mesh.start_bridge()).open_client()

    templates = (await client.request("resources/templates/list")).result["resourceTemplates"]

    assert len(templates) == 1 + len(upstreams["b"].templates)
    assert [t["name"] for t in templates if t["uriTemplate"].startswith("db:")] == unqualified_names
    for name, template in ((entry["name"], entry["uriTemplate"]) for entry in templates):
        text = await read_text(client, re.sub("{.*}", "users", template))
        assert text.startswith(f"{name} db://us")
        ref, argument = {"type": "ref/resource", "uri": template}, {"name": "x", "value": ""}
        response = await client.request("completion/complete", ref=ref, argument=argument)
        original_template = upstreams[name].templates[0]["uriTemplate"]
        assert response.result["completion"]["values"] == [name, original_template]


async def test_prompts_with_the_same_prefixed_name_are_both_listed(mesh):
    await add_upstreams(mesh, a={"prompts": ["b_review", "other"]}, a_b={"prompts": ["review"]})
    client = await (await mesh.start_bridge()).open_client()

    prompts = (await client.request("prompts/list")).result["prompts"]

    assert [prompt["name"] for prompt in prompts] == ["a:b_review", "a_other", "a_b:review"]
    for prompt, original_name in zip(prompts, ["b_review", "other", "review"], strict=True):
        [message] = (await client.request("prompts/get", name=prompt["name"])).result["messages"]
        link, label = message["content"], prompt["description"]
        assert (link["name"], await read_text(client, link["uri"])) == (
            original_name,
            f"{label} job://prompt",
        )
    error = (await client.request("prompts/get", name="a_b_review")).error
    assert "'a:b_review' or 'a_b:review'" in error["message"]


async def test_link_resolves_to_the_upstream_that_returned_it(mesh):
    await add_upstreams(mesh, a={"uris": [URI]}, b={"uris": ["only://b"]})
    frontend = await mesh.start_bridge()
    client = await frontend.open_client(token=mesh.create_key("alice"))

    cases = list(itertools.product((URI, "job://7"), "ab"))
    links = [await get_link(client, f"{name}_respond", uri) for uri, name in cases]

    assert [await read_text(client, link) for link in links] == [f"{n} {u}" for u, n in cases]
    assert links[::2] == [URI, "job://7"]
    embedded_resource = {"type": "resource", "resource": {"uri": URI, "text": "inline"}}
    content = (await client.call("b_respond", {"content": [7, embedded_resource]})).result[
        "content"
    ]
    assert content == [7, embedded_resource | {"resource": {"uri": links[1], "text": "inline"}}]
    for name in "ab":
        assert await get_link(client, f"{name}_respond", "https://x.test/") == "https://x.test/"
    mesh.create_key("alice", allow=("a_*",))
    assert (await client.request("resources/read", uri=links[3])).error


async def test_null_field_or_missing_name_does_not_invalidate_a_list(mesh):
    upstream = build_upstream("a")
    upstream.resources = [{"uri": URI, "mimeType": None}]
    upstream.prompts = [{"name": "p", "arguments": [{"name": "x", "required": None}]}]
    await mesh.start_upstream(upstream)
    client = await (await mesh.start_bridge()).open_client()

    assert (await client.request("resources/list")).result["resources"] == [
        {"uri": URI, "name": URI}
    ]
    [prompt] = (await client.request("prompts/list")).result["prompts"]
    assert prompt["arguments"] == [{"name": "x"}]


async def test_completions_are_requested_from_an_upstream_without_the_capability(mesh):
    upstream = await mesh.start_upstream(build_upstream("a", prompts=["p"], instructions="x"))
    client = await (await mesh.start_bridge()).open_client()
    params = {"ref": {"type": "ref/prompt", "name": "p"}, "argument": {"name": "x", "value": ""}}

    for expected_values in (["a", "p"], []):
        response = await client.request("completion/complete", **params)
        assert response.result["completion"]["values"] == expected_values
        upstream.handlers.pop("completion/complete", None)


@given(st.text(min_size=1), st.text())
def test_a_qualified_uri_identifies_its_upstream_and_its_own_uri(name, uri):
    assert parse_qualified_uri(qualify_uri(name, uri)) == (name, uri)


@given(st.lists(st.text("ab", max_size=3)), st.text("ab", max_size=3))
def test_prefix_index_matches_a_linear_search(keys, text):
    index = PrefixIndex((key, key) for key in keys)

    assert sorted(index.find_prefixes(text)) == sorted(filter(text.startswith, keys))
    assert list(index.find_extensions(text)) == sorted(k for k in keys if k.startswith(text))


TEMPLATES = st.lists(st.sampled_from(["a", "b", "/", "{x}"]), max_size=4).map("".join)
VALUES = ["".join(chars) for size in range(4) for chars in itertools.product("ab", repeat=size)]


def expand_template(template):
    literals = template.split("{x}")
    for values in itertools.product(VALUES, repeat=len(literals) - 1):
        yield "".join(itertools.chain(*zip(literals, [*values, ""], strict=True)))


@given(*[TEMPLATES.filter(lambda text: text.count("{") <= 2)] * 2)
def test_templates_with_a_common_expansion_overlap(left, right):
    has_common_uri = not set(expand_template(left)).isdisjoint(expand_template(right))

    overlaps = Template(left).overlaps(Template(right))

    assert overlaps == Template(right).overlaps(Template(left))
    assert overlaps or not has_common_uri
