import asyncio
import signal
import threading
import time

import pytest

from tests.support.mesh import start_tu_up
from tests.support.question_mesh import CONFIRMATION, wait_for_events
from tests.support.sdk import add_tool, build_call, get_error_reason, run_script
from tests.support.waiting import wait_until
from tooluniverse import Task, ToolUniverse
from tooluniverse.exceptions import MeshError, NotFoundError, SubmissionError

pytestmark = pytest.mark.slow


def test_task_outlives_a_timeout_and_its_submitter(question_mesh, client, name):
    call = build_call("new_wait_for_gate", name=name)
    with ToolUniverse(mesh=question_mesh.address) as submitter:
        task = submitter.submit(call)
        assert isinstance(task, Task)
        for timeout in (0, 0.1):
            with pytest.raises(TimeoutError, match=task.id):
                task.result(timeout=timeout)
    task, messages = client.get_task(task.id), []

    def open_gate(message):
        messages.append(message)
        client.run(build_call("new_open_gate", name=name))

    assert task.result(stream_callback=open_gate) == task.result(0) == client.run(call)
    assert messages == [f"Waiting for {name}"]
    assert task.result(explain=True).report.attempts == 1
    assert (client.list_tasks()[0].id, task.get_info().state) == (task.id, "succeeded")


def test_failed_task_returns_the_error_dict_of_a_direct_call(client):
    call = build_call("new_fail")
    assert client.submit(call).result() == client.run(call)


def test_timeout_of_submit_bounds_the_task(client, name):
    task = client.submit(build_call("new_wait_for_gate", name=name), timeout=0.2)
    assert get_error_reason(task.result()) == "deadline_exceeded"


def test_execute_tool_submits_the_inner_call(client):
    call = build_call("execute_tool", tool_name="new_get_events", arguments={"name": "none"})
    task = client.submit(call)
    assert (task.tool, task.result()) == ("new_get_events", client.run(call))


async def test_cancelling_the_wait_leaves_the_task_and_cancel_stops_it(client, name):
    task = await client.submit_async(build_call("new_wait_for_gate", name=name))
    wait_for_events(client, name, ["started"])
    with pytest.raises(TimeoutError):
        await asyncio.wait_for(task.result_async(), 0.05)
    assert (await task.get_info_async()).state == "working"
    await (await client.get_task_async(task.id)).cancel_async()
    assert get_error_reason(await task.result_async()) == "cancelled"
    wait_for_events(client, name, ["started", "interrupted"])


def test_closing_the_universe_ends_the_wait(client, name):
    task = client.submit(build_call("new_wait_for_gate", name=name))
    with pytest.raises(MeshError, match="closed"):
        task.result(stream_callback=lambda _: client.close())
    assert task.get_info().state == "working"
    task.cancel()


@pytest.mark.parametrize(
    ("call", "reason", "text"),
    [
        (build_call("new_get_event"), "unknown_tool", "new_get_events"),
        (build_call("new_get_events"), "invalid_arguments", "name"),
        ({"arguments": {}}, "invalid_arguments", "`name`"),
        (build_call("local_tool"), "unknown_tool", "only in this process"),
        (build_call("list_tools"), "unknown_tool", "only in this process"),
    ],
)
def test_rejected_submission_raises_and_stores_nothing(client, call, reason, text):
    def local_tool(self, arguments):
        raise AssertionError

    client.load_tools()
    add_tool(client, local_tool)
    task_count = len(client.list_tasks())
    with pytest.raises(SubmissionError, match=text) as caught:
        client.submit(call)
    assert get_error_reason(caught.value.result) == reason
    assert len(client.list_tasks()) == task_count


@pytest.mark.parametrize("task_id", ["unknown", "", "\ud800", "x" * 10_000], ids=len)
def test_unknown_id_raises_not_found(client, task_id):
    with pytest.raises(NotFoundError):
        client.get_task(task_id)


def test_result_answers_input_requests_outside_its_timeout(question_mesh, client, caplog):
    threads = []

    def handle(request):
        time.sleep(0 if threads else 1.1)
        threads.append(threading.current_thread())
        return "decline"

    with ToolUniverse(mesh=question_mesh.address, elicitation_handler=handle) as universe:
        task = universe.submit(build_call("new_ask", params=CONFIRMATION, round_count=2))
        wait_until(lambda: task.get_info().state == "input_required")
        with pytest.raises(TimeoutError):
            client.get_task(task.id).result(timeout=0)
        assert f"tu task wait {task.id}" in caplog.text
        assert task.result(timeout=1) == {"action": "decline"}
    assert threads == [threading.current_thread()] * 2


def test_forked_process_uses_tasks_and_the_handler(question_mesh, tmp_path):
    code = f"""
        import os
        from tooluniverse import ToolUniverse

        tu = ToolUniverse(mesh="{question_mesh.address}", elicitation_handler=lambda _: "decline")
        call = {build_call("old_ask_person")}
        task = tu.submit(call)
        if os.fork() == 0:
            for result in (task.result(), tu.submit(call).result(), tu.run(call)):
                print(result["action"], flush=True)
            tu.get_task(tu.list_tasks()[0].id).cancel()
            print("end", flush=True)
            os._exit(0)
        os.wait()
    """
    output = run_script(tmp_path, code, {"PYTHONWARNINGS": "ignore::DeprecationWarning"})
    assert output.split() == ["decline"] * 3 + ["end"]


async def test_result_outlasts_a_restart_of_the_mesh(
    question_mesh, client, processes, name, caplog
):
    mesh = start_tu_up(processes, question_mesh.command[2])
    with ToolUniverse(mesh=mesh.address) as universe:
        task = universe.submit(build_call("new_wait_for_gate", name=name))
        wait_for_events(client, name, ["started"])
        waiter = asyncio.create_task(task.result_async(), eager_start=True)
        mesh.stop(signal.SIGKILL)
        with pytest.raises(TimeoutError):
            task.result(timeout=0)
        wait_until(lambda: "Still waiting" in caplog.text)
        client.run_one_function(build_call("new_open_gate", name=name))
        mesh.start()
        assert await waiter == {"result": [name]}
