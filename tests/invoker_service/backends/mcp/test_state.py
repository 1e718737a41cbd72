"""A caller's state on an upstream is preserved by default, and its loss is reported."""

import asyncio
import os
import signal

import psutil
import pytest

from invoker_service.backends.mcp import session_pool
from invoker_service.state.redis import create_redis_stores
from mesh_core.errors import ConfigError
from mesh_core.model.outcome import Failure, Reason
from mesh_core.model.policy import Policy
from mesh_core.model.result_values import to_plain_value
from tests.support.invoker_client import InvokerHarness
from tests.support.records import build_caller
from tests.support.redis import RedisServer
from tests.support.upstream import build_upstream_command
from tests.support.waiting import wait_until_async

ALICE, BOB, CAROL = build_caller("alice"), build_caller("bob"), build_caller("carol")


async def count_calls(invoker, principal=ALICE):
    """Returns the session's call count, and whether the outcome reports a reset."""
    outcome = await invoker.call("count", principal=principal)
    return to_plain_value(outcome.result), any("lost the state" in w for w in outcome.warnings)


async def get_pid(invoker, principal=ALICE):
    return (await invoker.call_for_value("whoami", principal=principal))["pid"]


async def test_by_default_only_an_unused_subprocess_is_stopped(invoker, monkeypatch):
    monkeypatch.setattr(session_pool, "DEFAULT_IDLE_TIMEOUT_SECONDS", 0.05)
    await invoker.add_upstream(build_upstream_command())
    (listing_process,) = [p for p in psutil.Process().children() if "upstream" in str(p.cmdline())]
    assert await count_calls(invoker) == (1, False)

    await wait_until_async(lambda: not listing_process.is_running())
    await asyncio.sleep(0.2)

    assert await count_calls(invoker) == (2, False)


@pytest.mark.parametrize("cause", ["crash", "idle_timeout", "config change"])
async def test_the_next_call_after_a_reset_reports_it_once(invoker, cause):
    await invoker.add_upstream(
        build_upstream_command(), idle_timeout=1 if cause == "idle_timeout" else None
    )
    pid = await get_pid(invoker)

    if cause == "crash":
        os.kill(pid, signal.SIGKILL)
    elif cause == "config change":
        invoker.declare_upstream(build_upstream_command(), env={"MODE": "other"})
    await wait_until_async(lambda: not psutil.pid_exists(pid))

    assert await count_calls(invoker) == (1, True)
    assert await count_calls(invoker) == (2, False)
    assert await count_calls(invoker, BOB) == (1, False)


async def test_each_caller_of_a_shared_session_is_notified_of_its_reset(invoker, handshake_server):
    await invoker.add_upstream(handshake_server.url, shared=True)
    await count_calls(invoker, ALICE), await count_calls(invoker, BOB)

    handshake_server.sessions.clear()

    assert [await count_calls(invoker, principal) for principal in (ALICE, BOB, CAROL, ALICE)] == [
        (1, True),
        (2, True),
        (3, False),
        (4, False),
    ]


async def test_stateful_upstream_rejects_calls_made_before_a_reset_is_reported(
    invoker, handshake_server
):
    await invoker.add_upstream(handshake_server.url, stateful=True, policy=Policy(repeatable=True))
    await count_calls(invoker)
    handshake_server.sessions.clear()

    failures = await asyncio.gather(*(invoker.call("count", principal=ALICE) for _ in range(5)))

    for failure in failures:
        assert "This call was not sent" in failure.message
        assert failure.to_dict()["error_details"]["retriable"] is False
    assert len(handshake_server.calls) == 1
    assert await count_calls(invoker) == (1, False)


async def test_reconnecting_to_a_server_without_sessions_reports_nothing(invoker, stateless_server):
    await invoker.add_upstream(stateless_server.url)
    await count_calls(invoker)

    invoker.declare_upstream(stateless_server.url, headers={"X-Version": "2"})

    assert await count_calls(invoker) == (2, False)
    assert stateless_server.handshakes == 3


async def test_the_subprocess_limit_stops_the_least_recently_used_idle_one(monkeypatch):
    monkeypatch.setenv("TOOLUNIVERSE_MAX_SUBPROCESSES", "2")
    invoker = InvokerHarness()
    try:
        await invoker.add_upstream(build_upstream_command())
        alice_pid, bob_pid = await get_pid(invoker, ALICE), await get_pid(invoker, BOB)
        await count_calls(invoker, ALICE)

        await count_calls(invoker, CAROL)

        await wait_until_async(lambda: not psutil.pid_exists(bob_pid))
        assert await get_pid(invoker, ALICE) == alice_pid
        pending_calls = [
            asyncio.create_task(
                invoker.call("sleep", {"seconds": 60}, principal=principal), eager_start=True
            )
            for principal in (ALICE, CAROL)
        ]
        outcome = await invoker.call("count", principal=BOB)
        assert isinstance(outcome, Failure) and outcome.reason is Reason.OVERLOADED
        for task in pending_calls:
            task.cancel()
        await asyncio.wait(pending_calls)
        assert await count_calls(invoker, BOB) == (1, True)
    finally:
        await invoker.service.close()


async def test_the_subprocess_limit_stops_an_unused_one_first(monkeypatch):
    monkeypatch.setenv("TOOLUNIVERSE_MAX_SUBPROCESSES", "2")
    invoker = InvokerHarness()
    try:
        await invoker.add_upstream(build_upstream_command())
        await count_calls(invoker, ALICE)
        await invoker.service.discover(["up"])

        await count_calls(invoker, BOB)

        assert await count_calls(invoker, ALICE) == (2, False)
    finally:
        await invoker.service.close()


def test_invalid_subprocess_limit_is_rejected(monkeypatch):
    monkeypatch.setenv("TOOLUNIVERSE_MAX_SUBPROCESSES", "none")

    with pytest.raises(ConfigError, match="TOOLUNIVERSE_MAX_SUBPROCESSES must be"):
        InvokerHarness()


@pytest.mark.parametrize("stateful", [False, True])
async def test_invoker_detects_through_redis_that_another_invoker_had_the_session(
    processes, handshake_server, stateful
):
    url = RedisServer(processes).url
    first_invoker, second_invoker = (
        InvokerHarness(stores=create_redis_stores(url)),
        InvokerHarness(stores=create_redis_stores(url)),
    )
    for invoker in (first_invoker, second_invoker):
        await invoker.add_upstream(handshake_server.url, stateful=stateful)
    await count_calls(first_invoker)
    await first_invoker.service.close()

    outcome = await second_invoker.call("count", principal=ALICE)
    next_result, new_caller_result = (
        await count_calls(second_invoker),
        await count_calls(second_invoker, BOB),
    )
    await second_invoker.service.close()

    assert "has lost the state" in (outcome.message if stateful else outcome.warnings[0])
    assert (next_result, new_caller_result) == ((1 if stateful else 2, False), (1, False))
