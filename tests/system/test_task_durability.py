"""Tasks across `kill -9` and SIGTERM of real processes."""

import asyncio
import contextlib
import signal

import pytest
import yaml

from mesh_core.errors import UnavailableError
from mesh_core.model.call import Call
from mesh_core.model.input_requests import CallerInput, InputRequired
from mesh_core.model.outcome import Reason, Success
from mesh_core.model.principal import LOCAL
from mesh_core.model.task import TaskMode, TaskState
from mesh_core.rpc.invoker_client import InvokerClient
from tests.support.mesh import start_invoker, start_registry, start_tu_up
from tests.support.redis import RedisServer
from tests.support.task_mesh import LedgerUpstream, build_ledger_spec, summarize_task
from tests.support.telemetry import Scrape
from tests.support.waiting import wait_until_async

pytestmark = pytest.mark.slow

ELICITATION = CallerInput({"elicitation": {}})
ACCEPTANCE = {"action": "accept", "content": {"text": ""}}
# By the name in its arguments: a task's tool, idempotency key, result and number of executions.
CRASH_CASES = {
    "marker-sent": ("serial", "", Reason.OUTCOME_UNKNOWN, 1),
    "marker-sent-keyed": ("write", "1", Reason.OUTCOME_UNKNOWN, 1),
    "marker-repeatable": ("read", "", "marker-repeatable", 2),
    "marker-repeatable-keyed": ("read", "2", "marker-repeatable-keyed", 2),
    "marker-polled": ("job", "", "marker-polled", 1),
    "marker-polled-keyed": ("job", "3", "marker-polled-keyed", 1),
    "marker-unsent": ("serial", "", "marker-unsent", 1),
    "marker-unsent-keyed": ("serial", "4", "marker-unsent-keyed", 1),
}


@pytest.fixture
def upstream():
    with LedgerUpstream() as upstream:
        yield upstream


@pytest.fixture
def config_path(upstream, tmp_path):
    spec = {"name": "ledger", **build_ledger_spec(upstream)}
    (path := tmp_path / "mesh.yaml").write_text(yaml.safe_dump({"upstreams": [spec]}))
    return path


def connect(service):
    return contextlib.aclosing(ClosingClient(service.address))


class ClosingClient(InvokerClient):
    aclose = InvokerClient.close

    async def submit(self, tool, arguments, **options):
        call = Call(tool, arguments, LOCAL, task_mode=TaskMode.ALWAYS, **options)
        return (await self.invoke(call)).task.id

    async def wait_for_task(self, task_id, condition):
        async def get_matching_task():
            with contextlib.suppress(UnavailableError):
                return condition(task := await self.get_task(task_id, LOCAL, wait=0.1)) and task

        return await wait_until_async(get_matching_task, timeout=60)


async def submit_crash_cases(client, upstream):
    task_ids = {}
    for name, (tool, key, _, _) in CRASH_CASES.items():
        arguments = {"name": name, "should_block": True}
        task_ids[name] = await client.submit(tool, arguments, idempotency_key=key)
        if "unsent" not in name:
            await wait_until_async(lambda name=name: upstream.run_counts[name])
    # The message is from a poll, which follows the record of the upstream's task.
    await client.wait_for_task(task_ids["marker-polled-keyed"], lambda task: task.message)
    return task_ids


async def check_crash_cases(client, upstream, task_ids):
    upstream.is_released, results = True, {}
    for name, task_id in task_ids.items():
        task = await client.wait_for_task(task_id, lambda task: task.state.is_final)
        results[name] = summarize_task(task), upstream.run_counts[name]
    assert results == {name: case[2:] for name, case in CRASH_CASES.items()}
    assert not upstream.get_requests("tasks/cancel")
    for name, (tool, key, expected, run_count) in CRASH_CASES.items():
        if key:
            arguments = {"name": name, "should_block": True}
            outcome = await client.invoke(Call(tool, arguments, LOCAL, idempotency_key=key))
            assert isinstance(outcome, Success) == (expected == name)
            assert upstream.run_counts[name] == run_count


async def test_tasks_end_as_documented_after_kill_9_of_tu_up(processes, upstream, config_path):
    node = start_tu_up(processes, config_path, "--log-level=debug")
    async with connect(node) as client:
        ended_id = await client.submit("write", {"name": "marker-ended"})
        task_ids = await submit_crash_cases(client, upstream)
        assert Scrape.from_port(node.ops_port).get_total("tasks", state="working") == len(task_ids)
    node.stop(signal.SIGKILL)
    first_output = node.output
    async with connect(node.start()) as client:
        assert summarize_task(await client.get_task(ended_id, LOCAL)) == "marker-ended"
        await check_crash_cases(client, upstream, task_ids)
    scrape = Scrape.from_port(node.ops_port)
    assert scrape.get_total("task_events_total", event="recovered") == len(task_ids)
    assert "marker-" not in first_output + node.output + scrape.text


async def test_another_invoker_ends_the_tasks_of_a_killed_one(processes, upstream, config_path):
    registry, redis_url = start_registry(processes), RedisServer(processes).url
    owner, successor = (
        start_invoker(processes, registry, "--redis", redis_url, wait=False) for _ in range(2)
    )
    result = registry.run_tu("apply", config_path, env={"TOOLUNIVERSE_REGISTRY": registry.address})
    assert result.returncode == 0, result.stderr
    await wait_until_async(lambda: Scrape.from_port(owner.wait_ready().ops_port).get_total("tools"))
    async with connect(owner) as client:
        task_ids = await submit_crash_cases(client, upstream)
    owner.stop(signal.SIGKILL)
    async with connect(successor.wait_ready()) as client:
        await check_crash_cases(client, upstream, task_ids)


async def test_sigterm_waits_for_tasks_and_responses_that_can_finish(
    processes, upstream, config_path
):
    node = start_tu_up(processes, config_path)
    async with connect(node) as client:
        running_id = await client.submit("serial", {"name": "running", "should_block": True})
        await wait_until_async(lambda: upstream.run_counts)
        queued_id = await client.submit("serial", {"name": "queued"})
        asking_id = await client.submit("ask", {}, input=ELICITATION)
        await client.wait_for_task(asking_id, lambda task: task.state is TaskState.INPUT_REQUIRED)
        outcome = await client.invoke(Call("ask", {}, LOCAL, input=ELICITATION))
        node.process.send_signal(signal.SIGTERM)
        await wait_until_async(lambda: "Waiting for the responses" in node.output)
        while isinstance(outcome, InputRequired):
            responses = dict.fromkeys(outcome.requests, ACCEPTANCE)
            caller_input = CallerInput(ELICITATION.capabilities, outcome.state, responses)
            outcome = await client.invoke(Call("ask", {}, LOCAL, input=caller_input))
        assert isinstance(outcome, Success)
    await wait_until_async(lambda: "serial (1)" in node.output)
    upstream.is_released = True
    assert await asyncio.to_thread(node.process.wait) == 0
    assert upstream.run_counts == {"running": 1}
    async with connect(node.start()) as client:
        for task_id, expected in (running_id, "running"), (queued_id, "queued"):
            task = await client.wait_for_task(task_id, lambda task: task.state.is_final)
            assert summarize_task(task) == expected
        assert "waiting for input" in (await client.get_task(asking_id, LOCAL)).outcome.message
