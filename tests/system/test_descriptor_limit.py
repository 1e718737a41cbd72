"""Servers raise their soft file descriptor limit, and log when they approach the hard limit."""

import contextlib
import resource
import socket
import subprocess
import sys

import psutil
import pytest

from tests.support.mesh import get_http_status, start_tu_up
from tests.support.processes import ROOT, TU, find_free_port, find_program
from tests.support.waiting import wait_until

SOFT_LIMIT, HARD_LIMIT = 100, 300
SMCP_PROGRAM = "import sys, tooluniverse; tooluniverse.SMCP().run(port=int(sys.argv[1]))"


class LimitedProcesses:
    """Starts each command with low file descriptor limits."""

    def __init__(self, processes):
        self._processes = processes

    def start(self, *command, **options):
        return self._processes.start(*limit_descriptors(*command), **options)


def limit_descriptors(*command):
    return [find_program("prlimit"), f"--nofile={SOFT_LIMIT}:{HARD_LIMIT}", *command]


@contextlib.contextmanager
def open_connections(port, count):
    with contextlib.ExitStack() as stack:
        for _ in range(count):
            stack.enter_context(socket.create_connection(("127.0.0.1", port)))
        yield


def count_accepted_connections(process, port):
    return sum(bool(each.raddr) and each.laddr.port == port for each in process.net_connections())


def test_up_exceeds_soft_limit_and_warns_near_hard_limit(processes):
    node = start_tu_up(LimitedProcesses(processes))
    server = psutil.Process(node.process.pid)

    with open_connections(node.port, SOFT_LIMIT):
        # Connections that are accepted after `num_fds` below would exhaust the hard limit.
        wait_until(lambda: count_accepted_connections(server, node.port) == SOFT_LIMIT)
        assert get_http_status(node.ops_port, "/healthz") == 200
        assert "file descriptors" not in node.output

        with open_connections(node.grpc_port, HARD_LIMIT - server.num_fds() - 15):
            node.process.wait_for(lambda: f"90% of the limit of {HARD_LIMIT}" in node.output)
            with open_connections(node.port, 50):
                node.process.wait_for(lambda: "new connections fail" in node.output)

    wait_until(lambda: get_http_status(node.ops_port, "/healthz") == 200)
    assert node.output.count("file descriptors") == 2


@pytest.mark.slow
@pytest.mark.parametrize(
    "command",
    [(TU, "serve", ROOT / "examples/tools.py", "--port"), (sys.executable, "-c", SMCP_PROGRAM)],
    ids=["tu serve", "SMCP"],
)
def test_tool_server_limits_log_output_at_the_hard_limit_and_recovers(processes, command):
    port = find_free_port()
    process = LimitedProcesses(processes).start(*command, port).wait_for_port(port)
    assert get_http_status(port, "/mcp/tools") == 200

    with open_connections(port, HARD_LIMIT + 50):
        process.wait_for(lambda: f"limit of {HARD_LIMIT}, at which" in process.output)

    wait_until(lambda: get_http_status(port, "/mcp/tools") == 200)
    assert process.output.count("Too many open files") < 60


def test_embedded_sdk_and_mounted_app_do_not_change_the_limit():
    source = f"""
import resource, tooluniverse
tooluniverse.SMCP().app
tooluniverse.ToolUniverse().load_tools()
print(resource.getrlimit({resource.RLIMIT_NOFILE}))
"""
    output = subprocess.check_output(limit_descriptors(sys.executable, "-c", source), text=True)
    assert output.strip() == str((SOFT_LIMIT, HARD_LIMIT))


def test_one_high_numbered_descriptor_logs_nothing():
    source = f"""
import os
from mesh_core.runtime.file_descriptors import check_descriptor_usage
os.dup2(0, {SOFT_LIMIT - 1})
check_descriptor_usage()
"""
    command = limit_descriptors(sys.executable, "-c", source)
    assert subprocess.check_output(command, stderr=subprocess.STDOUT) == b""


def test_a_wrapped_command_starts_with_the_original_soft_limit(tmp_path):
    (tmp_path / "report").write_text("#!/bin/sh\nulimit -Sn\n")
    (tmp_path / "report").chmod(0o755)
    source = """
import os, subprocess, sys
from mesh_core.runtime.file_descriptors import raise_descriptor_limit, restore_descriptor_limit
raise_descriptor_limit()
for command in (["./report"], ["sh", "report"]):
    subprocess.run(restore_descriptor_limit(command, os.environ, sys.argv[1]), cwd=sys.argv[1])
subprocess.run(["./report"], cwd=sys.argv[1])
print(*restore_descriptor_limit(["missing"], os.environ, ""))
"""
    command = limit_descriptors(sys.executable, "-c", source, tmp_path)
    lines = subprocess.check_output(command, text=True).split()
    assert lines == [str(SOFT_LIMIT), str(SOFT_LIMIT), str(HARD_LIMIT), "missing"]


@pytest.mark.slow
def test_a_stdio_upstream_starts_with_the_original_soft_limit(processes, tmp_path):
    report = tmp_path / "limit"
    command = ["sh", "-c", 'ulimit -Sn > "$0"', str(report)]
    (tmp_path / "mesh.yaml").write_text(f"upstreams: [{{name: up, command: {command}}}]")

    start_tu_up(LimitedProcesses(processes), tmp_path / "mesh.yaml")

    assert int(wait_until(lambda: report.exists() and report.read_text())) == SOFT_LIMIT
