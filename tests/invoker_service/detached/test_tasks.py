"""Submitting, reading, answering and cancelling tasks, on two invokers that share a store."""

import asyncio
import time

import pytest
from msgspec.structs import replace

from invoker_service.detached import held_calls, task_hooks, task_limits, task_record, task_runner
from invoker_service.state.tasks import TaskLimits, TaskUsage
from mesh_core.errors import NotFoundError, UnavailableError
from mesh_core.model.call import Call
from mesh_core.model.input_requests import CallerInput
from mesh_core.model.outcome import Failure, Fault, Reason, Success
from mesh_core.model.principal import LOCAL
from mesh_core.model.task import TaskCreated, TaskMode, TaskState
from tests.support.records import build_key_record
from tests.support.task_mesh import summarize_task
from tests.support.waiting import wait_until_async

ELICITATION = CallerInput({"elicitation": {}})
UNLIMITED = TaskUsage(10**6, 10**6, 10**12)


def build_response(text):
    return {"action": "accept", "content": {"text": text}}


def set_limits(monkeypatch, limits):
    for module in task_limits, task_runner:
        monkeypatch.setattr(module, "SUBMISSION_LIMITS", limits)


async def test_a_task_without_a_mesh_is_refused_with_the_command_that_starts_one(invoker):
    failure = await invoker.service.invoke(Call("any", {}, LOCAL, task_mode=TaskMode.ALWAYS))
    assert "`tu up`" in failure.text
    with pytest.raises(NotFoundError, match="`tu up`"):
        await invoker.service.list_tasks(LOCAL)


async def test_a_rejected_call_creates_no_task(mesh):
    await mesh.apply(build_key_record("bob", deny=["write"]))
    node = await mesh.start_node()
    assert (await node.invoke("missing", {})).reason is Reason.UNKNOWN_TOOL
    assert (await node.invoke("write", {"name": "a"}, "bob")).reason is Reason.FORBIDDEN
    for arguments in {}, b"[", b"[]":
        assert (await node.invoke("write", arguments)).reason is Reason.INVALID_ARGUMENTS
    assert node.connection.write_count == 0
    assert not mesh.upstream.calls


async def test_any_invoker_serves_a_task_to_its_principal_only(any_mesh):
    owner, other = await any_mesh.start_node(), await any_mesh.start_node()
    first_id, second_id = await owner.submit("write", "a"), await owner.start_blocked("write", "b")
    assert await other.wait_for_result(first_id) == "a"
    messages = set()
    for name, task_id in ("bob", second_id), ("root", second_id), ("ann", "0" * 32), ("ann", "\0"):
        principal, service = other.get_principal(name), other.service
        for request in (
            service.get_task(task_id, principal),
            service.update_task(task_id, {}, principal),
            service.cancel_task(task_id, principal),
        ):
            with pytest.raises(NotFoundError) as error:
                await request
            messages.add(str(error.value))
    assert len(messages) == 1
    assert await other.service.list_tasks(other.get_principal("root")) == []
    listed = await other.service.list_tasks(other.get_principal())
    assert [(task.id, task.state, task.outcome) for task in listed] == [
        (second_id, TaskState.WORKING, None),
        (first_id, TaskState.SUCCEEDED, None),
    ]
    assert listed[1].expires_at == pytest.approx(time.time() + 24 * 3600, abs=60)
    waiter = asyncio.create_task(other.get_task(second_id, wait=60))
    await other.wait_for_task(second_id, lambda task: task.message)
    any_mesh.upstream.is_released = True
    assert summarize_task(await asyncio.wait_for(waiter, 20)) == "b"


async def test_a_cancellation_reaches_the_invoker_that_runs_the_task(any_mesh):
    owner, other = await any_mesh.start_node(), await any_mesh.start_node()
    running_id = await owner.start_blocked("serial", "running")
    queued_id = await owner.submit("serial", "queued")
    for task_id in queued_id, running_id, running_id:
        await other.service.cancel_task(task_id, other.get_principal())
    await wait_until_async(lambda: not (any_mesh.upstream.running or owner.runner.tasks))
    assert [await owner.wait_for_result(each) for each in (running_id, queued_id)] == [
        "cancelled"
    ] * 2
    assert any_mesh.upstream.run_counts == {"running": 1}


async def test_input_is_answered_in_parts_through_another_invoker_with_unique_keys(any_mesh):
    owner, other = await any_mesh.start_node(), await any_mesh.start_node()
    task_id, principal = await owner.submit("ask", input=ELICITATION), other.get_principal()
    task = await other.get_task(task_id, wait=30)
    assert task.state is TaskState.INPUT_REQUIRED
    first_key, second_key = task.input_requests
    responses = {first_key: build_response("1"), "unknown": {}}
    await other.service.update_task(task_id, responses, principal)
    assert list((await other.get_task(task_id)).input_requests) == [second_key]
    responses = {first_key: build_response("repeated"), second_key: build_response("2")}
    await other.service.update_task(task_id, responses, principal)
    (third_key,) = (await other.get_task(task_id, wait=30)).input_requests
    assert third_key not in (first_key, second_key)
    await other.service.update_task(task_id, responses, principal)
    await other.service.update_task(task_id, {third_key: build_response("3")}, principal)
    assert await other.wait_for_result(task_id) == "1 2 3"


@pytest.mark.slow
async def test_an_unanswered_round_expires(mesh):
    await mesh.set_policy(input_timeout=0.05)
    node = await mesh.start_node()
    task_id = await node.submit("ask", input=ELICITATION)
    assert await node.wait_for_result(task_id) is Reason.DEADLINE_EXCEEDED
    assert (await node.get_task(task_id)).input_requests == {}


async def test_a_drain_ends_the_calls_that_wait_for_input(mesh):
    node = await mesh.start_node()
    service, options = node.service, {"mode": TaskMode.NEVER}
    state = (await node.invoke("ask", {}, input=ELICITATION, **options)).state
    attached_input = CallerInput(ELICITATION.capabilities, state)
    attached = asyncio.create_task(
        node.invoke("ask", {}, input=attached_input, **options), eager_start=True
    )
    assert service.held_calls.is_waiting_for_input()
    await service.held_calls.drain()
    assert await attached == held_calls.STOPPED_FAILURE
    assert await node.invoke("ask", {}, input=ELICITATION, **options) == held_calls.STOPPED_FAILURE


@pytest.mark.slow
async def test_a_callers_deadline_bounds_its_task(mesh):
    node = await mesh.start_node()
    await node.service.discover()
    task_id = await node.submit("write", "a", should_block=True, deadline=time.monotonic() + 0.1)
    assert await node.wait_for_result(task_id) is Reason.DEADLINE_EXCEEDED


@pytest.mark.slow
async def test_progress_messages_are_written_at_a_bounded_rate(mesh):
    node, started_at = await mesh.start_node(), time.monotonic()
    task_id = await node.start_blocked("write", "a")
    await node.wait_for_task(task_id, lambda task: int(task.message or 0) > 20)
    assert node.connection.write_count <= 5 + time.monotonic() - started_at


async def test_a_slow_call_becomes_a_task_unless_the_store_is_down_or_full(mesh, monkeypatch):
    monkeypatch.setattr(held_calls, "TASK_THRESHOLD_SECONDS", 0.01)
    node, options = await mesh.start_node(), {"mode": TaskMode.IF_SLOW, "should_block": True}
    task_id = await node.submit("write", "adopted", **options)

    def start_call(name):
        arguments = {"name": name, "should_block": True}
        call = node.invoke("write", arguments, mode=TaskMode.IF_SLOW, listener=notices.append)
        return asyncio.create_task(call)

    limits = TaskLimits(UNLIMITED._replace(task_count=1), UNLIMITED)
    monkeypatch.setattr(task_runner, "ADOPTION_LIMITS", limits)
    calls = []
    for name in "full", "down":
        notices, node.connection.is_broken = [], name == "down"
        calls.append(start_call(name))
        await wait_until_async(lambda notices=notices: len(notices) > 3)
    node.connection.is_broken, mesh.upstream.is_released = False, True
    assert [type(await call) for call in calls] == [Success, Success]
    assert await node.wait_for_result(task_id) == "adopted"
    assert mesh.upstream.run_counts == {"adopted": 1, "full": 1, "down": 1}
    await wait_until_async(lambda: node.runner._lease.is_store_up)
    assert await node.wait_for_result(await node.submit("write", "submitted")) == "submitted"


async def test_each_limit_refuses_a_task_and_names_itself(any_mesh, monkeypatch):
    node = await any_mesh.start_node()
    task_id = await node.start_blocked("write", "a")
    cases = {
        "1 unfinished tasks": UNLIMITED._replace(unfinished_count=1),
        "1 stored tasks": UNLIMITED._replace(task_count=1),
        "1 MiB": UNLIMITED._replace(byte_count=1 << 20),
    }
    arguments = {"name": "x" * (1 << 20)}
    for text, usage in cases.items():
        set_limits(monkeypatch, TaskLimits(usage, UNLIMITED))
        failure = await node.invoke("write", arguments)
        assert failure.reason is Reason.OVERLOADED
        assert f"This caller has reached its limit of {text}" in failure.message
        set_limits(monkeypatch, TaskLimits(UNLIMITED, usage))
        failure = await node.invoke("write", arguments, "bob")
        assert f"The mesh has reached its limit of {text}" in failure.message
    assert len(any_mesh.upstream.calls) == 1
    set_limits(monkeypatch, TaskLimits(cases["1 unfinished tasks"], UNLIMITED))
    await node.submit("write", "b", caller="bob")
    await node.service.cancel_task(task_id, node.get_principal())
    await node.submit("write", "c")


@pytest.mark.slow
async def test_an_expired_task_is_deleted_and_frees_its_space(any_mesh, monkeypatch):
    monkeypatch.setattr(task_record, "TASK_RETENTION_SECONDS", 0)
    set_limits(monkeypatch, TaskLimits(*[TaskUsage(1, 1, 3000)] * 2))
    node = await any_mesh.start_node()
    for _ in range(2):
        task_id = await node.submit("large", arguments={"size": 2900})

        async def is_deleted(task_id=task_id):
            return not await node.connection.read_record(task_id)

        await wait_until_async(is_deleted)
        assert await node.connection.read_payload(task_id) == b""


@pytest.mark.slow
async def test_a_full_store_keeps_the_results_of_sent_tasks_and_sends_no_other(
    any_mesh, monkeypatch
):
    limits = TaskLimits(UNLIMITED._replace(byte_count=1 << 20), UNLIMITED)
    monkeypatch.setattr(task_hooks, "SEND_LIMITS", limits)
    node, arguments = await any_mesh.start_node(), {"size": (3 << 20) + 5}
    running_id = await node.start_blocked("serial", "running")
    queued_ids = [await node.submit("serial", "queued", idempotency_key=key) for key in ("", "key")]
    text = await node.wait_for_result(await node.submit("large", arguments=arguments))
    assert text == await any_mesh.upstream._return_text(**arguments)
    any_mesh.upstream.is_released = True
    assert await node.wait_for_result(running_id) == "running"
    for task_id in queued_ids:
        assert await node.wait_for_result(task_id) is Reason.OVERLOADED
        assert "The call was not sent." in (await node.get_task(task_id)).outcome.message
    assert any_mesh.upstream.run_counts == {"running": 1}


async def test_a_failure_that_messagepack_cannot_represent_is_stored(mesh):
    node = await mesh.start_node()
    failure = Failure(Reason.TOOL_ERROR, "No file \udcff.", Fault.ANSWERED, details={"n": 10**30})

    async def return_failure(*_):
        return failure

    node.service._executor.run = return_failure
    task_id = await node.submit("write", "a")
    outcome = (await node.get_task(task_id, wait=30)).outcome
    assert outcome == replace(failure, message="No file \ufffd.")


@pytest.mark.slow
async def test_invokers_with_separate_files_never_deny_each_others_tasks(
    mesh, monkeypatch, tmp_path
):
    first = await mesh.start_node()
    task_id = await first.submit("write", "a")
    assert await first.wait_for_result(task_id) == "a"
    monkeypatch.setenv("TOOLUNIVERSE_HOME", str(tmp_path / "other"))
    await first.close()
    second = await mesh.start_node()
    with pytest.raises(UnavailableError, match="--redis"):
        await second.get_task(task_id)
    with pytest.raises(UnavailableError, match="--redis"):
        await second.service.list_tasks(second.get_principal())
    assert not isinstance(await second.invoke("write", {"name": "b"}), TaskCreated)
