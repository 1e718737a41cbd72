import asyncio

from mesh_core.interfaces.in_flight import InFlightCalls
from mesh_core.model.outcome import JsonResult, Reason, Success


async def test_abort_fails_only_the_calls_that_have_no_result():
    calls, result = InFlightCalls(), Success(JsonResult(b"1"))
    futures = [asyncio.Future(), asyncio.Future()]
    tasks = [asyncio.create_task(calls.run("t", lambda f: f, future)) for future in futures]
    await asyncio.sleep(0)

    futures[0].set_result(result)
    calls.abort()

    assert await tasks[0] is result
    assert (await tasks[1]).reason is Reason.OUTCOME_UNKNOWN
