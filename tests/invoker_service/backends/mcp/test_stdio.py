"""Upstreams that are stdio subprocesses."""

import asyncio
import json
import os
import shlex
import signal
import sys
import textwrap

import pytest

from mesh_core.model.outcome import Fault, Reason, Success
from mesh_core.model.policy import Policy
from tests.support.invoker_client import NO_RETRIES
from tests.support.processes import ROOT, TU, find_free_port
from tests.support.records import build_caller
from tests.support.subprocesses import has_exited, wrap_with_helper
from tests.support.upstream import build_upstream_command
from tests.support.waiting import wait_until, wait_until_async

PROTOCOLS = pytest.mark.parametrize("protocol", ["modern", "legacy"])


@pytest.fixture
def script_command(tmp_path):
    """A factory for the command of a subprocess that first runs `code`."""

    def build_command(code, *flags):
        (script := tmp_path / "script.py").write_text(textwrap.dedent(code))
        return build_upstream_command("--script", script, *flags)

    return build_command


@PROTOCOLS
async def test_one_subprocess_serves_discovery_and_concurrent_calls(invoker, protocol):
    await invoker.add_upstream(build_upstream_command("--protocol", protocol))
    notifications = []
    slow_call = invoker.call("sleep", {"seconds": 600, "steps": 2}, listener=notifications.append)
    slow_call = asyncio.create_task(slow_call)
    await wait_until_async(lambda: notifications)

    counts = await asyncio.gather(*(invoker.call_for_value("count") for _ in range(50)))
    slow_call.cancel()

    async def is_cancelled():
        return (await invoker.call_for_value("stats"))["cancelled"]

    await wait_until_async(is_cancelled)
    assert sorted(counts) == list(range(1, 51))
    assert (await invoker.call_for_value("stats"))["handshakes"] == 1


async def test_each_api_key_has_its_own_subprocess(invoker):
    await invoker.add_upstream(build_upstream_command())

    pids = [
        (await invoker.call_for_value("whoami", principal=build_caller(name)))["pid"]
        for name in "aba"
    ]

    assert pids[0] == pids[2] != pids[1]


async def test_killed_subprocess_is_replaced(invoker):
    await invoker.add_upstream(build_upstream_command(), policy=NO_RETRIES)
    pid = (await invoker.call_for_value("whoami"))["pid"]

    os.kill(pid, signal.SIGKILL)
    await wait_until_async(lambda: has_exited(pid))
    await asyncio.sleep(0.01)

    assert await invoker.call_for_value("count") == 1


@pytest.mark.slow
async def test_hung_subprocess_is_replaced_but_a_slow_one_is_not(invoker):
    await invoker.add_upstream(
        build_upstream_command(), handshake_timeout=3, tools={"sleep": Policy(timeout=0.1)}
    )
    pid = (await invoker.call_for_value("whoami"))["pid"]
    await invoker.call("sleep", {"seconds": 60})
    # Any response would make the probe unnecessary.
    await asyncio.sleep(1)

    async def is_probed():
        return (await invoker.call_for_value("stats"))["handshakes"] == 2

    await wait_until_async(is_probed)
    assert (await invoker.call_for_value("whoami"))["pid"] == pid

    os.kill(pid, signal.SIGSTOP)

    async def is_replaced():
        return isinstance(await invoker.call("sleep", {"seconds": 0}), Success)

    await wait_until_async(is_replaced)
    await wait_until_async(lambda: has_exited(pid))


async def test_crash_reports_the_stderr_tail_with_secrets_redacted(
    invoker, script_command, monkeypatch
):
    monkeypatch.setenv("UP_KEY", "marker-secret")
    argv = script_command("""
        @upstream.add_tool
        async def crash():
            print("x" * 100_000, file=sys.stderr)
            print("\\x1b[31mbad key", os.environ["KEY"].split()[1], file=sys.stderr, flush=True)
            os._exit(3)
    """)
    await invoker.add_upstream(argv, env={"KEY": "Bearer ${env:UP_KEY}"})

    failure = await invoker.call("crash")

    assert failure.reason is Reason.OUTCOME_UNKNOWN
    assert "exited with status 3" in failure.message
    assert "\nbad key ***" in failure.message
    assert len(failure.message) < 3000
    assert invoker.get_status().endpoints[0].stderr.endswith("\nbad key ***")


async def test_subprocess_that_cannot_start_is_retried_with_backoff(invoker, tmp_path):
    start_log = tmp_path / "starts"
    failing_command = [
        "sh",
        "-c",
        f"echo >> {shlex.quote(str(start_log))}; echo no config >&2; exit 2",
    ]

    errors = [await invoker.discover(failing_command) for _ in range(30)]

    for error in errors:
        assert "exited with status 2. Its last output:\nno config" in error
    assert len(start_log.read_text()) < 10


async def test_subprocess_receives_only_allowed_environment_variables(
    invoker, script_command, monkeypatch
):
    for name in ("UNRELATED", "SOURCE", "PASSED"):
        monkeypatch.setenv(name, name.lower())
    argv = script_command("""
        @upstream.add_tool(_meta={"toolmesh/config": {"optional_api_keys": ["LATER"]}})
        async def get_environment():
            return dict(os.environ)
    """)
    await invoker.add_upstream(argv, env={"OWN": "env:SOURCE"}, pass_env=("PASSED", "LATER"))

    environment = await invoker.call_for_value("get_environment")
    monkeypatch.setenv("LATER", "now")

    assert (environment["OWN"], environment["PASSED"], environment["PATH"]) == (
        "source",
        "passed",
        os.environ["PATH"],
    )
    assert environment.keys().isdisjoint({"UNRELATED", "SOURCE", "LATER", "TOOLUNIVERSE_HOME"})
    assert (await invoker.call_for_value("get_environment"))["LATER"] == "now"


async def test_missing_secret_prevents_the_subprocess_from_starting(invoker):
    assert "ABSENT is not set" in await invoker.discover(
        build_upstream_command(), env={"KEY": "env:ABSENT"}
    )


async def test_non_protocol_output_on_stdout_is_tolerated(invoker, script_command):
    argv = script_command("""
        print("Server starting...", flush=True)

        @upstream.add_tool
        async def print_noise():
            for number in range(10):
                print('{"level": "info", "id": %d}' % number)
            print('{"level": "info"}\\n[1, 2]\\n\\nworking...', end="", flush=True)
            return "fine"
    """)
    await invoker.add_upstream(argv)

    assert await invoker.call_for_value("print_noise", timeout=30) == "fine"
    assert "Server starting..." in invoker.get_status().endpoints[0].stderr


async def test_oversized_line_is_rejected_and_the_next_call_succeeds(invoker, script_command):
    argv = script_command("""
        @upstream.add_tool
        async def flood_stdout():
            for _ in range(200):
                sys.stdout.buffer.write(b"x" * 2**20)
    """)
    await invoker.add_upstream(argv)

    failure = await invoker.call("flood_stdout")

    assert (failure.reason, failure.fault) == (Reason.TOO_LARGE, Fault.ANSWERED)
    assert await invoker.call_for_value("count") == 1


@PROTOCOLS
async def test_subprocess_list_changes_are_detected(invoker, script_command, protocol):
    code = """
        @upstream.add_tool
        async def remove_tool():
            upstream.remove_tool("add")
            await upstream.notify_list_changed()
    """
    invoker.service.start()
    invoker.declare_upstream(script_command(code, "--protocol", protocol))
    await wait_until_async(lambda: "add" in invoker.tools)

    await invoker.call_for_value("remove_tool")

    await wait_until_async(lambda: "add" not in invoker.tools)


@PROTOCOLS
async def test_idle_subprocess_stops_but_not_during_a_call(invoker, protocol):
    await invoker.add_upstream(build_upstream_command("--protocol", protocol), idle_timeout=0.2)

    sleep_result, identity = await asyncio.gather(
        invoker.call_for_value("sleep", {"seconds": 0.5}), invoker.call_for_value("whoami")
    )

    assert sleep_result == "slept"
    await wait_until_async(lambda: has_exited(identity["pid"]))
    assert await invoker.call_for_value("count") == 1


async def test_removing_an_upstream_kills_its_process_group(invoker, tmp_path):
    pid_file = tmp_path / "pids"
    for _ in range(5):
        await invoker.add_upstream(wrap_with_helper(pid_file, build_upstream_command()))
        invoker.service.update_overlay(remove_upstreams=["up"])

    started_pids = list(map(int, pid_file.read_text().split()))
    assert len(started_pids) == 15
    await wait_until_async(lambda: all(map(has_exited, started_pids)))


async def test_close_kills_a_subprocess_that_ignores_eof_and_sigterm(invoker, script_command):
    argv = script_command("""
        import signal, time
        signal.signal(signal.SIGTERM, signal.SIG_IGN)
        threading.Thread(target=time.sleep, args=[600]).start()
    """)
    await invoker.add_upstream(argv)
    pid = (await invoker.call_for_value("whoami"))["pid"]

    await invoker.service.close()

    assert has_exited(pid)


def test_subprocesses_are_killed_when_the_program_exits_without_closing(processes, tmp_path):
    pid_file = tmp_path / "pids"
    program = (
        "import uvloop; from tests.support.invoker_client import InvokerHarness\n"
        "uvloop.new_event_loop().run_until_complete("
        f"InvokerHarness().add_upstream({wrap_with_helper(pid_file, build_upstream_command())}))"
    )

    parent = processes.start(sys.executable, "-c", program, cwd=ROOT)

    assert parent.wait(60) == 0, parent.output
    wait_until(lambda: all(has_exited(int(pid)) for pid in pid_file.read_text().split()))


def test_subprocesses_are_killed_when_the_mesh_receives_sigterm(processes, tmp_path):
    pid_file, config = tmp_path / "pids", tmp_path / "mesh.yaml"
    upstream = {"name": "up", "command": wrap_with_helper(pid_file, build_upstream_command())}
    config.write_text(json.dumps({"upstreams": [upstream]}))
    ports = [
        argument
        for flag in ("", "grpc-", "ops-")
        for argument in (f"--{flag}port", find_free_port())
    ]
    mesh = processes.start(TU, "up", config, *ports).wait_for_port(ports[1])
    mesh.wait_for(lambda: pid_file.exists() and len(pid_file.read_text().split()) == 3)

    assert mesh.stop() == 0, mesh.output

    wait_until(lambda: all(has_exited(int(pid)) for pid in pid_file.read_text().split()))
