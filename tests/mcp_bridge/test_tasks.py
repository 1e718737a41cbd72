"""The MCP tasks extension, in front of a real task store."""

import asyncio
import json
import subprocess
from datetime import datetime

import pytest

from invoker_service.app import install_idempotency_guard, start_tasks
from mesh_core.encoding import jsonio
from mesh_core.interfaces.registry import ChangeSet
from mesh_core.limits import TASK_RETENTION_SECONDS
from mesh_core.model.outcome import Failure, Fault, JsonResult, McpResult, Reason, Success
from registry_service.service import RegistryService
from tests.support.asking_mesh import (
    ACCEPT,
    CAPABILITIES,
    QUESTION,
    AskingMesh,
    CapableClient,
    open_capable_client,
)
from tests.support.mesh import start_tu_up
from tests.support.processes import TU
from tests.support.resource_upstream import build_upstream
from tests.support.sdk import write_file
from tests.support.simulation import OK, hang_forever
from tests.support.upstream import Result
from tests.support.waiting import wait_until, wait_until_async

EXTENSION = "io.modelcontextprotocol/tasks"
TASK_CAPABILITIES = CAPABILITIES | {"extensions": {EXTENSION: {}}}
METHODS = ["tasks/get", "tasks/update", "tasks/cancel"]
NO_ROUNDS = {"rounds": []}
parametrize_path = pytest.mark.parametrize(
    "fast_path", [True, pytest.param(False, marks=pytest.mark.slow)]
)


class TaskMesh(AskingMesh):
    """Each attempt reports an upstream task, so that a call becomes a task without delay."""

    async def _handle_request(self, request):
        if hooks := request.context.hooks:
            await hooks.on_upstream_task("http://a", "upstream-task")
            if request.context.call.task_mode == "if_slow":
                await wait_until_async(lambda: hooks.is_task)
        return await super()._handle_request(request)


@pytest.fixture
async def asking(mesh):
    task_mesh, registry = TaskMesh(), RegistryService(None)
    mesh.push_async_callback(registry.close)
    mesh.push_async_callback(task_mesh.service.close)
    guard = install_idempotency_guard(task_mesh.service, registry)
    guard.apply(ChangeSet(1, reset=True))
    await guard.start()
    await start_tasks(task_mesh.service, guard, mesh.authenticator)
    return task_mesh


@pytest.fixture
async def bridge(mesh, asking):
    return await mesh.start_bridge(asking.service, tasks=True)


def open_task_client(bridge, **options):
    return open_capable_client(bridge, "modern", TASK_CAPABILITIES, **options)


async def wait_for_task(client, task_id):
    """Returns the first response to `tasks/get` whose status is not `working`."""

    async def poll_task():
        response = await client.request("tasks/get", taskId=task_id)
        return response.result["status"] != "working" and response

    return await wait_until_async(poll_task)


def finish_with(outcome):
    async def return_outcome(_):
        return outcome

    return return_outcome


@parametrize_path
async def test_lifecycle_across_bridges(mesh, asking, fast_path):
    options = {"tasks": True, "fast_path": fast_path}
    first, second = [
        await open_task_client(await mesh.start_bridge(asking.service, **options)) for _ in range(2)
    ]

    created = (await first.call("u_write", {"rounds": [dict.fromkeys("ab", QUESTION)]})).result
    task_id = created["taskId"]
    assert (created["resultType"], created["ttlMs"]) == ("task", None)
    assert created.keys().isdisjoint(("requestState", "inputRequests", "result", "content"))
    assert datetime.fromisoformat(created["createdAt"]).tzinfo
    assert 500 <= created["pollIntervalMs"] <= 5000

    waiting = (await wait_for_task(second, task_id)).result
    assert (waiting["status"], waiting["resultType"]) == ("input_required", "complete")
    assert list(waiting["inputRequests"].values()) == [QUESTION] * 2
    for key in waiting["inputRequests"]:
        responses = {key: ACCEPT, "unknown": {"ignored": True}}
        ack = (
            await second.request("tasks/update", taskId=task_id, inputResponses=responses)
        ).result
        assert ack.keys() == {"resultType", "_meta"}

    async def get_completed_task():
        task = (await first.request("tasks/get", taskId=task_id)).result
        return task["status"] == "completed" and task

    task = await wait_until_async(get_completed_task)
    assert jsonio.decode(task["result"]["content"][0]["text"].encode()) == [
        {"a": ACCEPT, "b": ACCEPT}
    ]
    assert 0 <= task["ttlMs"] / 1000 - TASK_RETENTION_SECONDS < 60


async def test_cancellation_is_idempotent(bridge, asking):
    asking.finish = hang_forever
    client = await open_task_client(bridge)
    task_id = (await client.call("u_write", NO_ROUNDS)).result["taskId"]

    for _ in range(2):
        ack = (await client.request("tasks/cancel", taskId=task_id)).result
        assert ack.keys() == {"resultType", "_meta"}
        assert (await wait_for_task(client, task_id)).result["status"] == "cancelled"


@pytest.mark.parametrize("path", ["", "/compact"])
async def test_a_tasks_result_equals_the_direct_result(bridge, asking, path):
    link = b'{"type":"resource_link","uri":"job://1","name":"output"}'
    outcomes = [
        Success(McpResult(b'{"content":[%b],"structuredContent":{"n":1.0e2}}' % link)),
        Success(JsonResult(b"[1, 2]"), warnings=("The result is partial.",)),
        Failure(Reason.TOOL_ERROR, "No.", Fault.ANSWERED, result=McpResult(b'{"content":[]}')),
        Failure(Reason.UNAVAILABLE, "HTTP 500.", Fault.TOOL_FAILED),
        Failure(Reason.TOOL_ERROR, "No.", Fault.ANSWERED, error_type="E", details={"code": 404}),
    ]
    request = "u_write", NO_ROUNDS
    if path:
        request = "execute_tool", {"tool_name": "u_write", "arguments": NO_ROUNDS}
    plain_client = await bridge.open_client(path=path)
    client = await open_task_client(bridge, path=path)

    for outcome in outcomes:
        asking.finish = finish_with(outcome)
        direct = await plain_client.call(*request)
        task = await wait_for_task(client, (await client.call(*request)).result["taskId"])

        assert task.result["status"] == "completed"
        assert task.result["result"] == direct.result
        assert (b"1.0e2" in task.body) == (outcome is outcomes[0])


async def test_a_report_is_present_only_on_request(bridge, asking):
    asking.finish = finish_with(OK)
    client = await open_task_client(bridge)

    for explain in (True, False):
        created = await client.call("u_write", NO_ROUNDS, _meta={"toolmesh/explain": explain})
        task = (await wait_for_task(client, created.result["taskId"])).result
        assert ("toolmesh/report" in task["result"]["_meta"]) == explain


async def test_an_upstreams_rpc_error_fails_the_task(bridge, asking):
    details = {"code": 7, "data": {"row": 3}}
    asking.finish = finish_with(Failure(Reason.TOOL_ERROR, "No.", Fault.ANSWERED, details=details))
    client = await open_task_client(bridge)

    task_id = (await client.call("u_write", NO_ROUNDS)).result["taskId"]
    task = (await wait_for_task(client, task_id)).result

    assert (task["status"], task["error"]) == ("failed", details | {"message": "No."})
    assert "result" not in task


@parametrize_path
async def test_invalid_requests_are_rejected(mesh, asking, fast_path):
    asking.finish = hang_forever
    bridge = await mesh.start_bridge(asking.service, tasks=True, fast_path=fast_path)
    alice, bob = mesh.create_key("alice"), mesh.create_key("bob")
    client = await open_task_client(bridge, token=alice)
    other_client = await open_task_client(bridge, token=bob)
    plain_client = await open_capable_client(bridge, "modern", token=alice)
    legacy_client = await open_capable_client(bridge, "legacy", TASK_CAPABILITIES, token=alice)
    task_id = (await client.call("u_write", NO_ROUNDS)).result["taskId"]
    params = {"taskId": task_id, "inputResponses": {}}

    for method in METHODS:
        responses = await asyncio.gather(
            other_client.request(method, **params),
            client.request(method, **params | {"taskId": "unknown"}),
            client.request(method),
            client.request(method, headers={"Mcp-Name": "other"}, **params),
            legacy_client.request(method, **params),
            plain_client.request(method, **params),
        )
        errors = [(response.status, response.error["code"]) for response in responses]
        assert errors == [*[(200, -32602)] * 3, (400, -32020), (200, -32601), (400, -32021)]
        assert responses[-1].error["data"] == {
            "requiredCapabilities": {"extensions": {EXTENSION: {}}}
        }
    response = await client.request("tasks/update", taskId=task_id, inputResponses={"q": 7})
    assert response.error["code"] == -32602
    assert (await client.request("tasks/get", taskId=task_id)).result["status"] == "working"


@pytest.mark.parametrize("offers_tasks", [True, False])
async def test_a_task_needs_the_extension_on_both_sides(mesh, asking, offers_tasks):
    bridge = await mesh.start_bridge(asking.service, tasks=offers_tasks)
    client = await open_task_client(bridge)

    capabilities = (await client.request("server/discover")).result["capabilities"]

    assert (EXTENSION in capabilities["extensions"]) == offers_tasks
    assert ("taskId" in (await client.call("u_write", NO_ROUNDS)).result) == offers_tasks
    error = (await client.request("tasks/get", taskId="unknown")).error
    assert error["code"] == (-32602 if offers_tasks else -32601)
    for protocol, declared in (("modern", CAPABILITIES), ("legacy", TASK_CAPABILITIES)):
        other_client = await open_capable_client(bridge, protocol, declared)
        assert (await other_client.call("u_write", NO_ROUNDS)).value == []


async def test_a_handshake_does_not_advertise_the_extension(bridge):
    client = await bridge.open_client("legacy")
    params = {"protocolVersion": client.version, "clientInfo": {"name": "raw", "version": "1"}}

    handshake = (await client.request("initialize", capabilities={}, **params)).result
    discovery = (await (await bridge.open_client()).request("server/discover")).result

    assert EXTENSION not in handshake["capabilities"]["extensions"]
    assert EXTENSION in discovery["capabilities"]["extensions"]


def start_stdio_server(processes, env):
    """Starts `tu serve`. Returns a function that sends it a request and returns the result."""
    process = processes.start(TU, "serve", env=env, stdin=subprocess.PIPE, stdout=subprocess.PIPE)
    client = CapableClient(None, "", "modern", TASK_CAPABILITIES)

    def send_request(method, **params):
        process.stdin.write(jsonio.encode(client.build_request(method, params)[0]) + b"\n")
        process.stdin.flush()
        return json.loads(process.stdout.readline())["result"]

    return send_request


@pytest.mark.slow
def test_tu_serve_offers_tasks_only_in_front_of_a_mesh(processes, tmp_path):
    upstream, is_released = processes.enter_context(build_upstream("a")), False
    link = {"type": "resource_link", "uri": "job://1", "name": "output"}

    @upstream.add_tool
    async def run_job():
        await wait_until_async(lambda: is_released)
        return Result({"content": [link]})

    config = write_file(tmp_path / "mesh.json", {"upstreams": [{"name": "a", "url": upstream.url}]})
    node = start_tu_up(processes, config, home=tmp_path / "node")
    env = {"TOOLUNIVERSE_MESH": node.address}
    embedded, first, second = [start_stdio_server(processes, each) for each in ({}, env, env)]
    assert EXTENSION not in embedded("server/discover")["capabilities"]["extensions"]
    assert EXTENSION in first("server/discover")["capabilities"]["extensions"]

    created = first("tools/call", name="execute_tool", arguments={"tool_name": "a_run_job"})
    is_released = True

    result = wait_until(lambda: second("tasks/get", taskId=created["taskId"]).get("result"))
    assert result["content"] == [link]


async def test_a_tasks_link_is_readable_after_a_restart(mesh, bridge, asking):
    link = {"type": "resource_link", "uri": "job://1", "name": "output"}
    asking.finish = finish_with(Success(McpResult(jsonio.encode({"content": [link]}))))
    token = mesh.create_key("alice", allow=("u_write",))
    client = await open_task_client(bridge, token=token)
    task_id = (await client.call("u_write", NO_ROUNDS)).result["taskId"]
    await wait_for_task(client, task_id)
    # Another invoker on the same task store has none of the first one's routes.
    restarted = AskingMesh()
    restarted.service.tasks = asking.service.tasks
    bridge = await mesh.start_bridge(restarted.service, tasks=True)
    client = await open_task_client(bridge, token=token)
    assert (await client.request("resources/read", uri="job://1")).error["code"] == -32602

    await client.request("tasks/get", taskId=task_id)

    assert "inputRequests" in (await client.request("resources/read", uri="job://1")).result
