"""`input_required` results of stateless upstreams."""

import pytest

from invoker_service.backends.mcp import stateless_input
from mesh_core.model.input_requests import CallerInput
from mesh_core.model.outcome import Reason
from mesh_core.model.policy import Policy
from mesh_core.model.principal import LOCAL
from tests.support.input_caller import (
    ELICITATION_ONLY,
    InputCaller,
    build_acceptance,
    build_elicitation,
    decode_text,
    decode_value,
    list_messages,
)
from tests.support.invoker_client import decode_result
from tests.support.upstream import Result, Status, current_request

CAPABILITIES_KEY = "io.modelcontextprotocol/clientCapabilities"


def require_input(requests=None, **members):
    return {"resultType": "input_required", "inputRequests": requests, **members}


@pytest.fixture
def server(stateless_server):
    @stateless_server.add_tool
    async def ask(**request):
        if responses := current_request().params.get("inputResponses"):
            return responses
        return Result(require_input({"first": request or build_elicitation()}))

    return stateless_server


async def test_each_round_carries_its_own_responses_and_state(invoker, server):
    @server.add_tool
    async def ask_twice():
        match current_request().params.get("requestState"):
            case None:
                return Result(require_input({"a": build_elicitation("A?")}, requestState=""))
            case "":
                return Result(require_input({"b": build_elicitation("B?")}, requestState="two"))
        return "done"

    await invoker.add_upstream(server.url)
    caller = InputCaller(invoker, "ask_twice")

    second_round = await caller.run(build_acceptance(1))
    assert list_messages(second_round) == ["B?"]
    assert decode_text(await caller.respond(second_round, build_acceptance(2))) == "done"
    assert [call.params.get("inputResponses") for call in server.calls] == [
        None,
        {"a": build_acceptance(1)},
        {"b": build_acceptance(2)},
    ]


@pytest.mark.parametrize(
    ("input_requests", "expected"), [(True, {"elicitation", "roots"}), (("roots",), {"roots"})]
)
async def test_a_request_declares_its_callers_capabilities(
    invoker, server, input_requests, expected
):
    await invoker.add_upstream(server.url, input_requests=input_requests)

    await InputCaller(invoker, "echo", capabilities={"elicitation": {}, "roots": {}}).send()
    await invoker.call("echo")

    declared = [call.meta[CAPABILITIES_KEY].keys() - {"extensions"} for call in server.calls]
    assert declared == [expected, set()]


@pytest.mark.parametrize(
    ("method", "params", "capabilities", "missing"),
    [
        ("elicitation/create", {}, {}, {"elicitation": {}}),
        ("elicitation/create", {"mode": "url"}, {"elicitation": {}}, {"elicitation": {"url": {}}}),
        ("elicitation/create", {}, {"elicitation": {"url": {}}}, {"elicitation": {"form": {}}}),
        ("sampling/createMessage", {"tools": []}, {"sampling": {}}, {"sampling": {"tools": {}}}),
        ("roots/list", {}, {"sampling": {}}, {"roots": {}}),
    ],
)
async def test_a_request_for_a_missing_capability_fails_the_call(
    invoker, server, method, params, capabilities, missing
):
    await invoker.add_upstream(server.url)

    failure = await InputCaller(
        invoker, "ask", {"method": method, "params": params}, capabilities
    ).send()

    assert failure.details == {"code": -32021, "data": {"requiredCapabilities": missing}}
    assert "MCP client" in failure.text


@pytest.mark.parametrize(
    "request_body",
    [{"method": "tools/call"}, {"method": "roots/list", "params": 1}, {"method": []}],
)
async def test_an_invalid_request_is_not_relayed(invoker, server, request_body):
    await invoker.add_upstream(server.url)

    failure = await InputCaller.with_all_capabilities(invoker, "ask", **request_body).send()

    assert "not valid MCP" in failure.message


async def test_protocol_stateless_skips_initialize_on_a_pipe(invoker, server):
    await invoker.add_upstream(server.sse_url, protocol="stateless")

    assert decode_value(await InputCaller(invoker, "ask").run({})) == {"first": {}}
    assert not server.get_requests("initialize")


async def test_an_error_response_fails_the_call_without_a_request(invoker, server):
    await invoker.add_upstream(server.url)

    failure = await InputCaller(invoker, "ask").run(
        {"error": {"code": -1, "message": "No window."}}
    )

    assert "error -1: No window." in failure.message
    assert len(server.calls) == 1


async def test_responses_without_a_state_are_sent_at_once_and_not_cached(invoker, server):
    await invoker.add_upstream(server.url, policy=Policy(cache=True))
    caller, responses = InputCaller(invoker, "ask"), {"first": build_acceptance(1)}

    assert decode_value(await caller.send(responses=responses)) == responses
    assert list_messages(await caller.send()) == ["Continue?"]


async def test_a_state_without_requests_is_repeated_up_to_a_limit(invoker, server, monkeypatch):
    monkeypatch.setattr(stateless_input, "_MAX_BACKOFF_SECONDS", 0)

    @server.add_tool
    async def defer(count: int):
        index = int(current_request().params.get("requestState", 0))
        return "done" if index == count else Result(require_input(requestState=str(index + 1)))

    await invoker.add_upstream(server.url)

    assert await invoker.call_for_value("defer", {"count": 50}) == "done"
    assert "deferred the call" in (await invoker.call("defer", {"count": 51})).message


async def test_a_deferred_call_does_not_start_again_after_a_rejection(invoker, server):
    @server.add_tool
    async def defer():
        if "requestState" in current_request().params:
            raise Status(429, {"Retry-After": "0"})
        return Result(require_input(requestState="started"))

    await invoker.add_upstream(server.url)

    assert (await invoker.call("defer")).reason is Reason.OUTCOME_UNKNOWN
    assert ["requestState" in call.params for call in server.calls] == [False, True]


@pytest.mark.parametrize(
    ("method", "params"), [("prompts/get", {"name": "p"}), ("resources/read", {"uri": "x://r"})]
)
async def test_prompts_and_resources_can_request_input(invoker, server, method, params):
    async def handle_request(params):
        if "inputResponses" not in params:
            return require_input({"a": build_elicitation()})
        return {"messages": [], "contents": [], "received": params["inputResponses"]}

    server.prompts, server.resources = [{"name": "p"}], [{"uri": "x://r", "name": "r"}]
    server.handlers[method] = handle_request
    await invoker.add_upstream(server.url)
    forward, responses = invoker.service.forward, {"a": build_acceptance(1)}

    pending = await forward(method, params, LOCAL, CallerInput(ELICITATION_ONLY))
    outcome = await forward(
        method, params, LOCAL, CallerInput(ELICITATION_ONLY, pending.state, responses)
    )

    assert decode_result(outcome)["received"] == responses
