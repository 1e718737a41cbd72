import asyncio

import pytest

from mesh_core.runtime.cancel_scope import CancelScope


async def wait_in_scope(*other_callbacks):
    with CancelScope() as scope:
        for callback in (scope, *other_callbacks):
            asyncio.get_running_loop().call_soon(callback)
        await asyncio.Future()
    return "exited"


async def test_scope_absorbs_its_own_cancellation():
    assert await wait_in_scope() == "exited"
    assert asyncio.current_task().cancelling() == 0


async def test_simultaneous_outer_cancellation_propagates():
    task = asyncio.create_task(wait_in_scope(lambda: task.cancel()))
    with pytest.raises(asyncio.CancelledError):
        await task


async def test_scope_works_during_the_cleanup_of_a_cancelled_task():
    async def run_with_cleanup():
        asyncio.current_task().cancel()
        try:
            await asyncio.Future()
        except asyncio.CancelledError:
            return await wait_in_scope()

    assert await asyncio.create_task(run_with_cleanup()) == "exited"
