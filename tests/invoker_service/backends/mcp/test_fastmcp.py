"""The backend against a real FastMCP server, on each transport."""

import asyncio
import sys

import pytest

from mesh_core.model.outcome import Reason
from mesh_core.model.principal import LOCAL
from tests.support.invoker_client import decode_result
from tests.support.processes import ROOT, Processes, find_free_port
from tests.support.waiting import wait_until_async

SERVER = (sys.executable, str(ROOT / "tests/support/fastmcp_upstream.py"))


@pytest.fixture(scope="module")
def origin(tmp_path_factory):
    port = find_free_port()
    with Processes(tmp_path_factory.mktemp("fastmcp")) as processes:
        processes.start(*SERVER, port).wait_for_port(port)
        yield f"http://127.0.0.1:{port}"


@pytest.mark.parametrize(
    "path", ["/both/mcp", "/legacy/mcp", "/old/sse", pytest.param("stdio", marks=pytest.mark.slow)]
)
async def test_calls_notifications_resources_and_prompts_are_forwarded(invoker, origin, path):
    await invoker.add_upstream(SERVER if path == "stdio" else origin + path, handshake_timeout=90)

    assert await invoker.call_for_value("version") == (
        "2026-07-28" if "both" in path else "2025-11-25"
    )

    value = {"id": 9007199254740993, "x": 1.0, "text": "naïve ☃"}
    outcome = await invoker.call("echo", {"value": value, "region": "Zürich"})
    assert repr(decode_result(outcome)["structuredContent"]) == repr(value)
    assert len(await invoker.call_for_value("blob", {"size": 3_000_000})) == 3_000_000

    failure = await invoker.call("fail")
    assert failure.reason is Reason.TOOL_ERROR
    assert "No such gene" in failure.message

    notifications = []
    pending_call = invoker.call(
        "wait", {"name": path}, listener=notifications.append, log_level="info"
    )
    pending_call = asyncio.create_task(pending_call)
    await wait_until_async(
        lambda: {notification.kind for notification in notifications} == {"message", "progress"}
    )
    pending_call.cancel()
    await wait_until_async(lambda: invoker.call_for_value("was_cancelled", {"name": path}))

    resource = await invoker.service.forward("resources/read", {"uri": "gene://TP53"}, LOCAL)
    assert decode_result(resource)["contents"][0]["text"] == "About TP53"
    params = {"name": "summarise", "arguments": {"topic": "p53"}}
    prompt = await invoker.service.forward("prompts/get", params, LOCAL)
    assert decode_result(prompt)["messages"][0]["content"]["text"] == "Summarise p53"
