"""Calls that a stateless upstream runs as tasks."""

import asyncio

import pytest

from invoker_service.suspension import CallHooks, Continuation
from mesh_core.model.call import Call
from mesh_core.model.outcome import Reason
from mesh_core.model.policy import Policy
from mesh_core.model.principal import LOCAL
from mesh_core.model.task import TaskMode
from tests.support.input_caller import (
    InputCaller,
    build_acceptance,
    build_elicitation,
    decode_text,
    list_messages,
)
from tests.support.upstream import Drop, Result, RpcError, Status, current_request
from tests.support.waiting import wait_until_async

TASK_ID = "job-1"
WORKING = {"status": "working"}
COMPLETED = {"status": "completed", "result": {"content": [{"type": "text", "text": "done"}]}}
INPUT_REQUIRED = {"status": "input_required", "inputRequests": {"a": build_elicitation()}}


class RecordingHooks(CallHooks):
    upstream_task = None

    async def on_upstream_task(self, address, task_id):
        self.upstream_task = address, task_id


@pytest.fixture
def server(stateless_server):
    """Its `polls` are the responses to `tasks/get`, of which the last one is repeated."""
    server = stateless_server

    @server.add_tool(idempotent=True)
    async def run_job():
        capabilities = current_request().meta["io.modelcontextprotocol/clientCapabilities"]
        if "io.modelcontextprotocol/tasks" not in capabilities["extensions"]:
            raise RpcError(-32021)
        return Result(
            {"resultType": "task", "taskId": TASK_ID, "pollIntervalMs": 60_000, **WORKING}
        )

    async def get_task(params):
        poll = server.polls.pop(0) if len(server.polls) > 1 else server.polls[0]
        if isinstance(poll, Exception):
            raise poll
        return {"taskId": params["taskId"], **poll}

    async def acknowledge_request(params):
        return {}

    server.polls = [COMPLETED]
    server.handlers = dict.fromkeys(("tasks/update", "tasks/cancel"), acknowledge_request)
    server.handlers["tasks/get"] = get_task
    return server


async def test_a_task_is_polled_and_its_status_is_progress(invoker, server):
    server.polls = [WORKING | {"statusMessage": "Half"}, COMPLETED]
    await invoker.add_upstream(server.url)
    notices = []

    assert await invoker.call_for_value("run_job", listener=notices.append) == "done"

    assert [notice.params for notice in notices] == [
        {"progress": 1},
        {"progress": 2, "message": "Half"},
    ]
    assert {poll.headers["Mcp-Name"] for poll in server.get_requests("tasks/get")} == {TASK_ID}
    assert not server.get_requests("tasks/cancel")


@pytest.mark.parametrize("error", [Status(503), Status(404), Drop(), RpcError(-32603)])
async def test_a_failed_poll_is_retried_without_the_call(invoker, server, error):
    server.polls = [error, COMPLETED]
    await invoker.add_upstream(server.url)

    assert await invoker.call_for_value("run_job") == "done"
    assert len(server.calls) == 1


@pytest.mark.parametrize(
    ("poll", "reason", "text", "details"),
    [
        (
            {"status": "failed", "error": {"code": 7, "message": "Disk"}},
            Reason.TOOL_ERROR,
            "Disk",
            {"code": 7},
        ),
        ({"status": "cancelled", "statusMessage": "By admin"}, Reason.TOOL_ERROR, "By admin", None),
        (
            {"status": "completed", "result": {"isError": True}},
            Reason.TOOL_ERROR,
            "reported an error",
            None,
        ),
        ({"status": "completed"}, Reason.TOOL_ERROR, "not valid MCP", None),
        (RpcError(-32602), Reason.OUTCOME_UNKNOWN, "no longer knows the task", None),
    ],
)
async def test_a_task_without_a_result_fails_the_call(invoker, server, poll, reason, text, details):
    server.polls = [poll]
    await invoker.add_upstream(server.url)

    failure = await invoker.call("run_job")

    assert (failure.reason, failure.details) == (reason, details)
    assert text in failure.message
    assert len(server.calls) == 1


async def test_a_tasks_input_request_is_asked_once(invoker, server):
    server.polls = [INPUT_REQUIRED, INPUT_REQUIRED, COMPLETED]
    await invoker.add_upstream(server.url)
    caller = InputCaller(invoker, "run_job")

    pending = await caller.send()

    assert list_messages(pending) == ["Continue?"]
    assert decode_text(await caller.respond(pending, build_acceptance(1))) == "done"
    [update] = server.get_requests("tasks/update")
    assert update.params["inputResponses"] == {"a": build_acceptance(1)}


@pytest.mark.parametrize("cause", ["no capability", "error response", "input timeout"])
async def test_a_task_without_its_input_is_cancelled(invoker, server, cause):
    server.polls = [INPUT_REQUIRED]
    policy = Policy(input_timeout=0.01 if cause == "input timeout" else None)
    await invoker.add_upstream(server.url, policy=policy)

    if cause == "no capability":
        assert (await invoker.call("run_job")).details["code"] == -32021
    elif cause == "error response":
        await InputCaller(invoker, "run_job").run({"error": {}})
    else:
        await InputCaller(invoker, "run_job").send()

    await wait_until_async(lambda: server.get_requests("tasks/cancel"))
    assert not server.get_requests("tasks/update")


@pytest.mark.parametrize("is_handed_over", [False, True])
async def test_cancellation_reaches_a_task_unless_it_is_handed_over(
    invoker, server, is_handed_over
):
    server.polls, hooks = [WORKING], RecordingHooks()
    await invoker.add_upstream(server.url)
    call = asyncio.create_task(invoker.service.run_call(Call("run_job", {}, LOCAL), hooks))
    assert await wait_until_async(lambda: hooks.upstream_task) == (server.url, TASK_ID)

    hooks.is_handed_over = is_handed_over
    call.cancel()
    await asyncio.wait([call])
    await invoker.service.close()

    assert len(server.get_requests("tasks/cancel")) == (not is_handed_over)


async def test_a_task_is_resumed_by_its_id(invoker, server):
    await invoker.add_upstream(server.url)
    continuation = Continuation(server.url, TASK_ID)

    outcome = await invoker.service.run_call(Call("run_job", {}, LOCAL), CallHooks(), continuation)

    assert decode_text(outcome) == "done"
    assert not server.calls


async def test_await_tasks_false_declares_the_extension_only_for_a_task_caller(invoker, server):
    await invoker.add_upstream(server.url, tools={"run_job": Policy(await_tasks=False)})

    assert (await invoker.call("run_job")).details["code"] == -32021
    call = Call("run_job", {}, LOCAL, task_mode=TaskMode.IF_SLOW)
    assert decode_text(await invoker.service.run_call(call)) == "done"
