import asyncio
import itertools
import threading
from contextlib import aclosing, closing

import pytest

from tests.support.sdk import add_tool, build_call, get_error_reason
from tests.support.waiting import wait_until, wait_until_async


def echo(self, arguments):
    return arguments["n"]


def generate_calls(name, read_indexes):
    for n in itertools.count():
        read_indexes.append(n)
        yield build_call(name, n=n)


@pytest.fixture
def hung_calls(universe):
    """Adds `hang`, which returns only for n=0, and lists its calls that are running."""
    running = set()

    async def hang(self, arguments):
        running.add(n := arguments["n"])
        try:
            await (asyncio.Event().wait() if n else wait_until_async(lambda: len(running) == 4))
        finally:
            running.discard(n)
        return n

    add_tool(universe, hang)
    return running


def test_results_are_yielded_in_completion_order(universe):
    first_call_may_end = threading.Event()
    add_tool(universe, lambda _, a: a["n"] or first_call_may_end.wait(30), name="wait")
    batch = universe.run_batch(build_call("wait", n=n) for n in range(2))
    assert next(batch) == (1, 1)
    first_call_may_end.set()
    assert list(batch) == [(0, True)]


@pytest.mark.parametrize("max_workers", [1, 4])
def test_an_endless_generator_is_read_only_as_workers_become_free(universe, max_workers):
    add_tool(universe, echo)
    read_indexes = []
    calls = generate_calls("echo", read_indexes)
    with closing(universe.run_batch(calls, max_workers=max_workers)) as batch:
        assert all(index == result for index, result in itertools.islice(batch, 50))
    assert len(read_indexes) == 49 + max_workers


def test_a_tool_at_its_limit_does_not_block_others_or_exhaust_the_generator(universe):
    release_event, read_indexes = threading.Event(), []
    add_tool(universe, lambda *_: release_event.wait(30), name="slow", batch_max_concurrency=1)
    add_tool(universe, echo)
    first_calls = [*[build_call("slow")] * 10, build_call("echo", n=10)]
    calls = itertools.chain(first_calls, generate_calls("slow", read_indexes))
    with closing(universe.run_batch(calls, max_workers=2)) as batch:
        assert next(batch) == (10, 10)
        release_event.set()
        assert next(batch) == (0, True)
    assert len(read_indexes) <= 1024


def test_leaving_the_loop_cancels_the_calls_in_flight(universe, hung_calls):
    for _ in universe.run_batch(generate_calls("hang", []), max_workers=4):
        assert hung_calls == {1, 2, 3}
        break
    wait_until(lambda: not hung_calls)


async def test_closing_an_async_iteration_cancels_the_calls_in_flight(universe, hung_calls):
    async with aclosing(universe.run_batch(generate_calls("hang", []), max_workers=4)) as batch:
        assert await anext(batch) == (0, 0)
        assert hung_calls == {1, 2, 3}
        with pytest.raises(TypeError, match="not both"):
            next(batch)
    await wait_until_async(lambda: not hung_calls)


async def test_both_kinds_of_iteration_work_inside_an_event_loop(universe):
    add_tool(universe, echo)
    calls, expected = [build_call("echo", n=n) for n in range(5)], {n: n for n in range(5)}
    assert dict(universe.run_batch(calls)) == expected
    assert {index: result async for index, result in universe.run_batch(calls)} == expected


def test_an_error_in_the_generator_is_raised_after_the_started_calls_end(universe):
    add_tool(universe, echo)

    def generate_then_fail():
        yield from (build_call("echo", n=n) for n in range(3))
        raise OSError("unreadable")

    results = {}
    with pytest.raises(OSError, match="unreadable"):
        results.update(universe.run_batch(generate_then_fail()))
    assert results == {0: 0, 1: 1, 2: 2}


def test_the_generator_may_reuse_its_dicts_and_call_tools(universe):
    add_tool(universe, echo)

    def generate_one_dict():
        call = build_call("echo")
        for n in range(20):
            call["arguments"]["n"] = universe.run(build_call("echo", n=n))
            yield call

    assert dict(universe.run_batch(generate_one_dict())) == {n: n for n in range(20)}


def test_an_invalid_call_fails_at_its_index(universe):
    add_tool(universe, echo)
    results = dict(universe.run_batch([7, build_call("missing"), build_call("echo", n=2)]))
    assert [get_error_reason(results[i]) for i in (0, 1)] == ["invalid_arguments", "unknown_tool"]
    assert results[2] == 2
    with pytest.raises(TypeError, match="iterable of calls, not dict"):
        universe.run_batch(build_call("echo", n=1))


@pytest.mark.parametrize("max_workers", [1, 4])
def test_a_batch_waits_for_a_rate_limit_beyond_max_wait(universe, max_workers):
    settings = {"rate_limit": {"per_second": 50, "burst": 1}, "max_wait": 0}
    add_tool(universe, echo, settings=settings)
    calls = [build_call("echo", n=n) for n in range(4)]
    assert universe.run(calls, max_workers=max_workers) == [0, 1, 2, 3]


def test_a_blocking_batch_waits_for_a_python_tools_open_breaker(universe):
    def fail_once(self, arguments):
        if arguments["n"] == 1:
            raise ConnectionError("refused")
        return arguments["n"]

    add_tool(universe, fail_once, settings={"breaker": {"failures": 1, "cooldown": 0.05}})
    first, failure, last = universe.run([build_call("fail_once", n=n) for n in range(3)])
    assert (first, get_error_reason(failure), last) == (0, "tool_error", 2)
