import asyncio

from mesh_core.interfaces.keyed_calls import MAX_ORPHANS_PER_CALLER, KeyedCalls
from mesh_core.model.call import Call, Notice
from mesh_core.runtime.asyncio_tasks import cancel_tasks
from tests.support.records import build_caller
from tests.support.simulation import OK, use_fake_clock


@use_fake_clock
async def test_orphans_are_bounded_by_caller_and_by_idempotency_key():
    keyed_calls, finished, notices = KeyedCalls(), [], []

    async def invoke(call):
        await asyncio.sleep(10)
        call.listener(Notice("progress", {}))
        finished.append(call.principal.name)
        return OK

    keys = [("ann", str(n)) for n in range(MAX_ORPHANS_PER_CALLER + 5)] + [("bob", "0")] * 3
    options = {"listener": notices.append, "is_disconnected": lambda: True}
    calls = [Call("t", {}, build_caller(name), idempotency_key=k, **options) for name, k in keys]
    tasks = [asyncio.create_task(keyed_calls.run(invoke, call)) for call in calls]
    await asyncio.sleep(1)
    await cancel_tasks(tasks)
    await keyed_calls.wait_for_calls()
    assert finished.count("ann") == MAX_ORPHANS_PER_CALLER
    assert (finished.count("bob"), notices, keyed_calls.orphan_count) == (1, [], 0)
