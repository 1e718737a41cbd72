"""The SDK's imports, threads, subprocesses and files, from startup to exit."""

import asyncio
import gc
import json
from pathlib import Path

import msgspec
import psutil
import pytest

from mesh_config.registry_factory import open_local_registry
from mesh_core.interfaces.registry import Kind, Record
from mesh_core.model.upstream import UpstreamSpec
from tests.support.sdk import build_call, get_error_reason, run_script, write_file
from tests.support.upstream import STANDARD_TOOLS, MockUpstream, build_upstream_command
from tests.support.waiting import wait_until
from tooluniverse import ToolUniverse, remote_tool
from tooluniverse.runtime import event_loop


def save_connection(**spec):
    record = Record(Kind.UPSTREAM, spec["name"], msgspec.json.encode(UpstreamSpec(**spec)))
    open_local_registry().apply_sync([record])


@pytest.fixture
def upstream():
    with MockUpstream(*STANDARD_TOOLS) as server:
        yield server


def test_a_local_call_imports_no_server_starts_no_thread_and_writes_nothing(tmp_path, home):
    program = """
        import sys, threading
        from tooluniverse import ToolUniverse, remote_tool

        @remote_tool
        def add(a: int, b: int = 1):
            return a + b

        with ToolUniverse() as universe:
            universe.load_tools()
            print(universe.tools.add(a=1), threading.active_count())
        modules = "aiohttp fastmcp grpc opentelemetry prometheus_client pydantic rich sqlalchemy"
        print([name for name in [*modules.split(), "yaml"] if name in sys.modules])
    """
    assert run_script(tmp_path, program) == "2 1\n[]\n"
    assert not home.exists()


def test_running_loop_is_detected_without_raising():
    async def detect_loop():
        return event_loop.has_running_loop(), event_loop.is_current()

    assert not event_loop.has_running_loop()
    assert asyncio.run(detect_loop()) == (True, False)
    assert event_loop.run_blocking(detect_loop()) == (True, True)


def test_a_hung_tool_does_not_keep_the_process_alive(tmp_path):
    program = """
        import threading
        from tooluniverse import ToolUniverse, remote_tool

        remote_tool(name="hang", timeout=0.05)(lambda: threading.Event().wait())
        print(ToolUniverse().tools.hang()["error_details"]["details"]["reason"])
    """
    assert run_script(tmp_path, program) == "deadline_exceeded\n"


def test_subprocess_exits_on_close_on_garbage_collection_and_at_exit(tmp_path):
    save_connection(name="child", command=build_upstream_command())
    universe = ToolUniverse()
    first_pid = universe.tools.child_whoami()["pid"]
    universe.close()
    assert not psutil.pid_exists(first_pid)
    second_pid = universe.tools.child_whoami()["pid"]
    del universe
    gc.collect()
    wait_until(lambda: not psutil.pid_exists(second_pid))
    program = "import tooluniverse; tu = tooluniverse.ToolUniverse()\n"
    third_pid = run_script(tmp_path, program + "print(tu.tools.child_whoami()['pid'])")
    assert not psutil.pid_exists(int(third_pid))


def test_forked_worker_does_not_use_or_stop_its_parents_subprocess(tmp_path):
    save_connection(name="child", command=build_upstream_command())
    program = """
        import os, sys
        from tooluniverse import ToolUniverse

        tools = ToolUniverse().tools
        parent_pid = tools.child_whoami()["pid"]
        if os.fork() == 0:
            sys.exit(tools.child_whoami()["pid"] == parent_pid)
        print(os.wait()[1], tools.child_whoami()["pid"] == parent_pid)
    """
    env = {"PYTHONWARNINGS": "ignore:This process:DeprecationWarning"}
    assert run_script(tmp_path, program, env) == "0 True\n"


def test_connection_added_after_loading_is_discovered_without_querying_others(universe, upstream):
    universe.load_tools()
    with MockUpstream() as other_upstream:
        save_connection(name="other", urls=(other_upstream.url,))
        save_connection(name="late", urls=(upstream.url,))
        assert universe.run(build_call("late_add", a=1, b=2)) == 3
        assert other_upstream.requests == []


def test_cached_tools_are_listed_without_upstream_requests(universe, upstream):
    save_connection(name="lab", urls=(upstream.url,))
    universe.load_tools()
    request_count = len(upstream.requests)
    with ToolUniverse() as new_universe:
        new_universe.load_tools(discover=False)
        assert "lab_add" in new_universe.list_tools()
    assert len(upstream.requests) == request_count
    upstream.remove_tool("add")
    universe.tools.refresh()
    assert "lab_add" not in universe.tools


def test_call_timeout_applies_to_slow_discovery(universe):
    with MockUpstream(*STANDARD_TOOLS, handshake_delay=60) as slow_upstream:
        save_connection(name="slow", urls=(slow_upstream.url,))
        assert (
            get_error_reason(universe.run(build_call("slow_add", a=1, b=2), timeout=0.1))
            == "deadline_exceeded"
        )


def test_connections_json_is_imported_once_and_not_modified(upstream, monkeypatch):
    monkeypatch.setenv("LAB_TOKEN", "opens-the-lab")
    entry = {"kind": "mcp", "name": "Lab", "url": upstream.url, "auth_env": "LAB_TOKEN"}
    document = {"version": 1, "connections": [entry]}
    path = write_file(Path.home() / ".tooluniverse/connections.json", document)
    with ToolUniverse() as universe:
        assert universe.tools.lab_whoami()["authorization"] == "Bearer opens-the-lab"
    assert json.loads(path.read_text()) == document
    write_file(path, {"connections": [entry | {"name": "second"}]})
    with ToolUniverse() as universe:
        assert universe.get_tool_types() == ["Lab"]


@pytest.mark.parametrize("file", ["home/registry.db", "user/.tooluniverse/connections.json"])
def test_corrupt_store_is_reported_and_local_tools_still_work(universe, tmp_path, caplog, file):
    corrupt_file = write_file(tmp_path / file, "not what it should be " * 10)
    remote_tool(name="run_locally")(lambda: "local")
    assert universe.tools.run_locally() == "local"
    assert corrupt_file.name in caplog.text
    assert corrupt_file.name in universe.run(build_call("connected_tool"))["error"]


def test_call_span_is_a_child_of_the_application_span(tmp_path):
    program = """
        from opentelemetry import trace
        from opentelemetry.sdk.trace import TracerProvider
        from opentelemetry.sdk.trace.export import SimpleSpanProcessor
        from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter
        from tooluniverse import ToolUniverse, remote_tool

        provider, exporter = TracerProvider(), InMemorySpanExporter()
        provider.add_span_processor(SimpleSpanProcessor(exporter))
        trace.set_tracer_provider(provider)
        remote_tool(name="run_on_loop", timeout=60)(lambda: 1)
        with trace.get_tracer("app").start_as_current_span("app"):
            ToolUniverse().run({"name": "run_on_loop"})
        spans = exporter.get_finished_spans()
        assert all(a.parent.span_id == b.context.span_id for a, b in zip(spans, spans[1:]))
        print(*(span.name for span in spans))
    """
    assert run_script(tmp_path, program) == "attempt invoke run app\n"


def test_saved_connections_with_overlapping_prefixes_are_all_imported(upstream, caplog):
    entries = [
        {"kind": "mcp", "name": name, "url": upstream.url, "prefix": prefix}
        for name, prefix in (("my", "my_"), ("My Model", "my_model_"))
    ]
    write_file(Path.home() / ".tooluniverse/connections.json", {"connections": entries})
    with ToolUniverse() as universe:
        assert {"my_whoami", "my-model_whoami"} <= set(universe.list_tools())
    assert "now start with my-model_" in caplog.text


def test_instance_without_an_event_loop_leaks_no_resources(tmp_path):
    program = """
        import gc, tooluniverse
        tooluniverse.remote_tool(name="count")(lambda: 1)
        with tooluniverse.ToolUniverse() as tu:
            print(len(tu.find_tools("count")), tu.tools.count(use_cache=True))
        del tu
        gc.collect()
    """
    assert run_script(tmp_path, program, {"PYTHONWARNINGS": "default"}).split() == ["1", "1"]
