"""Subprocesses that freeze, crash or cannot start."""

import asyncio
import os
import shlex
import signal
import time
from collections import Counter

import pytest

# Otherwise the first failure imports it, which blocks the loop and distorts the timing.
import invoker_service.policies.breaker_states  # noqa: F401
from mesh_core.model.outcome import Reason, Success
from mesh_core.model.policy import Policy
from tests.support.open_loop import run_open_loop
from tests.support.processes import find_free_port
from tests.support.subprocesses import has_exited
from tests.support.upstream import build_upstream_command
from tests.support.waiting import wait_until_async

SCRIPT = """
import signal, time
signal.signal(signal.SIGTERM, signal.SIG_IGN)

async def run(name: str, seconds: float = 0, action: str = "sleep"):
    with open(LOG_PATH, "a") as log:
        log.write(name + "\\n")
    if action == "block":
        time.sleep(seconds)
    else:
        await asyncio.sleep(seconds)
    if action == "crash" or os.path.exists(LOG_PATH + ".crash"):
        print("invalid pointer", file=sys.stderr, flush=True)
        os._exit(3)
    return os.getpid()

upstream.add_tool(run, name="read", idempotent=True)
upstream.add_tool(run, name="write")
"""
# Also the time for which a server may be silent.
HANDSHAKE_TIMEOUT = 4


class Server:
    """A subprocess with a repeatable tool `read` and an unrepeatable tool `write`."""

    def __init__(self, invoker, directory):
        self._invoker, self._script = invoker, directory / "script.py"
        self.log = directory / "runs"
        self.log.touch()

    def build_command(self, *flags, code=""):
        self._script.write_text(f"LOG_PATH = {str(self.log)!r}\n{SCRIPT}\n{code}")
        return build_upstream_command("--script", self._script, *flags)

    async def start(self, *flags, code="", **fields):
        await self._invoker.add_upstream(self.build_command(*flags, code=code), **fields)
        return await self.get_pid()

    def get_pid(self):
        return self._invoker.call_for_value("read", {"name": "pid"})

    def call(self, tool, name, seconds=0, action="sleep", timeout=30):
        arguments = {"name": name, "seconds": seconds, "action": action}
        return asyncio.create_task(self._invoker.call(tool, arguments, timeout=timeout))

    @property
    def run_counts(self):
        return Counter(self.log.read_text().split())


@pytest.fixture
def server(invoker, tmp_path):
    return Server(invoker, tmp_path)


def get_failures(outcomes):
    return [outcome for outcome in outcomes if not isinstance(outcome, Success)]


@pytest.mark.slow
@pytest.mark.parametrize("protocol", ["modern", "legacy"])
@pytest.mark.parametrize("cause", ["sigstop", "blocked-loop"])
async def test_frozen_subprocess_is_replaced_while_calls_keep_arriving(server, cause, protocol):
    pid = await server.start("--protocol", protocol, handshake_timeout=HANDSHAKE_TIMEOUT)
    if cause == "sigstop":
        os.kill(pid, signal.SIGSTOP)
    first_call = server.call("write", "first", 600, "block", timeout=1)
    await asyncio.sleep(0.7)
    late_write = server.call("write", "late")

    outcomes = await run_open_loop(
        lambda index: server.call("read", f"r{index}", timeout=1), rate=5, seconds=11
    )

    assert has_exited(pid) and not get_failures(outcomes[-5:])
    assert "may have run" in (await first_call).text
    assert "still queued" in outcomes[0].message
    assert isinstance(await late_write, Success)
    assert server.run_counts["late"] == 1
    assert server.run_counts["first"] == (cause == "blocked-loop")


@pytest.mark.slow
async def test_frozen_subprocess_is_replaced_within_45_seconds_by_default(server):
    pid = await server.start()
    os.kill(pid, signal.SIGSTOP)
    call = server.call("read", "cancelled")
    await asyncio.sleep(3)

    call.cancel()

    await wait_until_async(lambda: has_exited(pid), timeout=42)
    assert await server.get_pid() != pid


@pytest.mark.slow
async def test_stalled_sse_stream_is_replaced(server, invoker, processes):
    port = find_free_port()
    code = """
@upstream.add_tool
async def stall():
    async def discard(message): ...
    for stream, _ in upstream._http._streams.values():
        stream.send = discard
    await hang()
"""
    command = server.build_command("--protocol", "legacy", "--port", port, code=code)
    process = processes.start(*command).wait_for_port(port)
    await invoker.add_upstream(f"http://127.0.0.1:{port}/sse", handshake_timeout=2)

    await invoker.call("stall", timeout=1)

    assert isinstance(await server.call("write", "late"), Success)
    assert server.run_counts["late"] == 1
    process.kill()


@pytest.mark.slow
@pytest.mark.parametrize("is_live_call_first", [True, False])
async def test_subprocess_that_blocks_on_a_live_call_is_not_replaced(server, is_live_call_first):
    pid = await server.start(handshake_timeout=HANDSHAKE_TIMEOUT)
    if not is_live_call_first:
        server.call("read", "abandoned", 600, timeout=2)
        await asyncio.sleep(1)
    live_call = server.call("write", "live", 2 * HANDSHAKE_TIMEOUT, "block")
    await asyncio.sleep(0.1)

    await run_open_loop(
        lambda index: server.call("read", f"r{index}", timeout=1), rate=2, seconds=6
    )

    assert isinstance(await live_call, Success)
    assert await server.get_pid() == pid


@pytest.mark.slow
async def test_subprocess_that_ignores_ping_is_not_replaced(server):
    code = "upstream.handlers['ping'] = lambda params: hang()"
    pid = await server.start("--protocol", "legacy", code=code, handshake_timeout=HANDSHAKE_TIMEOUT)

    await server.call("read", "abandoned", 600, timeout=0.2)
    await asyncio.sleep(HANDSHAKE_TIMEOUT + 2)

    assert await server.get_pid() == pid


@pytest.mark.slow
async def test_supervision_can_be_disabled(server):
    policy = Policy(retries=3)
    await server.start(supervision=False, policy=policy, handshake_timeout=HANDSHAKE_TIMEOUT)
    await server.call("read", "bad", action="crash")
    assert server.run_counts["bad"] == 4

    pid = await server.get_pid()
    await server.call("read", "abandoned", HANDSHAKE_TIMEOUT + 4, "block", timeout=0.2)

    assert await server.get_pid() == pid


async def test_call_that_crashed_the_subprocess_twice_is_not_sent_again(server):
    await server.start()

    failure = await server.call("read", "bad", action="crash")
    await server.get_pid()
    later_failure = await server.call("read", "bad", action="crash")

    assert server.run_counts["bad"] == 2
    for each in (failure, later_failure):
        assert (each.reason, each.retriable) == (Reason.UNAVAILABLE, False)
        assert "crashed upstream 'up' 2 times: its process exited with status 3" in each.message
        assert "invalid pointer" in each.message
    assert 0 < later_failure.retry_after <= 30


@pytest.mark.slow
@pytest.mark.parametrize(
    ("crash_delay", "latency", "are_arguments_identical"),
    [(0, 0.05, True), (0, 1, False), (0.5, 0.3, False), (2, 0.5, False)],
)
async def test_periodic_crashes_fail_no_valid_call(
    server, crash_delay, latency, are_arguments_identical
):
    await server.start()

    def send_bad_call(index):
        return server.call(
            "read", f"bad{0 if are_arguments_identical else index}", crash_delay, "crash"
        )

    valid_outcomes, bad_outcomes = await asyncio.gather(
        run_open_loop(
            lambda index: server.call("read", f"r{index}", latency, timeout=15), rate=5, seconds=25
        ),
        run_open_loop(send_bad_call, rate=0.1, seconds=30, delay=2),
    )

    assert not get_failures(valid_outcomes)
    assert all("crashed upstream 'up' 2 times" in each.message for each in bad_outcomes)
    assert {count for name, count in server.run_counts.items() if "bad" in name} == {2}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("call_count", "index", "crash_delay", "max_crash_count"),
    # Suspects of a large burst overlap, so a crash may need one more round to be attributed.
    [(2, 0, 0, 2), (2, 2, 0.3, 2), (30, 0, 0, 3), (30, 30, 0, 3), (30, 10, 0.5, 3)],
)
async def test_crash_during_a_burst_fails_no_valid_call(
    server, call_count, index, crash_delay, max_crash_count
):
    await server.start()
    arguments = [(f"r{number}", 1) for number in range(call_count)]
    arguments.insert(index, ("bad", crash_delay, "crash"))

    outcomes = await asyncio.gather(*(server.call("read", *each) for each in arguments))

    assert get_failures(outcomes) == [outcomes[index]]
    assert server.run_counts["bad"] <= max_crash_count


@pytest.mark.slow
async def test_unrepeatable_calls_are_never_resent_after_a_crash(server):
    await server.start()
    valid_call = server.call("write", "valid", 600)
    await wait_until_async(lambda: server.run_counts["valid"])

    first_failure = await server.call("write", "bad", action="crash")
    assert first_failure.reason is (await valid_call).reason is Reason.OUTCOME_UNKNOWN
    assert server.run_counts["valid"] == server.run_counts["bad"] == 1

    # The second crash is isolated from the call in flight, and the third is prevented.
    valid_call = server.call("write", "other", 0.5)
    await wait_until_async(lambda: server.run_counts["other"])
    assert (await server.call("write", "bad", action="crash")).reason is Reason.OUTCOME_UNKNOWN
    assert isinstance(await valid_call, Success)
    await server.get_pid()
    assert "was not sent" in (await server.call("write", "bad", action="crash")).message
    assert server.run_counts["bad"] == 2


@pytest.mark.slow
async def test_arguments_are_not_rejected_after_a_period_in_which_every_call_crashed(server):
    await server.start()
    (flag := server.log.with_suffix(".crash")).touch()
    for name in "ab":
        assert "2 times" in (await server.call("read", name)).message

    flag.unlink()

    for name in "cab":
        assert isinstance(await server.call("read", name), Success)


@pytest.mark.slow
@pytest.mark.parametrize(("outage_seconds", "rate"), [(1, 5), (8, 5), (8.4, 0.125)])
async def test_subprocess_is_restarted_as_soon_as_it_can_start(
    server, invoker, tmp_path, outage_seconds, rate
):
    flag, start_log = tmp_path / "broken", tmp_path / "starts"
    script = f'date +%s.%N >> {shlex.quote(str(start_log))}; test ! -e "$0" && exec "$@"'
    await invoker.add_upstream(["sh", "-c", script, str(flag), *server.build_command()])
    pid = await server.get_pid()
    flag.touch()
    os.kill(pid, signal.SIGKILL)
    await wait_until_async(lambda: has_exited(pid))
    calls = run_open_loop(
        lambda index: server.call("write", f"w{index}"), rate, outage_seconds, delay=0.1
    )
    calls = asyncio.create_task(calls)

    await asyncio.sleep(outage_seconds)
    flag.unlink()
    repaired_at = time.time()

    assert not get_failures(await calls)
    start_times = list(map(float, start_log.read_text().split()))
    assert start_times[-1] - repaired_at < 1.3
    assert len(start_times) <= 6 + outage_seconds / 0.75
