"""Tasks whose invoker stops or is partitioned, or whose store fails or loses writes."""

import asyncio
import contextlib
import shutil
import sqlite3

import pytest

from invoker_service import state
from invoker_service.detached.owned_task import MAX_INTERRUPTIONS
from invoker_service.detached.task_record import decode_record
from invoker_service.state import local_tasks
from mesh_core.errors import NotFoundError
from mesh_core.model.outcome import Reason
from mesh_core.model.task import TaskState
from tests.support.records import build_key_record
from tests.support.task_mesh import LEASE_SECONDS
from tests.support.waiting import wait_until_async

pytestmark = pytest.mark.slow


async def wait_for_record(node, task_id, condition):
    async def is_matching():
        data = await node.connection.read_record(task_id)
        return data and condition(decode_record(data))

    await wait_until_async(is_matching)


def list_failures(node):
    return node.service.get_status_snapshot(node.get_principal()).recent_failures


async def test_recovery_uses_the_principals_current_rights(mesh):
    await mesh.apply(build_key_record("eve"))
    owner = await mesh.start_node()
    await owner.start_blocked("serial", "running")
    ids = {name: await owner.submit("serial", name, caller=name) for name in ("ann", "bob", "eve")}
    await owner.simulate_crash()
    await mesh.apply(
        build_key_record("bob", deny=["serial"]), build_key_record("eve", revoked=True)
    )
    successor = await mesh.start_node()
    assert await successor.wait_for_result(ids["ann"]) == "ann"
    assert await successor.wait_for_result(ids["bob"], "bob") is Reason.FORBIDDEN
    await wait_for_record(successor, ids["eve"], lambda record: record.state is TaskState.FAILED)
    assert mesh.upstream.run_counts == {"running": 1, "ann": 1}


async def test_a_task_that_only_met_a_refused_connection_runs_once_its_upstream_starts(mesh):
    owner = await mesh.start_node()
    await owner.wait_for_result(await owner.submit("write", "first"))
    await mesh.upstream.stop()
    task_id = await owner.submit("write", "a")
    await wait_for_record(owner, task_id, lambda record: not record.may_have_run)
    await owner.simulate_crash()
    successor = await mesh.start_node()
    await wait_until_async(lambda: list_failures(successor))
    await mesh.upstream.start()
    assert await successor.wait_for_result(task_id) == "a"


@pytest.mark.parametrize("is_handshake_finished", [False, True])
async def test_a_task_is_unsent_until_its_handshake_has_finished(mesh, is_handshake_finished):
    owner, upstream = await mesh.start_node(), mesh.upstream
    await owner.service.discover()
    started, finished = asyncio.Event(), asyncio.Event()
    build_handshake_result = upstream.build_handshake_result

    async def block_handshake():
        started.set()
        await finished.wait()
        return await build_handshake_result()

    upstream.build_handshake_result = block_handshake
    task_id = await owner.submit("write", "a", should_block=is_handshake_finished)
    await started.wait()
    # Shorter than `handshake_timeout`, whose expiry would also mark the task as unsent.
    async with asyncio.timeout(20):
        await wait_for_record(owner, task_id, lambda record: not record.may_have_run)
    if is_handshake_finished:
        finished.set()
        await wait_until_async(lambda: upstream.run_counts)
    await owner.simulate_crash()
    finished.set()
    result = await (await mesh.start_node()).wait_for_result(task_id)
    assert result == (Reason.OUTCOME_UNKNOWN if is_handshake_finished else "a")
    assert upstream.run_counts == {"a": 1}


async def test_a_repeatable_task_runs_a_bounded_number_of_times(mesh):
    node = await mesh.start_node()
    task_id = await node.submit("read", "a", should_block=True)
    for run_count in range(1, MAX_INTERRUPTIONS + 1):
        await wait_until_async(lambda count=run_count: mesh.upstream.run_counts["a"] == count)
        node.shutdown.abort()
        await node.shutdown.drain()
        node = await mesh.start_node()
    assert await node.wait_for_result(task_id) is Reason.OUTCOME_UNKNOWN
    assert mesh.upstream.run_counts["a"] == MAX_INTERRUPTIONS


async def test_a_drain_hands_over_unsent_tasks_and_finishes_the_others(any_mesh, monkeypatch):
    monkeypatch.setattr(state, "OWNER_TIMEOUT_SECONDS", 0.1)
    owner, successor = await any_mesh.start_node(), await any_mesh.start_node()
    running_id = await owner.start_blocked("serial", "running")
    queued_id = await owner.submit("serial", "queued")
    keyed_id = await owner.submit("serial", "keyed", idempotency_key="key")
    await wait_for_record(owner, keyed_id, lambda record: record.owns_idempotency_key)
    waiter = asyncio.create_task(owner.get_task(running_id, wait=60))
    drain = asyncio.create_task(owner.shutdown.drain())
    assert (await asyncio.wait_for(waiter, 20)).state is TaskState.WORKING
    late_id = await owner.submit("serial", "late")
    results = [await successor.wait_for_result(each) for each in (queued_id, keyed_id, late_id)]
    assert results == ["queued", "keyed", "late"]
    assert not drain.done()
    any_mesh.upstream.is_released = True
    await drain
    assert await successor.wait_for_result(running_id) == "running"
    assert set(any_mesh.upstream.run_counts.values()) == {1}


async def test_an_upstreams_task_is_handed_over_and_runs_again_only_if_repeatable(mesh):
    owner, upstream = await mesh.start_node(), mesh.upstream
    tools = {"kept": "job", "lost": "job", "repeated": "repeatable_job"}
    ids = [await owner.submit(tool, name) for name, tool in tools.items()]
    for task_id in ids:
        await wait_for_record(owner, task_id, lambda record: record.upstream_task)
    await owner.shutdown.drain()
    await owner.close()
    upstream.job_names = {k: name for k, name in upstream.job_names.items() if name == "kept"}
    upstream.is_released, successor = True, await mesh.start_node()
    results = [await successor.wait_for_result(task_id) for task_id in ids]
    assert results == ["kept", Reason.OUTCOME_UNKNOWN, "repeated"]
    assert upstream.run_counts == {"kept": 1, "lost": 1, "repeated": 2}
    assert not upstream.get_requests("tasks/cancel")


async def test_a_recovered_task_keeps_its_key_while_its_upstream_starts(mesh, monkeypatch):
    monkeypatch.setattr(state, "OWNER_TIMEOUT_SECONDS", 0.1)
    owner = await mesh.start_node()
    task_id = await owner.submit("job", "a", idempotency_key="key")
    await wait_for_record(owner, task_id, lambda record: record.upstream_task)
    await owner.shutdown.drain()
    await owner.close()
    await mesh.upstream.stop()
    successor = await mesh.start_node()
    await wait_until_async(lambda: successor.runner.tasks)
    await mesh.upstream.start()
    mesh.upstream.is_released = True
    repeat_id = await successor.submit("job", "a", idempotency_key="key")
    assert await successor.wait_for_result(task_id) == "a"
    await successor.wait_for_result(repeat_id)
    assert mesh.upstream.run_counts == {"a": 1}


async def test_a_partitioned_owner_can_neither_send_nor_overwrite(any_mesh):
    owner, successor = await any_mesh.start_node(), await any_mesh.start_node()
    running_id = await owner.start_blocked("serial", "running")
    queued_id = await owner.submit("serial", "queued")
    owner.connection.is_broken = True
    assert await successor.wait_for_result(queued_id) == "queued"
    assert await successor.wait_for_result(running_id) is Reason.OUTCOME_UNKNOWN
    any_mesh.upstream.is_released = True
    await wait_until_async(lambda: list_failures(owner))
    owner.connection.is_broken = False
    await wait_until_async(lambda: not owner.runner.tasks)
    assert await successor.wait_for_result(running_id) is Reason.OUTCOME_UNKNOWN
    assert any_mesh.upstream.run_counts == {"running": 1, "queued": 1}


async def test_an_outage_longer_than_the_lease_loses_no_result(any_mesh):
    owner, other = await any_mesh.start_node(), await any_mesh.start_node()
    running_id = await owner.start_blocked("serial", "running")
    queued_id = await owner.submit("serial", "queued")
    owner.connection.is_broken = other.connection.is_broken = any_mesh.upstream.is_released = True
    assert (await owner.invoke("write", {"name": "refused"})).reason is Reason.UNAVAILABLE
    await asyncio.sleep(1.2 * LEASE_SECONDS)
    other.connection.is_broken = owner.connection.is_broken = False
    assert await other.wait_for_result(running_id) == "running"
    assert await other.wait_for_result(queued_id) == "queued"
    assert any_mesh.upstream.run_counts == {"running": 1, "queued": 1}


async def test_a_submission_that_was_stored_but_refused_never_runs(mesh):
    node = await mesh.start_node()

    async def wait_for_states(node, expected):
        async def has_states():
            tasks = await node.service.list_tasks(node.get_principal())
            return [task.state for task in tasks] == expected

        await wait_until_async(has_states)

    node.connection.loses_next_reply = True
    assert (await node.invoke("read", {"name": "a"})).reason is Reason.UNAVAILABLE
    await wait_for_states(node, [TaskState.CANCELLED])
    node.connection.loses_next_reply = True
    assert (await node.invoke("write", {"name": "b"})).reason is Reason.UNAVAILABLE
    await node.simulate_crash()
    await wait_for_states(await mesh.start_node(), [TaskState.FAILED, TaskState.CANCELLED])
    assert not mesh.upstream.calls


async def test_a_running_task_is_stored_again_after_redis_loses_it(redis_mesh):
    owner, other = await redis_mesh.start_node(), await redis_mesh.start_node()
    ended_id = await owner.submit("write", "ended")
    await owner.wait_for_result(ended_id)
    running_id = await owner.start_blocked("serial", "running")
    queued_id = await owner.submit("serial", "queued")
    redis_mesh.redis.execute("FLUSHALL")
    for task_id in running_id, queued_id:
        await wait_for_record(other, task_id, bool)
    redis_mesh.upstream.is_released = True
    assert await other.wait_for_result(running_id) == "running"
    assert await other.wait_for_result(queued_id) == "queued"
    with pytest.raises(NotFoundError):
        await other.wait_for_result(ended_id)
    assert set(redis_mesh.upstream.run_counts.values()) == {1}


@pytest.mark.parametrize("rollback", ["restart", "reload"])
async def test_a_redis_rollback_to_before_a_send_does_not_repeat_it(redis_mesh, rollback):
    redis_mesh.redis.stop()
    redis_mesh.redis._flags = ("--enable-debug-command", "yes")
    redis_mesh.redis.start()
    node = await redis_mesh.start_node()
    await node.start_blocked("serial", "running")
    queued_id = await node.submit("serial", "queued")
    await wait_for_record(node, queued_id, lambda record: not record.may_have_run)
    redis_mesh.redis.execute("SAVE")
    redis_mesh.upstream.is_released = True
    assert await node.wait_for_result(queued_id) == "queued"
    if rollback == "restart":
        # No process remains that has seen the lost writes.
        await node.simulate_crash()
        redis_mesh.redis.stop()
        redis_mesh.redis.start()
        node = await redis_mesh.start_node()
    else:
        redis_mesh.redis.execute("DEBUG", "RELOAD", "NOSAVE")
    assert await node.wait_for_result(queued_id) is Reason.OUTCOME_UNKNOWN
    assert redis_mesh.upstream.run_counts == {"running": 1, "queued": 1}


async def test_an_overwritten_sqlite_file_does_not_repeat_a_send(mesh, home):
    node = await mesh.start_node()
    await node.start_blocked("serial", "running")
    queued_id = await node.submit("serial", "queued")
    with (
        contextlib.closing(sqlite3.connect(home / "tasks.db", check_same_thread=False)) as original,
        contextlib.closing(sqlite3.connect(":memory:", check_same_thread=False)) as backup,
    ):
        original.backup(backup)
        mesh.upstream.is_released = True
        assert await node.wait_for_result(queued_id) == "queued"
        backup.backup(original)
    assert await node.wait_for_result(queued_id) is Reason.OUTCOME_UNKNOWN
    assert mesh.upstream.run_counts == {"running": 1, "queued": 1}


async def test_a_backup_restored_while_no_invoker_runs_does_not_repeat_a_send(
    mesh, home, monkeypatch
):
    node = await mesh.start_node()
    await node.start_blocked("serial", "running")
    queued_id = await node.submit("serial", "queued")
    await node.simulate_crash()
    shutil.copy2(home / "tasks.db", home / "backup.db")
    node = await mesh.start_node()
    assert await node.wait_for_result(queued_id) == "queued"
    await node.close()
    shutil.copy2(home / "backup.db", home / "tasks.db")
    # The backup is at least one lease old.
    monkeypatch.setattr(local_tasks, "_MAX_COMMIT_SECONDS", LEASE_SECONDS / 2)
    node = await mesh.start_node()
    assert await node.wait_for_result(queued_id) is Reason.OUTCOME_UNKNOWN
    assert mesh.upstream.run_counts == {"running": 1, "queued": 1}


async def test_tasks_never_fill_redis(redis_mesh, caplog):
    node, redis = await redis_mesh.start_node(), redis_mesh.redis
    redis.execute("CONFIG", "SET", "maxmemory", 8 << 20)
    task_id = await node.submit("large", arguments={"size": 10 << 20})
    await wait_until_async(lambda: "outcome is not stored yet" in caplog.text)
    assert (await node.get_task(task_id)).state is TaskState.WORKING
    redis.execute("CONFIG", "SET", "maxmemory", 64 << 20)
    assert len(await node.wait_for_result(task_id)) == 10 << 20
    await node.start_blocked("serial", "running")
    queued_id = await node.submit("serial", "queued")
    # Much larger than the connections' buffers, whose size varies.
    redis.execute("CONFIG", "SET", "maxmemory", 0)
    redis.execute("SETRANGE", "padding", 200 << 20, "x")
    used_bytes = redis.execute("INFO", "memory")["used_memory"]
    redis.execute("CONFIG", "SET", "maxmemory", int(used_bytes / 0.8))
    assert "maxmemory" in (await node.invoke("write", {"name": "a"})).message
    redis.execute("CONFIG", "SET", "maxmemory", int(used_bytes / 0.95))
    redis_mesh.upstream.is_released = True
    assert await node.wait_for_result(queued_id) is Reason.OVERLOADED
