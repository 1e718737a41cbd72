import json
import signal

import pytest

from mesh_core.errors import NotFoundError
from tests.support.processes import run_tu
from tests.support.question_mesh import CONFIRMATION, Terminal, wait_for_events
from tests.support.sdk import build_call, build_schema, get_error_reason

pytestmark = pytest.mark.slow

ASK_CONFIRMATION = ("run", "new_ask", json.dumps({"params": CONFIRMATION}))


@pytest.fixture
def open_terminal(processes, question_mesh):
    return lambda *args: Terminal(processes, *args, env=question_mesh.env)


def submit_task(mesh, *args):
    result = mesh.run_tu(*args, "--detach")
    assert (result.returncode, result.stderr) == (0, "")
    (task_id,) = result.stdout.splitlines()
    return task_id


def test_form_is_validated_edited_and_escaped(open_terminal):
    colors = [{"const": "#f00", "title": "Red\x1b[31m"}, {"const": "#00f", "title": "[b]Blue"}]
    schema = build_schema(
        "count",
        count={"type": "integer", "minimum": 1, "title": "Count\x1b]0;x\x07"},
        color={"type": "string", "oneOf": colors, "default": "#00f"},
        note={"type": "string", "description": "Any\x9b2J text"},
    )
    params = {"message": "One\x1b[2J\nTwo", "requestedSchema": schema}
    terminal = open_terminal("run", "new_ask", json.dumps({"params": params}))
    for prompt, line in (
        ("(integer): ", ""),
        ("A value is required.", b"\xff\n"),
        ("can't decode", "0"),
        ("minimum of 1", "2"),
        ("default: [b]Blue): ", ""),
        ("note (text; optional): ", ""),
        ("Send? [Y/n/edit] ", "edit"),
        ("default: 2): ", ""),
        ("default: [b]Blue): ", "1"),
        ("optional): ", ""),
        ("Send? [Y/n/edit] ", ""),
    ):
        terminal.answer_prompt(prompt, line)
    exit_code, stdout = terminal.wait_for_exit()
    assert (exit_code, json.loads(stdout)["content"]) == (0, {"count": 2, "color": "#f00"})
    assert "new_ask asks:\r\n  | One\\u001b[2J\r\n  | Two" in terminal.output
    assert not {"\x1b", "\x07", "\x9b"} & set(terminal.output.replace("\r\x1b[K", ""))


def test_interrupt_at_a_prompt_cancels_the_call(open_terminal, question_mesh, client, name):
    terminal = open_terminal(
        "run", "old_ask_person", f"name={name}", "--mesh", question_mesh.address
    )
    terminal.wait_for_text("(text): ")
    terminal.process.send_signal(signal.SIGINT)
    assert terminal.wait_for_exit() == (130, "")
    wait_for_events(client, name, ["interrupted"])


def test_run_without_a_terminal_says_what_to_do(question_mesh):
    result = question_mesh.run_tu(*ASK_CONFIRMATION)
    assert (result.returncode, result.stdout) == (1, "")
    assert "terminal" in result.stderr


def test_wait_shows_progress_and_an_interrupt_leaves_the_task_running(
    open_terminal, question_mesh, client, name
):
    call = ("run", "new_wait_for_gate", f"name={name}")
    task_id = submit_task(question_mesh, *call)
    terminal = open_terminal("task", "wait", task_id)
    terminal.wait_for_text("Waiting for test_wait")
    terminal.process.send_signal(signal.SIGINT)
    assert terminal.wait_for_exit() == (130, "")
    assert f"still running. Use `tu task wait {task_id}`" in terminal.output
    rows = question_mesh.run_tu("task", "list").stdout.splitlines()
    assert rows[0].split("\t")[:3] == [task_id, "new_wait_for_gate", "working"]
    client.run(build_call("new_open_gate", name=name))
    result = question_mesh.run_tu("task", "wait", task_id)
    assert (result.returncode, result.stdout) == (0, question_mesh.run_tu(*call).stdout)
    assert "already succeeded" in question_mesh.run_tu("task", "cancel", task_id).stdout
    summary = json.loads(question_mesh.run_tu("task", "get", task_id, "--json").stdout)
    assert (summary["state"], summary["result"]) == ("succeeded", json.loads(result.stdout))


def test_wait_prompts_for_a_task_that_a_script_submitted(open_terminal, question_mesh):
    terminal = open_terminal("task", "wait", submit_task(question_mesh, *ASK_CONFIRMATION))
    terminal.answer_prompt("new_ask asks:\r\n  | Really?\r\nAccept? [y/N] ", "")
    exit_code, stdout = terminal.wait_for_exit()
    assert (exit_code, json.loads(stdout)) == (0, {"action": "decline"})


def test_commands_find_the_task_of_a_client_without_an_api_key(question_mesh, client, name):
    task = client.submit(build_call("new_wait_for_gate", name=name))
    assert json.loads(question_mesh.run_tu("task", "list", "--json").stdout)[0]["id"] == task.id
    assert question_mesh.run_tu("task", "cancel", task.id).stdout == f"Cancelled {task.id}.\n"
    result = question_mesh.run_tu("task", "wait", task.id)
    assert (result.returncode, result.stdout) == (1, "")
    assert "was cancelled" in result.stderr


def test_a_client_without_an_api_key_finds_the_tasks_of_its_own_data_directory(
    question_mesh, client, name, monkeypatch
):
    task_id = submit_task(question_mesh, "run", "new_wait_for_gate", f"name={name}")
    with pytest.raises(NotFoundError):
        client.get_task(task_id)
    monkeypatch.setenv("TOOLUNIVERSE_HOME", question_mesh.env["TOOLUNIVERSE_HOME"])
    assert client.list_tasks()[0].id == task_id
    (task := client.get_task(task_id)).cancel()
    assert get_error_reason(task.result(30)) == "cancelled"


def test_errors_have_exit_code_1_and_print_no_id(question_mesh):
    for result, text in (
        (run_tu("run", "new_fail", "--detach"), "no `tu up` is running"),
        (question_mesh.run_tu("run", "new_get_events", "--detach"), "name"),
        (question_mesh.run_tu("task", "get", "unknown"), "task"),
    ):
        assert (result.returncode, result.stdout) == (1, "")
        assert text in result.stderr
