import os
import subprocess
import threading

import pytest

from mesh_core.errors import ConfigError
from mesh_core.telemetry import exposition, logs
from mesh_core.telemetry.line_writer import MAX_PENDING_BYTES, LineWriter
from tests.support.telemetry import Scrape, build_python_command, parse_json_lines, run_python

SETUP_CODE = "import logging; from mesh_core.telemetry import logs; logs.configure_logging({})\n"


def capture_logs(options, code):
    return run_python(SETUP_CODE.format(options) + code).stderr


def get_dropped_count():
    return Scrape(exposition.render_metrics().decode()).get_total("log_lines_dropped_total")


def test_audit_writes_nothing_before_configuration_or_when_off():
    early_audit_code = "from mesh_core.telemetry import logs; logs.log_audit_event('apply')\n"
    code = early_audit_code + "logs.configure_logging(audit='off'); logs.log_audit_event('apply')"
    assert run_python(code).stderr == ""


def test_concurrent_lines_are_atomic_ordered_and_flushed_at_exit():
    code = """
from concurrent.futures import ThreadPoolExecutor
def write_entries(principal):
    for n in range(2000):
        logs.log_audit_event("apply", principal=principal, n=n)
list(ThreadPoolExecutor(4).map(write_entries, "abcd"))
"""
    lines = parse_json_lines(capture_logs("json=True", code))
    for principal in "abcd":
        assert [line["n"] for line in lines if line["principal"] == principal] == list(range(2000))


def test_json_line_contains_the_level_logger_and_traceback():
    code = """
try:
    1 / 0
except ZeroDivisionError:
    logging.getLogger("mcp_bridge.x").exception("It broke: %s", "a\\nb")
"""
    (line,) = parse_json_lines(capture_logs("json=True", code))
    assert (line["level"], line["logger"]) == ("error", "mcp_bridge.x")
    assert line["message"].startswith("It broke: a\nb\nTraceback")
    assert line["time"].endswith("Z")


def test_debug_level_does_not_apply_to_library_loggers():
    code = """
logging.getLogger("invoker_service.x").debug("ours")
logging.getLogger("httpx2").info("GET /?key=secret")
logging.getLogger("httpx2").warning("theirs")
"""
    lines = parse_json_lines(capture_logs("'debug', json=True", code))
    assert [line["message"] for line in lines] == ["ours", "theirs"]


def test_message_cannot_forge_a_line_or_inject_terminal_escapes():
    code = r"""logging.warning("a\n12:00:00 ERROR forged\r\x1b[2J\ud800")"""
    first_line, second_line = capture_logs("", code).splitlines()
    assert first_line.endswith("WARNING a")
    assert second_line == r"    12:00:00 ERROR forged\r\x1b[2J\ud800"


def test_unserializable_value_still_writes_a_line():
    (line,) = parse_json_lines(
        capture_logs("json=True", r"logs.log_audit_event('apply', name='\ud800')")
    )
    assert "apply" in line["unencodable"]


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
def test_forked_process_does_not_repeat_pending_parent_lines():
    code = """
import os, warnings
warnings.simplefilter("ignore")
logs.log_audit_event("before")
if pid := os.fork():
    os.waitpid(pid, 0)
else:
    logs.log_audit_event("child")
"""
    assert sorted(line["audit"] for line in parse_json_lines(capture_logs("", code))) == [
        "before",
        "child",
    ]


def test_unknown_level_is_rejected():
    with pytest.raises(ConfigError, match="'loud' is not a log level"):
        logs.configure_logging("loud")


@pytest.mark.parametrize("blocking", [True, False])
def test_stalled_reader_drops_and_counts_lines_without_blocking(blocking):
    reader, descriptor = os.pipe()
    os.set_blocking(descriptor, blocking)
    writer, initial_dropped_count = LineWriter(descriptor), get_dropped_count()
    line = b"x" * 65535 + b"\n"
    count = 4 * MAX_PENDING_BYTES // len(line)
    for _ in range(count):
        writer.write(line)
    dropped_count = get_dropped_count() - initial_dropped_count

    os.set_blocking(descriptor, True)
    close_thread = threading.Thread(target=lambda: (writer.close(60), os.close(descriptor)))
    close_thread.start()
    with os.fdopen(reader, "rb") as pipe:
        lines = pipe.readlines()
    close_thread.join()
    assert set(lines) == {line}
    # One batch being written, and one pending.
    assert len(lines) * len(line) <= 2 * MAX_PENDING_BYTES
    assert len(lines) + dropped_count == count


def test_a_closed_stderr_does_not_stop_the_process():
    code = SETUP_CODE.format("") + "input(); [logs.log_audit_event('apply') for _ in range(1000)]"
    pipes = {"stdin": subprocess.PIPE, "stderr": subprocess.PIPE}
    with subprocess.Popen(build_python_command(code), **pipes) as process:
        process.stderr.close()
        process.stdin.write(b"\n")
    assert process.returncode == 0
