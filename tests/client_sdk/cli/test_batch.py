"""`tu batch` as a real process, with the requests counted at a loopback API."""

import json
import os
import pty
import random
import re
import signal
import subprocess
import sys
import threading
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import pytest

from tests.support.counting_api import CountingApi
from tests.support.mesh import start_tu_up
from tests.support.processes import TU, run_tu
from tests.support.sdk import get_error_reason, write_file
from tests.support.waiting import wait_until

pytestmark = pytest.mark.slow


@dataclass
class Batch:
    input_path: Path
    output_path: Path

    def write_rows(self, row_count):
        self.input_path.write_text("".join(f'{{"n": {n}}}\n' for n in range(row_count)))

    def build_arguments(self, tool, *flags):
        return ["batch", tool, self.input_path, "--output", self.output_path, *flags]

    def run(self, tool, *flags):
        return run_tu(*self.build_arguments(tool, *flags))

    def start(self, processes, tool, *flags, **options):
        return processes.start(TU, *self.build_arguments(tool, *flags), **options)

    def read_outcomes(self):
        """Returns "ok" or the failure reason for each index, which must appear once."""
        lines = [json.loads(line) for line in self.output_path.read_text().splitlines()]
        assert all(list(line) == ["index", "ok", "result"] for line in lines)
        assert all(line["result"]["data"]["n"] == line["index"] for line in lines if line["ok"])
        outcomes = {x["index"]: "ok" if x["ok"] else get_error_reason(x["result"]) for x in lines}
        assert len(outcomes) == len(lines)
        return outcomes


@pytest.fixture
def batch(tmp_path):
    return Batch(tmp_path / "rows.jsonl", tmp_path / "results.jsonl")


@pytest.fixture
def api(home):
    api = CountingApi()
    write_file(home / "tools/rows.json", api.build_tool_configs())
    api.start()
    yield api
    api.stop()


@pytest.fixture
def release_event(api):
    """Blocks the rows from index 3 until it is set."""
    event = threading.Event()
    api.handle_row = lambda n: n >= 3 and event.wait(60) and None
    yield event
    event.set()


def test_bad_rows_are_reported_and_a_resume_retries_only_failed_rows(api, batch):
    batch.input_path.write_text('{"n": 0}\n\n{"n": \n{"n": "x"}\n{"n": 3}\n')
    api.handle_row = lambda n: 404 if n == 3 else None
    result = batch.run("read_row")
    assert (result.returncode, result.stdout) == (1, "")
    assert "Error: line 3 (index 1)" in result.stderr
    assert "Error: line 4 (index 2)" in result.stderr
    assert "4 rows: 1 succeeded, 3 failed" in result.stderr
    assert "put them in a new input file" in result.stderr
    assert re.search(r"invalid_arguments: 2,.*\n  tool_error: 1,.*404", result.stderr)
    assert "\r" not in result.stderr and "\x1b" not in result.stderr
    api.handle_row = lambda n: None
    assert "2 succeeded, 2 failed" in batch.run("read_row").stderr
    invalid_rows = dict.fromkeys((1, 2), "invalid_arguments")
    assert batch.read_outcomes() == {0: "ok", 3: "ok"} | invalid_rows
    assert api.request_counts == {0: 1, 3: 2}


def test_an_unknown_tool_or_invalid_input_creates_no_file(api, batch, tmp_path):
    batch.write_rows(1)
    result = batch.run("read_rows")
    assert result.returncode == 1 and "read_row'" in result.stderr
    batch.input_path.unlink()
    assert batch.run("read_row").returncode == 2
    assert not list(tmp_path.glob("results*"))


def test_an_unrepeatable_row_is_retried_only_if_it_was_never_sent(api, batch, home):
    write_file(home / "tools/rows.json", api.build_tool_configs(retries=0))
    batch.write_rows(3)
    api.stop()
    assert "unavailable: 3" in batch.run("write_row").stderr
    api.start()
    api.handle_row = {1: 400, 2: 503}.get
    batch.run("write_row")
    first_output = batch.output_path.read_text()
    assert batch.read_outcomes() == {0: "ok", 1: "tool_error", 2: "outcome_unknown"}
    for _ in range(2):
        assert batch.run("write_row").returncode == 1
        assert batch.output_path.read_text() == first_output
    assert api.request_counts == dict.fromkeys(range(3), 1)


def test_an_unrepeatable_row_that_timed_out_is_not_retried(api, batch, release_event):
    batch.write_rows(4)
    batch.run("write_row", "--timeout", 1, "--max-workers", 1)
    release_event.set()
    batch.run("write_row")
    assert (batch.read_outcomes()[3], api.request_counts[3]) == ("deadline_exceeded", 1)


@pytest.mark.parametrize("tool", ["read_row", "write_row"])
def test_after_kill_9_each_index_appears_once(api, batch, processes, tool):
    batch.write_rows(100)
    for kill_at in sorted(random.Random(tool).sample(range(80), 2)):
        process = batch.start(processes, tool, "--max-workers", 4)
        api.handle_row = lambda n, process=process, k=kill_at: process.kill() if n >= k else None
        assert process.wait(60) == -signal.SIGKILL
    api.handle_row = lambda n: None
    batch.run(tool)
    outcomes = batch.read_outcomes()
    assert sorted(outcomes) == list(range(100))
    failures = [reason for reason in outcomes.values() if reason != "ok"]
    if tool == "read_row":
        assert not failures
    else:
        assert max(api.request_counts.values()) == 1
        assert set(failures) == {"outcome_unknown"} and len(failures) <= 2 * 4


@pytest.mark.parametrize("aborts", [False, True])
def test_ctrl_c_keeps_every_result(api, batch, processes, release_event, aborts):
    batch.write_rows(10)
    process = batch.start(processes, "write_row", "--max-workers", 2)
    process.wait_for(lambda: len(api.request_counts) == 5)
    process.send_signal(signal.SIGINT)
    process.wait_for(lambda: "Ctrl-C again" in process.output)
    process.send_signal(signal.SIGINT) if aborts else release_event.set()
    assert process.wait(60) == 130
    assert "again to resume" in process.output and "Traceback" not in process.output
    assert batch.read_outcomes() == dict.fromkeys(range(3 if aborts else 5), "ok")
    release_event.set()
    assert batch.run("write_row").returncode == aborts
    aborted_rows = dict.fromkeys((3, 4) if aborts else (), "outcome_unknown")
    assert batch.read_outcomes() == dict.fromkeys(range(10), "ok") | aborted_rows
    assert api.request_counts == dict.fromkeys(range(10), 1)


@pytest.mark.parametrize("signal_number", [signal.SIGINT, signal.SIGKILL])
def test_rows_that_only_waited_for_a_rate_limit_run_on_resume(
    api, batch, processes, home, signal_number
):
    write_file(home / "tools/rows.json", api.build_tool_configs(rate_limit={"per_second": 0.01}))
    batch.write_rows(3)
    process = batch.start(processes, "write_row")
    process.wait_for(lambda: batch.output_path.exists() and batch.output_path.stat().st_size)
    process.send_signal(signal_number)
    process.wait(60)
    assert len(batch.read_outcomes()) == 1
    write_file(home / "tools/rows.json", api.build_tool_configs())
    assert batch.run("write_row").returncode == 0
    assert api.request_counts == dict.fromkeys(range(3), 1)


def test_only_a_resumed_batch_waits_for_an_upstream_that_is_down(api, batch, processes):
    batch.write_rows(60)
    api.stop()
    result = batch.run("read_row", "--max-workers", 2)
    assert result.returncode == 1 and "Stopping: read_row was unavailable" in result.stderr
    assert len(batch.read_outcomes()) < 30
    api.start()
    api.handle_row = {59: 404}.get
    batch.run("read_row")
    api.stop()
    assert "did not recover within" in batch.run("read_row", "--timeout", 1).stderr


def test_a_terminal_shows_progress_rate_and_time_left(api, batch, processes, release_event):
    batch.write_rows(6)
    terminal, child_terminal = pty.openpty()
    process = batch.start(processes, "read_row", stderr=child_terminal, env={"TERM": "xterm"})
    os.close(child_terminal)
    screen = b""
    while not re.search(rb"\[#{8}-{8}\] 50% 3/6, [\d.]+/s, \d+ s left", screen):
        screen += os.read(terminal, 4096)
    release_event.set()
    with suppress(OSError):
        while data := os.read(terminal, 4096):
            screen += data
    os.close(terminal)
    assert process.wait(60) == 0
    assert screen.rpartition(b"\r\x1b[K")[2].startswith(b"6 rows: 6 succeeded, 0 failed")


@pytest.mark.parametrize("hangs_up", [False, True])
def test_a_closed_terminal_loses_no_row(api, batch, processes, release_event, hangs_up):
    batch.write_rows(6)
    batch.input_path.write_text(batch.input_path.read_text() + "bad row\n" + '{"n": 7}\n')
    terminal, child_terminal = pty.openpty()
    # The tests themselves may run under `nohup`.
    previous_handler = signal.signal(signal.SIGHUP, signal.SIG_DFL)
    process = batch.start(processes, "write_row", "--max-workers", 2, stderr=child_terminal)
    signal.signal(signal.SIGHUP, previous_handler)
    os.close(child_terminal)
    process.wait_for(lambda: len(api.request_counts) == 5)
    os.close(terminal)
    if hangs_up:
        process.send_signal(signal.SIGHUP)
    release_event.set()
    process.wait(60)
    outcomes = batch.read_outcomes()
    assert all(outcomes[index] == "ok" for index in api.request_counts)
    assert hangs_up or len(outcomes) == 8


def test_results_that_do_not_fit_on_the_disk_go_to_stdout(api, batch):
    batch.write_rows(200)
    program = (
        "import resource; from tooluniverse.cli import main;"
        "resource.setrlimit(resource.RLIMIT_FSIZE, (3000, 3000)); main()"
    )
    command = [sys.executable, "-B", "-c", program, *batch.build_arguments("write_row")]
    result = subprocess.run(command, capture_output=True, text=True, timeout=90)
    assert result.returncode == 1 and "append them to that file" in result.stderr
    with batch.output_path.open("a") as output:
        output.write(result.stdout)
    assert batch.read_outcomes() == dict.fromkeys(api.request_counts, "ok")
    assert len(api.request_counts) < 200


def test_a_python_tool_reads_csv_from_stdin_and_its_warnings_name_their_rows(batch, home):
    code = """
        from tooluniverse import remote_tool

        @remote_tool
        def measure(sample: str) -> dict:
            print("noise")
            return {"sample": sample, "value": float("nan")}
    """
    write_file(home / "tools/measure_tool.py", code)
    result = run_tu("batch", "measure", "-", "-o", batch.output_path, input="sample\n007\n")
    assert (result.returncode, result.stdout) == (0, "")
    assert "Warning: line 2 (index 0)" in result.stderr and "1 warning" in result.stderr
    assert json.loads(batch.output_path.read_text())["result"] == {"sample": "007", "value": None}


def test_a_batch_with_cached_results_can_be_resumed(api, batch):
    batch.input_path.write_text('{"n": 0}\n' * 3)
    for _ in range(2):
        assert batch.run("read_row", "--cache", "--max-workers", 1).returncode == 0
    assert api.request_counts == {0: 1}


def test_a_batch_outlasts_a_restart_of_the_mesh(api, batch, processes, home, release_event):
    node = start_tu_up(processes, home / "tools/rows.json")
    batch.write_rows(200)
    arguments = batch.build_arguments("read_row", "--mesh", node.address)
    client_env = {"TOOLUNIVERSE_HOME": str(home.with_name("client"))}
    result = run_tu(*arguments, env=client_env | {"TOOLUNIVERSE_API_TOKEN": "wrong"})
    assert result.returncode == 1 and not batch.output_path.exists()
    process = processes.start(TU, *arguments, env=client_env)
    wait_until(lambda: len(api.request_counts) > 3)
    node.stop(signal.SIGKILL)
    release_event.set()
    node.start()
    assert process.wait(60) == 0, process.output
    assert batch.read_outcomes() == dict.fromkeys(range(200), "ok")
