"""Input requests and experimental tasks of the MCP project's reference servers."""

import asyncio

import pytest

from mesh_core.model.outcome import Failure
from tests.support.input_caller import ALICE, BOB, InputCaller, decode_text
from tests.support.invoker_client import decode_result
from tests.support.npm_packages import build_node_command
from tests.support.processes import Processes, find_free_port

pytestmark = pytest.mark.slow


@pytest.fixture(params=["stdio", "http"])
def everything(request, tmp_path):
    command = build_node_command("server-everything")
    if request.param == "stdio":
        yield command
        return
    port = find_free_port()
    with Processes(tmp_path) as processes:
        processes.start(*command, "streamableHttp", env={"PORT": str(port)}).wait_for_port(port)
        yield f"http://127.0.0.1:{port}/mcp"


async def test_only_the_roots_request_of_a_call_is_relayed(invoker, everything):
    await invoker.add_upstream(everything)
    # Each principal's call is the first one in its session.
    slow_caller = InputCaller.with_all_capabilities(
        invoker, "trigger-long-running-operation", duration=0.7, steps=1
    )
    roots_caller = InputCaller.with_all_capabilities(invoker, "get-roots-list")
    slow_caller.principal, roots_caller.principal = ALICE, BOB

    slow_outcome, roots_outcome = await asyncio.gather(
        slow_caller.send(), roots_caller.run({"roots": [{"uri": "file:///bob"}]})
    )

    assert "completed" in decode_text(slow_outcome)
    assert "file:///bob" in decode_text(roots_outcome)


async def test_a_task_only_tool_reports_progress_and_requests_input(invoker, everything):
    await invoker.add_upstream(everything)
    tool, notices = "simulate-research-query", []
    caller = InputCaller(invoker, tool, {"topic": "python", "ambiguous": True})

    plain_outcome, answered_outcome = await asyncio.gather(
        invoker.call(tool, {"topic": "genes"}, listener=notices.append),
        caller.run({"action": "accept", "content": {"interpretation": "snake"}}),
    )

    assert "Research Report: genes" in decode_text(plain_outcome)
    assert "_meta" not in decode_result(plain_outcome)
    assert "Analyzing content..." in {notice.params.get("message") for notice in notices}
    assert "python (snake)" in decode_text(answered_outcome)


async def test_a_callers_roots_do_not_replace_configured_directories(invoker, tmp_path):
    (allowed_directory := tmp_path / "allowed").mkdir()
    (private_file := tmp_path / "private.txt").write_text("private")
    await invoker.add_upstream([*build_node_command("server-filesystem"), str(allowed_directory)])
    caller = InputCaller.with_all_capabilities(invoker, "read_text_file", path=str(private_file))
    caller.principal = ALICE

    failure = await caller.send()

    assert isinstance(failure, Failure)
    assert "outside allowed directories" in failure.message
    assert "code" not in (failure.details or {})
