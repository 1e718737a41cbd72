"""Upstreams' resources, prompts and completions, through the invoker."""

import asyncio

import pytest

from mesh_core.model.outcome import Reason
from mesh_core.model.policy import Policy
from mesh_core.model.principal import LOCAL
from tests.support.invoker_client import decode_result
from tests.support.records import build_caller
from tests.support.upstream import MockUpstream, Result, RpcError, current_request, echo
from tests.support.waiting import wait_until_async


async def return_link():
    return Result({"content": [{"type": "resource_link", "uri": "job://7", "name": "output"}]})


def build_resource_upstream(name, protocol):
    upstream = MockUpstream(return_link, echo, protocol=protocol)
    upstream.resources = [{"uri": f"{name}://index", "name": "index", "_meta": {"n": 1}}]
    upstream.templates = [{"uriTemplate": f"db://{name}/{{id}}/data{{?page}}", "name": "row"}]
    upstream.prompts = [{"name": "review", "arguments": [{"name": "topic"}]}]

    async def handle_request(params):
        if params.get("uri") == f"db://{name}/gone/data":
            raise RpcError(-32002, "No such row")
        session = current_request().headers.get("Mcp-Session-Id")
        params.pop("_meta", None)
        return {"from": name, "params": params, "session": session}

    for method in ("resources/read", "prompts/get", "completion/complete"):
        upstream.handlers[method] = handle_request
    return upstream


@pytest.fixture
async def invoker(invoker):
    async with (
        build_resource_upstream("a", "modern") as invoker.a,
        build_resource_upstream("b", "legacy") as invoker.b,
    ):
        await invoker.add_upstream(invoker.a.url, "a", prefix="a_")
        await invoker.add_upstream(invoker.b.url, "b", prefix="b_")
        yield invoker
        await invoker.service.close()


async def send_request(invoker, method, principal=LOCAL, **params):
    return await invoker.service.forward(method, params, principal)


async def test_lists_are_built_from_manifests_with_prefixed_prompts(invoker):
    await invoker.a.stop()

    resources = decode_result(await send_request(invoker, "resources/list"))
    templates = decode_result(await send_request(invoker, "resources/templates/list"))
    prompts = decode_result(await send_request(invoker, "prompts/list"))["prompts"]

    assert resources == {"resources": invoker.a.resources + invoker.b.resources}
    assert templates == {"resourceTemplates": invoker.a.templates + invoker.b.templates}
    assert prompts == [invoker.a.prompts[0] | {"name": name} for name in ("a_review", "b_review")]


@pytest.mark.parametrize(
    ("uri", "expected_upstream"),
    [("a://index", "a"), ("b://index", "b"), ("db://b/7/data", "b"), ("db://a/7/data?page=2", "a")],
)
async def test_resource_is_read_from_the_upstream_that_exposes_it(invoker, uri, expected_upstream):
    result = decode_result(
        await send_request(invoker, "resources/read", uri=uri, _meta={"progressToken": 1})
    )

    assert (result["from"], result["params"]) == (expected_upstream, {"uri": uri})


async def test_most_specific_template_takes_precedence(invoker):
    async with build_resource_upstream("any", "modern") as catch_all:
        catch_all.templates = [{"uriTemplate": "db://{+path}", "name": "all"}]
        await invoker.add_upstream(catch_all.url, "0", prefix="any_")

        for uri, expected_upstream in [("db://b/7/data", "b"), ("db://c", "any")]:
            assert (
                decode_result(await send_request(invoker, "resources/read", uri=uri))["from"]
                == expected_upstream
            )


async def test_prompts_and_completions_use_the_upstreams_own_names(invoker):
    argument = {"name": "topic", "value": "p5"}
    ref = {"type": "ref/prompt", "name": "b_review"}
    template = {"type": "ref/resource", "uri": invoker.a.templates[0]["uriTemplate"]}

    prompt = decode_result(
        await send_request(invoker, "prompts/get", name="b_review", arguments={"topic": "x"})
    )
    prompt_completion = decode_result(
        await send_request(invoker, "completion/complete", ref=ref, argument=argument)
    )
    template_completion = decode_result(
        await send_request(invoker, "completion/complete", ref=template, argument=argument)
    )

    assert prompt["params"] == {"name": "review", "arguments": {"topic": "x"}}
    assert prompt_completion["params"] == {"ref": ref | {"name": "review"}, "argument": argument}
    assert (prompt["from"], prompt_completion["from"], template_completion["from"]) == (
        "b",
        "b",
        "a",
    )


@pytest.mark.parametrize(
    ("method", "params", "code"),
    [
        ("resources/read", {"uri": "other://x"}, -32002),
        ("resources/read", {"uri": "db://b/gone/data"}, -32002),
        ("resources/read", {"uri": 5}, -32602),
        ("prompts/get", {"name": "review"}, -32602),
        ("completion/complete", {"ref": {"type": "ref/prompt"}, "argument": {}}, -32602),
        ("tools/call", {"name": "echo"}, -32601),
    ],
)
async def test_errors_have_the_protocols_codes(invoker, method, params, code):
    assert (await send_request(invoker, method, **params)).details["code"] == code


async def test_api_key_needs_access_to_every_tool_of_an_upstream(invoker):
    restricted_caller = build_caller("partial", allow=("a_*", "b_return_link"))

    resources = decode_result(await send_request(invoker, "resources/list", restricted_caller))[
        "resources"
    ]

    assert resources == invoker.a.resources
    for uri in ("b://index", "db://b/7/data"):
        assert (await send_request(invoker, "resources/read", restricted_caller, uri=uri)).details[
            "code"
        ] == -32002
    assert (await send_request(invoker, "prompts/get", restricted_caller, name="b_review")).details[
        "code"
    ] == -32602
    assert not invoker.b.get_requests("resources/read")


async def test_upstream_without_tools_is_hidden_from_restricted_api_key(invoker):
    async with MockUpstream() as documents:
        documents.resources = [{"uri": "doc://1", "name": "one"}]
        await invoker.add_upstream(documents.url, "docs", prefix="docs_")

    for patterns, expected in [(("nothing",), []), (("docs_*",), documents.resources)]:
        response = await send_request(
            invoker, "resources/list", build_caller("key", allow=patterns)
        )
        assert decode_result(response)["resources"] == expected


async def test_link_is_readable_only_by_its_recipient_in_the_same_session(invoker):
    restricted_caller, other_caller = (
        build_caller("narrow", allow=("b_return_link",)),
        build_caller("other"),
    )
    await invoker.call("b_return_link", principal=restricted_caller)

    result = decode_result(
        await send_request(invoker, "resources/read", restricted_caller, uri="job://7")
    )

    assert result["session"] == invoker.b.calls[0].headers["Mcp-Session-Id"]
    assert (await send_request(invoker, "resources/read", other_caller, uri="job://7")).details[
        "code"
    ] == -32002


async def test_read_succeeds_despite_expired_session_and_unreachable_replica(invoker):
    async with build_resource_upstream("c", "legacy") as replica:
        await invoker.add_upstream(
            replica.url, "c", prefix="c_", urls=(MockUpstream().url, replica.url)
        )
        replica.sessions.clear()

        assert (
            decode_result(await send_request(invoker, "resources/read", uri="c://index"))["from"]
            == "c"
        )


async def test_read_is_cancelled_at_its_timeout(invoker):
    invoker.b.handlers["resources/read"] = lambda _: asyncio.sleep(60)
    await invoker.add_upstream(invoker.b.url, "b", prefix="b_", policy=Policy(timeout=0.2))

    failure = await send_request(invoker, "resources/read", uri="b://index")

    assert failure.reason is Reason.DEADLINE_EXCEEDED
    await wait_until_async(lambda: invoker.b.get_requests("notifications/cancelled"))
