import json
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support.processes import ROOT, TU, find_free_port, run_tu
from tests.support.upstream import MockUpstream, Status, echo
from tooluniverse.cli.app import app

PRINTING_TOOL_SOURCE = """
import os
from tooluniverse import remote_tool

print("on import")

@remote_tool(category="odd", description="[bold]Red\\x1b[31m text")
def repeat_text(text: str, count: int = 1) -> list:
    print("on call", flush=True)
    os.system("echo from a child")
    return [text] * count
"""


@pytest.fixture(autouse=True)
def tools(home):
    (home / "tools").mkdir(parents=True)
    shutil.copy(ROOT / "examples/tools.py", home / "tools/example_tool.py")
    (home / "tools/noisy_tool.py").write_text(PRINTING_TOOL_SOURCE)


def run_json_command(*args, exit_code=0):
    result = run_tu(*args, "--json")
    assert result.returncode == exit_code, result
    return json.loads(result.stdout)


def test_list_paginates_and_groups_by_category():
    page = run_json_command("list", "--categories", "Cust", "--limit", 2, "--offset", 1)
    assert page["categories_filtered"] == ["custom"]
    assert (page["tools"], page["next_offset"]) == (["convert_time", "describe_numbers"], 3)
    assert run_json_command("list", "--mode", "categories")["categories"] == {"custom": 4, "odd": 1}
    assert "'custom'" in run_json_command("list", "--categories", "custm", exit_code=1)["error"]


def test_control_characters_in_a_description_are_escaped():
    assert run_tu("list", "--mode", "basic").stdout.endswith(
        "repeat_text\t[bold]Red\\u001b[31m text\n"
    )


def test_grep_and_find_return_matching_tools():
    assert (
        run_json_command("grep", "^ANAL", "--mode", "regex", "-i")["tools"][0]["name"]
        == "analyse_dna"
    )
    assert run_json_command("grep", "nothing", "like", "it")["total_matches"] == 0
    assert run_json_command("find", "converting times")["tools"][0]["name"] == "convert_time"


def test_info_shows_parameters_and_fails_on_an_unknown_name():
    assert "count\tinteger\t1" in run_tu("info", "repeat_text").stdout
    response = run_json_command("info", "repeat_text", "repeat_txt", exit_code=1)
    assert (response["total_found"], response["tools"][0]["parameters"]["required"]) == (
        1,
        ["text"],
    )


@pytest.mark.parametrize(
    "arguments", [("text=true", "count=2"), ('{"text": "true", "count": 2}',)], ids=len
)
def test_run_prints_only_the_result(arguments):
    assert json.loads(run_tu("run", "repeat_text", *arguments).stdout) == ["true", "true"]


@pytest.mark.parametrize(
    ("arguments", "expected_text"),
    [
        (("repeat_txt",), "Did you mean 'repeat_text'"),
        (("repeat_text", "txt=a"), "Did you mean 'text'"),
        (("repeat_text", "text"), "key=value"),
        (("analyse_dna", "sequence=XYZ"), "the letters A, C, G, T"),
    ],
)
def test_invalid_call_prints_one_error_and_exits_with_1(arguments, expected_text):
    result = run_tu("run", *arguments)
    assert (result.returncode, result.stdout) == (1, "")
    assert expected_text in result.stderr and "Traceback" not in result.stderr


def test_run_reports_a_retry_and_replays_an_idempotency_key():
    with MockUpstream() as upstream:

        @upstream.add_tool(idempotent=True)
        async def fail_once():
            if len(upstream.calls) == 1:
                raise Status(503)
            return {"call": len(upstream.calls)}

        run_tu("connect", upstream.url, "--name", "up")
        first_result, second_result = (
            run_tu("run", "up_fail_once", "--explain", "--idempotency-key", "k") for _ in "12"
        )
    assert json.loads(first_result.stdout) == json.loads(second_result.stdout) == {"call": 2}
    assert f"2 attempts; endpoint: {upstream.url}" in first_result.stderr
    assert "cache: replayed" in second_result.stderr


@pytest.mark.parametrize("tool", ["analyse_dna", "convert_time", "describe_numbers", "diff_texts"])
def test_each_example_tool_passes_its_own_examples(tool):
    assert run_json_command("test", tool)["passed"] == 1


def test_a_test_file_checks_status_and_keys(tmp_path):
    tests = [
        {"args": {"sequence": "AC"}, "expect_keys": ["length"]},
        {"args": {"sequence": "AC"}, "expect_keys": ["weight"]},
        {"args": {"sequence": "?"}, "expect_status": "error"},
        {"args": {"sequence": "?"}},
    ]
    (file := tmp_path / "tests.json").write_text(
        json.dumps({"tool_name": "analyse_dna", "tests": tests})
    )
    report = run_json_command("test", "--config", file, exit_code=1)
    results = report["tests"]
    assert (report["status"], results[0]["result"]["length"]) == ("error", 2)
    assert results[0].keys() == {"name", "passed", "elapsed", "failures", "warnings", "result"}
    assert [result["passed"] for result in results] == [True, False, True, False]


@pytest.mark.slow
def test_status_and_doctor_report_the_down_upstream_and_its_error():
    with MockUpstream(echo) as upstream:
        run_tu("connect", upstream.url, "--name", "good")
        run_tu("connect", f"http://127.0.0.1:{find_free_port()}", "--name", "bad")
        status, doctor_report = run_json_command("status"), run_json_command("doctor", exit_code=1)
    assert {u["name"]: u["health"] for u in status["upstreams"]} == {"bad": "down", "good": "up"}
    assert (status["total_tools"], status["categories"]) == (6, 3)
    assert status["top_categories"] == {"custom": 4, "odd": 1, "good": 1}
    [failed_check] = [check for check in doctor_report["checks"] if not check["ok"]]
    assert failed_check["name"] == "bad" and "refused the connection" in failed_check["detail"]


def test_closed_pipe_prints_no_error():
    with subprocess.Popen([TU, "list"], stdout=subprocess.PIPE, stderr=subprocess.PIPE) as process:
        process.stdout.close()
        assert process.stderr.read() == b"on import\n"


def test_help_lists_every_command():
    listed_commands = {
        line.split()[0] for line in run_tu("--help").stdout.splitlines() if line[:2] == "  "
    }
    assert listed_commands == {name for name in app if not name.startswith("-")}


def test_completion_script_is_valid_and_includes_flags():
    script = run_tu("completion", "bash").stdout
    assert "--trust-read-only" in script
    subprocess.run(["bash", "-n"], input=script, text=True, check=True)


def test_status_shows_the_stderr_tail_of_a_failed_subprocess_once():
    run_tu("connect", "--name", "broken", "--", sys.executable, "-c", "import not_installed")
    assert run_tu("status").stdout.count("No module named 'not_installed'") == 1


def test_output_is_utf_8_regardless_of_the_code_page():
    result = run_tu(
        "connect", "http://127.0.0.1:1", "--name", "lab 北", env={"PYTHONIOENCODING": "cp1252"}
    )
    assert (result.returncode, "lab 北" in result.stdout) == (0, True)


def test_launcher_lists_its_categories_and_filtered_tools():
    def run_launcher(*flags):
        return subprocess.check_output([Path(TU).with_name("tooluniverse-smcp"), *flags], text=True)

    assert run_launcher("--list-categories") == "custom\t4\nodd\t1\n"
    assert run_launcher("--list-tools", "--exclude-categories", "custom") == "odd\trepeat_text\n"


@pytest.mark.parametrize("source", ["file", "plugin"])
def test_a_file_that_a_tool_leaves_open_is_flushed_at_exit(home, tmp_path, source):
    log = tmp_path / "log.txt"
    code = f"{PRINTING_TOOL_SOURCE}\nlog = open({str(log)!r}, 'w')\nlog.write('kept')"
    (home / "tools/noisy_tool.py").unlink()
    if source == "file":
        (home / "tools/logging_tool.py").write_text(code)
    else:
        (home / "tools/example_tool.py").unlink()
        (tmp_path / "mine.py").write_text(code)
        (info := tmp_path / "mine-1.dist-info").mkdir()
        (info / "METADATA").write_text("Name: mine\nVersion: 1")
        (info / "entry_points.txt").write_text("[tooluniverse.plugins]\nmine = mine")

    assert run_tu("run", "repeat_text", "text=a", env={"PYTHONPATH": str(tmp_path)}).returncode == 0
    assert log.read_text() == "kept"
